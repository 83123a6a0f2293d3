"""What a model holds and changes besides its results. The module follows it, or the import is an error."""

import collections
import copy
import random
import types

import jax
import numpy as np
import pytest
from helpers import assert_close
from torch_models import F, Net, assert_as_in_pytorch, nn, sample, torch

import hlocall
from hlocall import HloCallError


def setting(name, new, result=lambda self, h: h):
    def forward(self, h):
        y = result(self, h)
        setattr(self, name, new(self, h))
        return y

    return forward


def first_input(self, h):
    self.held = h.detach() if self.held is None else self.held
    return h - self.held


def delayed(self, h):
    self.held.append(h)
    return self.held.popleft()


def counted(self, h):
    self.held.count += 1
    return h * min(self.held.count // 100, 1)


STATES = {
    "a tensor that starts as None": (
        setting("held", lambda s, h: h, lambda s, h: h if s.held is None else h + s.held),
        None,
    ),
    "a tensor that is replaced": (setting("held", lambda s, h: s.held + h, lambda s, h: s.held * h), torch.zeros(3)),
    "a tensor that is written to": (lambda self, h: self.held.add_(1) * h, torch.zeros(3)),
    "the first input": (first_input, None),
    "a flag": (setting("held", lambda s, h: True, lambda s, h: -h if s.held else h), False),
    "a queue": (delayed, collections.deque([torch.zeros(3)] * 3)),
    "a counter in an object": (counted, types.SimpleNamespace(count=0)),
    "a generator of NumPy's": (lambda self, h: h * (self.held.random() < 2), np.random.default_rng(0)),
}


@pytest.mark.parametrize("name", STATES)
def test_a_state_outside_the_buffers_is_named_and_left_as_it_was(name):
    model = Net(STATES[name][0], held=copy.deepcopy(STATES[name][1]))
    with pytest.raises(HloCallError, match="held"):
        hlocall.from_torch(model, (sample(3),), check=False)
    fresh = Net(STATES[name][0], held=copy.deepcopy(STATES[name][1]))
    assert_close([model(sample(3)).detach() for _ in range(2)], [fresh(sample(3)).detach() for _ in range(2)])


CALLS = 0


def counting_in_a_global(self, h):
    global CALLS
    CALLS += 1
    return h * CALLS


def test_a_state_in_a_global_is_named_and_left_as_it_was():
    with pytest.raises(HloCallError, match="CALLS"):
        hlocall.from_torch(Net(counting_in_a_global), (sample(3),), check=False)
    assert CALLS == 0


def with_a_lazy_mask(self, h):
    self.held = torch.ones(h.shape[-1]).cumsum(0) if self.held is None else self.held.to(h.device)
    self.last = [h.sin()]
    return h * self.held


def test_attributes_that_only_cache_or_report_are_no_state():
    model = Net(with_a_lazy_mask, held=None)
    assert_as_in_pytorch(model, sample(3), check=True)
    assert model.held is None and not hasattr(model, "last")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_layer_whose_hook_sets_its_weight():
    model, x = nn.utils.weight_norm(nn.Linear(3, 2)), sample(3)
    module, params, buffers = hlocall.from_torch(model, (x,))
    assert_close(
        module(params | {"weight_g": 2 * params["weight_g"]}, buffers, x)[0], (2 * model(x) - model.bias).detach()
    )


def test_a_model_that_takes_a_gradient_may_report_in_an_attribute():
    def force(self, h):
        self.energy = h.sin().sum()
        return torch.autograd.grad(self.energy, h, create_graph=True)[0]

    assert_as_in_pytorch(Net(force), sample(3))


def test_a_buffer_may_be_replaced():
    model, x = Net(setting("total", lambda s, h: s.total + h.detach(), lambda s, h: s.total * h)), sample(3)
    model.register_buffer("total", torch.ones(3))
    module, params, buffers = hlocall.from_torch(model, (x,))
    for _ in range(2):
        y, buffers = module(params, buffers, x)
        assert_close(y, model(x).detach())


def test_batch_norm_under_two_names():
    block, x = nn.BatchNorm1d(6), sample(4, 6)
    module, params, buffers = hlocall.from_torch(model := nn.Sequential(block, nn.Tanh(), block), (x,))
    model(x)
    assert_close(module(params, buffers, x)[1], dict(model.named_buffers()))


@pytest.mark.parametrize(
    "view", [torch.t, lambda w: w[1:], lambda w: w[::2, 1:]], ids=["transposed", "rows", "strided"]
)
def test_weights_in_one_storage_train_as_one(view):
    first, x = nn.Parameter(sample(3, 3)), sample(3)
    model = Net(lambda self, h: (self.a @ h).sin() * self.b.sum(0).cos().sum(), a=first, b=nn.Parameter(view(first)))
    module, params, buffers = hlocall.from_torch(model, (x,))
    assert params.keys() == {"gain", "a"}
    gradient = jax.grad(lambda params: module(params, buffers, x)[0].sum())(params)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(module(jax.tree.map(lambda w, g: w - 0.1 * g, params, gradient), buffers, x)[0], model(x).detach())


def test_weights_in_one_storage_that_do_not_meet_stay_apart_and_those_that_overlap_are_refused():
    whole, both = sample(3, 4), lambda self, h: h @ (self.a + self.b)
    apart = Net(both, a=nn.Parameter(whole[:, :2]), b=nn.Parameter(whole[:, 2:]))
    assert hlocall.from_torch(apart, (sample(3),))[1].keys() == {"gain", "a", "b"}
    with pytest.raises(HloCallError, match="b shares a part of its memory with a"):
        hlocall.from_torch(Net(both, a=nn.Parameter(whole[:, :2]), b=nn.Parameter(whole[:, 1:3])), (sample(3),))


def test_a_weight_that_is_also_held_in_a_tuple_or_as_a_view_follows_params():
    model = Net(lambda self, h: self.pair[0] * h + self.row, weight=nn.Parameter(sample(2, 3)))
    model.pair, model.row = (model.weight,), model.weight.detach()[1]
    module, params, buffers = hlocall.from_torch(model, (x := sample(3),), check=False)
    assert_close(module(params | {"weight": np.full((2, 3), 2, "f")}, buffers, x)[0], (2 * x + 2).expand(2, 3))


def test_a_write_to_an_input_is_returned_or_refused():
    x = sample(3)
    module, params, buffers = hlocall.from_torch(lambda x, total: (x.sum(), total.add_(x)), (x, torch.ones(3)))
    assert_close(module(params, buffers, x, torch.ones(3))[0][1], x + 1)
    with pytest.raises(HloCallError, match="changes its argument total in place"):
        hlocall.from_torch(lambda x, total: total[:1].add_(1) * x, (x, torch.ones(3)))
    with pytest.raises(HloCallError, match=r"changes its argument past\.0 in place"):
        hlocall.from_torch(lambda x, past: past.append(x) or x * len(past), (x, []))


def test_an_activation_may_reuse_the_memory_of_an_input():
    module, params, buffers = hlocall.from_torch(lambda x: F.relu(x, inplace=True) + 1, (x := sample(3),))
    assert_close(module(params, buffers, x)[0], sample(3).relu() + 1)


def seeded(h):
    torch.manual_seed(0)
    return h + torch.rand(3)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda self, h: h * random.random(), "Python's random"),
        (lambda self, h: h * np.random.rand(), "numpy.random"),
        (lambda self, h: seeded(h), "seeds PyTorch's random generator"),
        (lambda self, h: self.gain.data.clamp_(0, 2) * h, "writes to its parameter gain"),
    ],
    ids=["python", "numpy", "seed", "parameter"],
)
def test_what_a_graph_cannot_repeat_is_refused(f, message):
    torch.manual_seed(0)
    with pytest.raises(HloCallError, match=message):
        hlocall.from_torch(Net(f), (sample(3),), check=False)
