"""What `from_torch` takes and gives, against PyTorch's own values and gradients."""

import copy
import dataclasses
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from torch_models import Net, assert_as_in_pytorch, net, nn, sample, torch

import hlocall
from hlocall import HloCallError

MASK = torch.ones(4, 4).triu(1).bool()
LAYERS = {
    "lstm": lambda: Net(lambda self, h: self.part(h)[0], part=nn.LSTM(6, 3, bidirectional=True)),
    "an encoder with a mask": lambda: Net(
        lambda self, h: self.part(h, mask=(h @ h.T > 0) & MASK),
        part=nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, 0, batch_first=True), 1),
    ),
    "padding_idx": lambda: Net(lambda self, h: self.part(torch.arange(4) % 3) * h, part=nn.Embedding(3, 6, 1)),
    "a distribution": lambda: net(lambda h: torch.distributions.Normal(h, h.exp()).log_prob(h.sin())),
    "a constant mask": lambda: net(lambda h: (h @ h.T)[MASK]),
    "constants that Python reads": lambda: Net(
        lambda self, h: h.split(self.widths.tolist(), 1)[1] * (2 if MASK.any() else 1), widths=torch.tensor([2, 4])
    ),
    "out=": lambda: net(lambda h: h * torch.add(MASK[0], 1, out=torch.empty(4))[:, None]),
    "a branch": lambda: Net(
        lambda self, h: torch.cond(h.sum() > 0, lambda h: self.part(h), lambda h: h.sin(), (h,)), part=nn.Linear(6, 6)
    ),
    "a loop": lambda: Net(
        lambda self, h: torch.while_loop(lambda h: h.sum() < 99, lambda h: (h * (self.gain + 1),), (h.abs(),))[0]
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_pytorchs_gradient(name):
    assert_as_in_pytorch(LAYERS[name](), sample(4, 6), check=name in ("a branch", "a loop"))


def test_a_loop_that_starts_from_constants_has_the_gradient_of_its_steps():
    step, x = lambda carry, x: (carry + x).sin(), sample(3)
    loop = lambda x: torch.while_loop(
        lambda h, i: i < 2, lambda h, i: (step(h, x), i + 1), (torch.zeros(3), torch.tensor(0))
    )[0]
    module, params, buffers = hlocall.from_torch(loop, (x,))
    want = torch.func.grad(lambda x: step(step(0, x), x).sum())(x)
    assert_close(jax.grad(lambda x: module(params, buffers, x)[0].sum())(x.numpy()), want)


def test_training_mode_draws_and_gives_batch_norms_statistics():
    model, x = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5)).train(), sample(50, 6)
    module, params, buffers = pickle.loads(pickle.dumps(hlocall.from_torch(model, (x,))))
    y, changed = module(params, buffers, x.numpy(), rng=jax.random.key(0))
    normed = model[0](x).detach().numpy()
    assert_close(y, np.where(y == 0, 0, 2 * normed))
    assert 0.35 < np.mean(np.asarray(y) == 0) < 0.65
    assert_close(changed, dict(model.named_buffers()))


def test_bfloat16_weights_stay_so():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU()).bfloat16(), sample(4, 6).bfloat16()
    module, params, buffers = hlocall.from_torch(model, (x,))
    assert {array.dtype for array in params.values()} == {np.dtype(jnp.bfloat16)}
    assert_close(module(params, buffers, x)[0], model(x).detach().float(), rtol=0.02, atol=0.02)


def test_autocast_passes_the_check():
    def forward(self, h):
        with torch.autocast("cpu", torch.bfloat16):
            return self.norm(self.part(h)).float()

    model, x = Net(forward, part=nn.Linear(6, 3, bias=False), norm=nn.BatchNorm1d(3)), sample(4, 6)
    module, params, buffers = hlocall.from_torch(model, (x,))
    assert_close(module(params, buffers, x)[0], model(x).detach(), atol=0.05)


def test_a_float32_buffer_stays_so_under_astype():
    model, x = Net(lambda self, h: h * (1000 * self.rates.add_(0)).sin(), part=nn.Linear(3, 3)), sample(3)
    model.register_buffer("rates", torch.tensor([1.001, 1.002, 1.003]))
    module, params, buffers = hlocall.from_torch(model, (x,), check=False)
    narrow, params = module.astype(jnp.bfloat16), jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
    y, changed = narrow(params, buffers, x.bfloat16())
    assert (y.dtype, changed["rates"].dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(y.astype(np.float32), model(x).detach(), rtol=0.02)
    assert_close(narrow(params, {"rates": jnp.zeros(3, jnp.bfloat16)}, x.bfloat16())[0].astype(np.float32), np.zeros(3))


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 2), nn.Linear(2, 6)

    def encode(self, x):
        return self.first(x).tanh()

    forward = encode


