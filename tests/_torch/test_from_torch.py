"""`from_torch`, against PyTorch's own values and gradients."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

import hlocall
from hlocall import HloCallError

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    """`function(self, h)`, where `h` is the input times a weight of ones."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(()))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x * self.gain)


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_as_in_pytorch(model, x, example=None, **options):
    module, params, buffers = hlocall.from_torch(model, (x if example is None else example,), check=False, **options)
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    y, weights = model(x), dict(model.named_parameters())
    cotangent = sample(*y.shape) + 2
    y.backward(cotangent)

    def both(params, x):
        y, pull = jax.vjp(lambda params, x: module(params, buffers, x)[0], params, x)
        return y, *pull(cotangent.numpy())

    want = y.detach(), {name: w.grad for name, w in weights.items()}, x.grad
    assert_close(jax.jit(both)(params, x.detach().numpy()), want, atol=1e-4)


class TwoResults(torch.autograd.Function):
    @staticmethod
    def forward(context, x, limit):
        context.save_for_backward(x)
        context.limit = limit
        return x.round(), x.sum(0)

    @staticmethod
    def backward(context, rounded, summed):
        return (rounded * context.saved_tensors[0].cos() - summed).clamp(-context.limit, context.limit), None


def clamped_in_place(h):
    h = h * 2
    with torch.no_grad():
        h.clamp_(-1, 1)
    return h.sin()


def under_inference_mode(h):
    with torch.inference_mode():
        shift = h.mean()
    return (h - shift).exp()


RULES = {
    "detach": lambda h: h * h.detach(),
    "data": lambda h: h * h.data,
    "a write under no_grad": clamped_in_place,
    "inference_mode": under_inference_mode,
    "a backward that is not linear": lambda h: torch.mul(*TwoResults.apply(h, 1.5)),
    "checkpoint": lambda h: torch.utils.checkpoint.checkpoint(torch.tanh, h, use_reentrant=True),
    "a row that is masked whole": lambda h: F.scaled_dot_product_attention(h, h, h, torch.ones(4, 4).tril(-1) > 0),
    "kinks": lambda h: sum(f(h * 0 + h - h.detach()) for f in (F.relu, F.leaky_relu, torch.abs, F.relu6, F.elu)),
    "ties": lambda h: (h - h.detach()).amax(1) + (h - h.detach()).min(1).values,
    "indexing": lambda h: h[torch.tensor([3, -1, 0])].gather(1, torch.tensor([[0, 0], [5, 1], [2, 3]])),
    "top k": lambda h: h.topk(2).values.cumsum(0),
    "pooling": lambda h: F.avg_pool2d(h[None], 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive pooling": lambda h: F.adaptive_max_pool2d(h[None], (3, 4)),
    "a constant that is read twice": lambda h: torch.hypot(h + (c := torch.tensor([1.0, 2, 3, 4, 5, 6])), c),
    "resizing": lambda h: F.interpolate(h[None, None], (5, 9), mode="bilinear"),
    "a comparison of constants": lambda h: torch.where(torch.full((6,), 2.0) < 0, h, h.sin()),
    "a solve": lambda h: torch.linalg.solve(h[:, :4] + 4 * torch.eye(4), h),
}
LAYERS = {
    "lstm": lambda: Net(lambda self, h: self.part(h)[0], part=nn.LSTM(6, 3, bidirectional=True)),
    "attention": lambda: Net(lambda self, h: self.part(h, h, h)[0], part=nn.MultiheadAttention(6, 2)),
    "transposed": lambda: Net(lambda self, h: self.part(h), part=nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2)),
    "group norm": lambda: Net(lambda self, h: self.part(h.reshape(2, 4, 3)), part=nn.GroupNorm(2, 4)),
    "padding_idx": lambda: Net(lambda self, h: self.part(torch.arange(4) % 3) * h, part=nn.Embedding(3, 6, 1)),
}


@pytest.mark.parametrize("name", RULES)
def test_a_gradient_rule_is_carried_over(name):
    assert_as_in_pytorch(Net(lambda self, h: RULES[name](h)), sample(4, 6))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_pytorchs_gradient(name):
    assert_as_in_pytorch(LAYERS[name](), sample(4, 6))


def test_batch_and_length_may_be_dynamic():
    model = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    assert_as_in_pytorch(model, sample(2, 7, 6), sample(3, 4, 6), dynamic_shapes=(sizes,))


def test_a_size_for_which_the_model_takes_another_path_is_refused():
    model = Net(lambda self, h: h if h.shape[0] < 6 else -h)
    module, params, buffers = hlocall.from_torch(model, (sample(4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert_close(module(params, buffers, np.ones(5, np.float32))[0], np.ones(5))
    with pytest.raises(HloCallError, match="traced for sizes"):
        module(params, buffers, np.ones(6, np.float32))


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


def test_the_check_names_the_first_parameter_at_fault():
    def only_when_eager(self, h):
        return self.part(h if torch.compiler.is_exporting() else h.detach())

    with pytest.raises(HloCallError, match="first in the gradient of gain"):
        hlocall.from_torch(Net(only_when_eager, part=nn.Dropout(0.1)).train(), (sample(4, 6),))


def hooked(h):
    h.register_hook(torch.neg)
    return h


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (hooked, r"(?s)register_hook.*h\.register_hook\(torch\.neg\)"),
        (lambda h: h[h > 0], r"(?s)depends on data.*test_from_torch\.py"),
        (lambda h: h if h.sum() > 0 else -h, r"(?s)cannot trace.*test_from_torch\.py"),
    ],
)
def test_a_refusal_names_the_cause_and_the_line(function, message):
    with pytest.raises(HloCallError, match=message):
        hlocall.from_torch(Net(lambda self, h: function(h)), (sample(4, 6),))
