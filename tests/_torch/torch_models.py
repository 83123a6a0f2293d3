"""What the tests of `from_torch` share. Importing this file skips a test file where PyTorch is missing."""

import copy

import jax
import pytest
from helpers import assert_close

import hlocall

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
DYNAMIC = torch.export.Dim.DYNAMIC


class Net(nn.Module):
    """`function(self, h)`, where `h` is the input times a weight of ones."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(()))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x * self.gain)


def net(function):
    return Net(lambda self, h: function(h))


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_as_in_pytorch(model, x, example=None, check=False, **options):
    module, params, buffers = hlocall.from_torch(model, (x if example is None else example,), check=check, **options)
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    y, weights = model(x), dict(model.named_parameters())
    cotangent = sample(*y.shape) + 2
    y.backward(cotangent)

    def both(params, x):
        y, pull = jax.vjp(lambda params, x: module(params, buffers, x)[0], params, x)
        return y, *pull(cotangent.numpy())

    gradient = lambda x: torch.zeros_like(x) if x.grad is None else x.grad
    want = y.detach(), {name: gradient(w) for name, w in weights.items()}, gradient(x)
    assert_close(jax.jit(both)(params, x.detach().numpy()), want, atol=1e-4)