def reloaded(model):
    torch.export.save(torch.export.export(model, (sample(4, 6),)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "form", [lambda model: model.encode, torch.fx.symbolic_trace, reloaded], ids=["method", "fx", "pt2"]
)
def test_each_form_of_a_model_keeps_its_names(form):
    model, x = Coder(), sample(4, 6)
    module, params, buffers = hlocall.from_torch(form(model), (x,))
    y, _ = module(params | {"first.bias": np.full(2, 0.5, "f")}, buffers, x)
    assert_close(y, (x @ model.first.weight.T + 0.5).tanh().detach())


def test_a_plain_function_has_no_weights():
    module, params, buffers = hlocall.from_torch(torch.cumsum, (x := sample(4), 0))
    assert params == buffers == {}
    assert_close(module(params, buffers, x)[0], np.cumsum(x.numpy()))


def test_a_model_on_the_meta_device_gives_the_shapes_of_its_weights():
    model, x = Coder(), sample(4, 6)
    with pytest.raises(HloCallError, match="check=False"):
        hlocall.from_torch(empty := copy.deepcopy(model).to("meta"), (x.to("meta"),))
    module, shapes, buffers = hlocall.from_torch(empty, (x.to("meta"),), check=False)
    assert shapes == {name: jax.ShapeDtypeStruct(w.shape, np.float32) for name, w in model.named_parameters()}
    assert_close(module(dict(model.state_dict()), buffers, x)[0], model(x).detach())


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    scale: torch.Tensor
    power: int


class Memory:
    def __init__(self):
        self.rows, self.dtype, self.owner = [torch.zeros(3)], torch.float32, self


def test_an_object_goes_in_as_it_is_or_as_the_tree_that_came_out():
    def step(x, memory, settings):
        memory.rows[0] = memory.rows[0] + x * settings.scale**settings.power
        return memory, torch.distributions.Normal(x, 2)

    x, settings = sample(3), Settings(torch.tensor(2.0), 3)
    module, params, buffers = hlocall.from_torch(step, (x, memory := Memory(), settings))
    tree, normal = module(params, buffers, x, memory, settings)[0]
    assert_close(normal, {"loc": x, "scale": np.full(3, 2)})
    assert_close(jax.jit(module)(params, buffers, x.numpy(), tree, {"scale": 1.0})[0][0], {"rows": [9 * x]})
    assert not memory.rows[0].any()
    with pytest.raises(HloCallError, match=r"settings\.power is no tensor, so it was fixed at 3"):
        module(params, buffers, x, tree, Settings(torch.tensor(2.0), 4))


def test_the_check_names_the_first_parameter_at_fault():
    def only_when_eager(self, h):
        return self.part(h if torch.compiler.is_exporting() else h.detach())

    with pytest.raises(HloCallError, match="first in the gradient of gain"):
        hlocall.from_torch(Net(only_when_eager, part=nn.Dropout(0.1)).train(), (sample(4, 6),))


def packed(self, h):
    return self.part(nn.utils.rnn.pack_padded_sequence(h[..., None], (h[0] > 0).long().sort().values + 1))[0].data


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: net(lambda h: h[h > 0]), r"(?s)depends on data.*mask.*test_from_torch\.py"),
        (lambda: net(lambda h: h if h.sum() > 0 else -h), r"(?s)torch\.cond.*test_from_torch\.py"),
        (lambda: net(lambda h: torch.tensor(h.detach().numpy())), "leaves PyTorch for NumPy"),
        (lambda: Net(packed, part=nn.GRU(1, 2)), "packed sequence.*padded batch"),
        (lambda: Net(lambda s, h: s.graph @ h, graph=torch.eye(4).to_sparse()), "graph is a sparse tensor"),
        (lambda: Net(lambda s, h: s.part(h), part=torch.jit.ScriptModule()), "part is TorchScript"),
        (lambda: nn.LazyLinear(2), "Call the model once"),
        (lambda: net(lambda h: lambda: h), "outputs is a function"),
    ],
    ids=["size", "branch", "numpy", "packed", "sparse", "script", "lazy", "closure"],
)
def test_a_refusal_names_the_cause_and_the_cure(model, message):
    with pytest.raises(HloCallError, match=message):
        hlocall.from_torch(model(), (sample(4, 6),))
