"""Where PyTorch's gradient is not the derivative of the ops that it ran."""

import threading

import jax
import pytest
from helpers import assert_close
from torch_models import DYNAMIC, F, Net, assert_as_in_pytorch, net, nn, sample, torch

import hlocall
from hlocall import HloCallError

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def function(forward, backward):
    parts = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), parts).apply


def two_results(context, x, limit):
    context.save_for_backward(x)
    context.limit = limit
    return x.round(), x.sum(0)


def saving_outputs(context, x):
    y, mask = x.exp(), (x > 0).float()
    context.mark_non_differentiable(mask)
    context.save_for_backward(y, mask)
    return y, mask


def in_place(context, x):
    context.mark_dirty(x)
    return x.mul_(3)


def recomputed(context, cotangent):
    with torch.enable_grad():
        x = context.x.detach().requires_grad_()
        return torch.autograd.grad(x.tanh(), x, cotangent)


reverse = function(lambda context, x: x, lambda context, g: -g)
clipped = function(two_results, lambda c, a, b: ((a * c.saved_tensors[0].cos() - b).clamp(-c.limit, c.limit), None))
from_outputs = function(saving_outputs, lambda c, g, _: g * torch.mul(*c.saved_tensors) ** 2)
tripled = function(in_place, lambda context, g: g / 2)
straight_through = function(lambda context, x, q: q, lambda context, g: (g, None))
surrogate = function(lambda context, x: setattr(context, "x", x) or x.sign(), recomputed)
turned = function(lambda context, z: z * 2, lambda context, g: g * 1j)


@torch.library.custom_op("hlocall_tests::squash", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


squash.register_fake(torch.empty_like)
squash.register_autograd(
    lambda context, g: g * context.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def clamped_in_place(h):
    with torch.no_grad():
        h.clamp_(-1, 1)
    return h.sin()


def under(context, f):
    def model(h):
        with context():
            shift = f(h)
        return (h - shift.clone()).exp()

    return model


def dirty_and_viewed(h):
    row = h[0]
    return tripled(h) * row


def read_after_a_write(h):
    y = reverse(h + 1)
    h.mul_(2)
    return y * h


def force(h):
    x = h.detach().requires_grad_()
    return torch.autograd.grad((x.sin() * h).sum(), x, create_graph=True)[0]


def curvature(h):
    u = (h * h.roll(1, 0)).tanh()
    (slope,) = torch.autograd.grad(u, h, u, create_graph=True)
    return slope + torch.autograd.grad(slope.sum(), h, create_graph=True)[0]


def slopes_in_two_inputs(h):
    later = h.sin()
    a, b = torch.autograd.grad((reverse(later) * h.detach() + h * later).sum(), (h, later), retain_graph=True)
    return a * h + b


RULES = {
    "detach": lambda h: h * h.detach(),
    "data": lambda h: h * h.data,
    "a write under no_grad": clamped_in_place,
    "inference_mode": under(torch.inference_mode, torch.mean),
    "a conversion that does nothing": under(torch.no_grad, lambda h: h.float().contiguous().mean()),
    "no_grad inside one of PyTorch's functions": lambda h: F.normalize(F.softmax(h, 0).detach()) * h,
    "a backward that is not linear": lambda h: torch.mul(*clipped(h, 1.5)),
    "an unused output": lambda h: clipped(h, 1.5)[1],
    "saved outputs": lambda h: torch.add(*from_outputs(h)),
    "mark_dirty": dirty_and_viewed,
    "an input that forward does not read": lambda h: straight_through(h.sin(), h.round()).exp(),
    "two in a row, and last": lambda h: reverse(straight_through(reverse(h.sin()), h.round())),
    "an input that is written to afterwards": read_after_a_write,
    "a backward that takes a gradient": lambda h: surrogate(h) * h,
    "a complex backward": lambda h: (turned(torch.complex(h, h.sin())) * (1 + 2j)).real,
    "a custom op": lambda h: squash(h).sin(),
    "a reentrant checkpoint": lambda h: checkpoint(lambda h: reverse(h.tanh() * h.detach()), h, use_reentrant=True),
    "a checkpoint": lambda h: checkpoint(lambda h: from_outputs(h.sin())[0].cos(), h, use_reentrant=False),
    "vmap": torch.func.vmap(lambda row: row.sin() * row.detach()),
    "a gradient inside": force,
    "a second derivative inside": curvature,
    "a gradient without a graph": slopes_in_two_inputs,
}


@pytest.mark.parametrize("name", RULES)
def test_a_gradient_rule_is_carried_over(name):
    assert_as_in_pytorch(net(RULES[name]), sample(4, 6))


def test_rules_hold_at_other_sizes():
    model = net(lambda h: force(h) + torch.mul(*clipped(reverse(h), 1.5)))
    assert_as_in_pytorch(model, sample(1, 6), sample(4, 6), dynamic_shapes=({0: DYNAMIC},))


def test_a_backward_is_kept_after_a_layer_with_buffers_and_for_frozen_weights():
    model = Net(lambda self, h: reverse(self.norm(h)) * self.norm.weight, norm=nn.BatchNorm1d(6))
    module, params, buffers = hlocall.from_torch(model.requires_grad_(False), (x := sample(4, 6),), check=False)
    got = jax.grad(lambda params: (module(params, buffers, x.numpy())[0] ** 2).sum())(params)
    model.requires_grad_()(x).square().sum().backward()
    assert_close(got, {name: w.grad for name, w in model.named_parameters()}, atol=1e-4)


def test_a_gradient_in_an_input_that_forward_marks():
    def slope(x):
        x.requires_grad = True
        return torch.autograd.grad(x.sin().sum(), x)[0]

    module, params, buffers = hlocall.from_torch(slope, (x := sample(3),))
    assert_close(module(params, buffers, x)[0], x.cos())


def test_a_weight_that_forward_freezes_for_a_while():
    def forward(self, h):
        y = self.part.requires_grad_(False)(h)
        return self.part.requires_grad_()(y)

    assert_as_in_pytorch(Net(forward, part=nn.Linear(6, 6)), sample(4, 6))


def test_another_thread_sees_pytorch_as_it_is():
    gradients = []

    def elsewhere():
        (x := torch.ones(2, requires_grad=True)).register_hook(lambda g: 2 * g)
        reverse(x).sum().backward()
        gradients.append(x.grad.tolist())

    def forward(h):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return h

    hlocall.from_torch(forward, (torch.ones(2),), check=False)
    assert gradients[0] == [-2, -2]


def test_a_release_that_hides_a_backward_is_refused(monkeypatch):
    from hlocall._torch import custom_functions, importing

    monkeypatch.setattr(custom_functions, "grad_fn", lambda x: None)
    monkeypatch.setattr(custom_functions, "autograd_nodes", lambda results: [])
    importing._check_release.cache_clear()
    with pytest.raises(HloCallError, match="in a way that this hlocall does not know"):
        hlocall.from_torch(torch.sin, (torch.ones(2),))


def in_a_branch(f):
    return lambda h: torch.cond(h.sum() > 0, lambda h: f(h) * h, lambda h: h.cos(), (h,))


def test_a_branch_keeps_its_stopped_gradients():
    assert_as_in_pytorch(net(in_a_branch(lambda h: h.detach().sin())), sample(3).abs(), check=True)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x > 0).float()

    @staticmethod
    def backward(context, cotangent):
        return cotangent


def from_zeros_in_a_loop(h):
    return torch.while_loop(
        lambda i, x: i < 3, lambda i, x: (i + 1, Spike.apply(x) + h), (torch.tensor(0), torch.zeros(3))
    )[1]


def hooked(h):
    h.register_hook(torch.neg)
    return h


def hooked_at_its_node(h):
    h.grad_fn.register_prehook(lambda gradients: (-gradients[0],))
    return h.sin()


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (hooked, r"(?s)register_hook.*h\.register_hook\(torch\.neg\)"),
        (hooked_at_its_node, "hook on a grad_fn"),
        (function(lambda c, x: x + 1, lambda c, g: torch.from_numpy(g.numpy())), "Custom cannot be carried over"),
        (in_a_branch(function(lambda c, x: x + 1, lambda c, g: -g)), "inside torch.cond"),
        (in_a_branch(squash), "inside torch.cond"),
        (from_zeros_in_a_loop, "inside torch.cond, torch.while_loop"),
        (lambda h: h.sum().backward(), "Use torch.autograd.grad"),
        (torch.func.grad(torch.sum), "Use torch.autograd.grad"),
    ],
    ids=[
        "hook",
        "node's hook",
        "numpy",
        "function in a branch",
        "op in a branch",
        "function in a loop",
        "backward",
        "torch.func",
    ],
)
def test_a_rule_that_cannot_be_carried_over_is_an_error(f, message):
    with pytest.raises(HloCallError, match=message):
        hlocall.from_torch(net(f), (sample(3),), check=False)
