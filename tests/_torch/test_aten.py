"""What `op_db` does not try of the rules for PyTorch's ops: dynamic sizes, bad data, draws, loops and narrow types."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

import hlocall

torch = pytest.importorskip("torch")
nn, F, T = torch.nn, torch.nn.functional, torch.tensor
DYNAMIC, KEY = torch.export.Dim.DYNAMIC, jax.random.key(0)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def imported(function, *example, dynamic=None, check=False):
    """`dynamic` lists the dynamic axes of the first argument."""
    shapes = dynamic and ((dict.fromkeys(dynamic, DYNAMIC), *[None] * (len(example) - 1)),)
    module, params, buffers = hlocall.from_torch(Calls(function), example, dynamic_shapes=shapes, check=check)
    return lambda *args, **options: module(params, buffers, *args, **options)[0]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_as_in_pytorch(function, x, example=None):
    """The axes in which the example's shape differs are dynamic."""
    example = x if example is None else example
    f = imported(function, example, dynamic=[i for i in range(x.ndim) if x.shape[i] != example.shape[i]] or None)
    y = function(x := x.clone().requires_grad_())
    (gradient,) = torch.autograd.grad(y, x, cotangent := normal(*y.shape) + 2)

    def both(x):
        y, pull = jax.vjp(f, x)
        return y, *pull(cotangent.numpy())

    assert_close(jax.jit(both)(x.detach().numpy()), (y.detach(), gradient), rtol=1e-3, atol=1e-4)


def joined(*tensors):
    return torch.cat([x.flatten() for x in tensors])


def written(x):
    y = x.clone()
    y[..., 1:-1] = x[..., 2:] * 2
    y[:, :, -1] = 0
    y[..., ::2] += 1
    return y


KERNEL = normal(2, 2, 3, 3)
OF_ANY_SIZE = {
    "slices": lambda x: joined(x[..., 1:], x[:, :, -3:], x[..., ::2], x[:, :, -1], x[..., : x.shape[-1] // 2], written(x)),
    "moves": lambda x: joined(x.roll(2, -1), x.flip(2).tril(), x.repeat(1, 2, 1, 2), x.unfold(3, 3, 2), x.diff(), *x.chunk(2, 1)),
    "padding": lambda x: joined(*(F.pad(x, (1, 2, -1, 1), mode) for mode in ("constant", "reflect", "replicate")), F.pad(x, (1, 2, 0, 1), "circular")),
    "padding to a multiple": lambda x: F.pad(x, (0, -x.shape[-1] % 4)),
    "convolutions": lambda x: joined(F.conv2d(x, KERNEL, stride=2, padding=1), F.conv_transpose2d(x, KERNEL, stride=2), F.conv2d(x, KERNEL, padding="same") + x),
    "pooling": lambda x: joined(F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, (1, 3)), F.adaptive_max_pool2d(x, 2)),
    "resizing": lambda x: joined(F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x, (4, 5), mode="bicubic", antialias=True)),
    "statistics": lambda x: joined(x.var((0, 3)), x.logsumexp(2), x.cumsum(-1), x.max(3).values, F.group_norm(x, 2), x.mean(2) * x.shape[-1] ** -0.5),
    "orders": lambda x: joined(x.sort(-1).values, x.topk(2, 2).values, x.median(3).values, x.gather(2, x.argmin(2, True)), x.cummax(2).values),
    "attention": lambda x: joined(F.scaled_dot_product_attention(x, x, x, is_causal=True), F.scaled_dot_product_attention(x, x, x, x @ x.mT > 1)),
    "fourier": lambda x: joined(torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * 1j, x.shape[-2:]), torch.fft.fft(x, dim=2).real),
    "positions": lambda x: x * torch.arange(x.shape[-1]) + torch.eye(x.shape[2], x.shape[3]),
    "solves": lambda x: torch.linalg.solve(torch.linalg.cholesky(x @ x.mT + torch.eye(x.shape[2])), x),
}  # fmt: skip


@pytest.mark.parametrize("name", OF_ANY_SIZE)
def test_a_rule_takes_dynamic_sizes(name):
    assert_as_in_pytorch(OF_ANY_SIZE[name], normal(2, 2, 9, 14), normal(3, 2, 7, 10))


LAYERS = {
    "projected LSTM": lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
    "GRU": lambda: nn.GRU(3, 4, 2, batch_first=True),
    "RNN": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False, bidirectional=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_takes_any_length(name):
    torch.manual_seed(0)
    layer = LAYERS[name]().requires_grad_(False)
    assert_as_in_pytorch(lambda x: joined(*torch.utils._pytree.tree_leaves(layer(x))), normal(6, 7, 3), normal(4, 5, 3))


def scanned(x):
    from torch._higher_order_ops.scan import scan

    return joined(*scan(lambda state, row: (state.sin() + row, state * row), x[0] * 2, x))


def stft(x):
    spectrum = torch.stft(x.flatten(), 8, 2, window=torch.hann_window(8), return_complex=True)
    return joined(spectrum.abs(), torch.istft(spectrum * spectrum.abs(), 8, 2, window=torch.hann_window(8)))


def factors(x):
    """What does not depend on the signs of the vectors."""
    (u, s, vh), (values, vectors) = torch.linalg.svd(x), torch.linalg.eigh(x @ x.T)
    return joined(u * s.sqrt() @ vh[:4], vectors * values.sqrt() @ vectors.T)


FUNCTIONS = {
    "scan": scanned,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + torch.cond(x.sum() < 0, torch.sin, torch.cos, (x,)),
    "stft": stft,
    "factors": factors,
    "windows": lambda x: x * torch.hamming_window(6, False) + torch.hann_window(6) * torch.hann_window(1),
    "a scale that keeps or doubles a size": lambda x: F.interpolate(x[None, None], scale_factor=(1.2, 2.1)),
    "complex functions on an axis and a diagonal": lambda x: joined(torch.complex(x, x - x.detach()).exp().imag, torch.complex(x, x.detach()).sqrt().real),
    "long adaptive windows": lambda x: F.adaptive_avg_pool1d(x.flatten().repeat(1, 3000), 40_001)[:, -9:],
    "singular determinants": lambda x: joined(*((x[:n, :n] - x[:n, :n].detach() * (torch.arange(n) == 0)).det() for n in (1, 2, 3, 4))),
    "a start from data": lambda x: x.narrow(1, x[0].argmin() // 2, 2) * x.detach().max().item(),
    "an infinite cotangent on a flat side": lambda x: joined(x.clamp(min=0).sqrt(), torch.maximum(x, x.detach() * 0).sqrt(), x.relu().sqrt()),
    "a row that is masked whole": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, torch.ones(4, 4).tril(-1).bool()),
    "probabilities of 0 and 1": lambda x: F.binary_cross_entropy((x * 30).clamp(0, 1), (x.flip(0) > 0).float().detach(), reduction="none"),
    "labels that cannot be aligned": lambda x: F.ctc_loss(x.reshape(2, 2, 6).log_softmax(-1), T([[1, 1], [2, 3]]), T([2, 2]), T([2, 2]), zero_infinity=True),
    "fake quantisation": lambda x: torch.fake_quantize_per_channel_affine(x, T([0.1, 0.2, 0.3, 0.4]), T([0, 1, 0, -1]).int(), 0, -4, 3),
}  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_pytorchs_value_and_gradient(name):
    assert_as_in_pytorch(FUNCTIONS[name], normal(4, 6))


WITH_INDICES = {
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "embedding": lambda x, i: F.embedding(i, x),
    "index_copy": lambda x, i: x.index_copy(0, i, x * 2),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[:, None], x, "amax"),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i),
    "one_hot": lambda x, i: F.one_hot(i, 3) * x,
    "integers": lambda x, i: x * T([5, 6])[i, None],
    "booleans": lambda x, i: torch.where(T([True, False])[i, None], x, 0),
    "index_fill": lambda x, i: x.index_fill(1, i, 0),
}


@pytest.mark.parametrize("name", WITH_INDICES)
def test_an_index_out_of_range_gives_nan(name):
    x, f = normal(2, 3), jax.jit(imported(WITH_INDICES[name], normal(2, 3), T([0, 1])))
    assert_close(f(x.numpy(), np.int32([1, 0])), WITH_INDICES[name](x, T([1, 0])))
    for index in [0, 3], [-4, 1]:
        with pytest.raises((IndexError, RuntimeError)):
            WITH_INDICES[name](x, T(index))
        assert np.isnan(f(x.numpy(), np.int32(index))).any()


@pytest.mark.parametrize("function", [lambda i: T([5, 6])[i - 1], lambda i: 6 // i], ids=["index", "division"])
def test_an_invalid_integer_result_is_an_error(function):
    f = imported(function, T([1, 2]))
    assert f(np.int32([2, 1])).tolist() == function(T([2, 1])).tolist()
    with pytest.raises((hlocall.HloCallError, jax.errors.JaxRuntimeError), match="PyTorch would raise"):
        np.asarray(f(np.int32([0, 3])))


def test_every_op_without_a_rule_is_named_at_once():
    with pytest.raises(hlocall.HloCallError, match=r"(?s)airy_ai.*test_aten.py.*masked_select.*depends on data"):
        imported(lambda x: (torch.special.airy_ai(x), x.masked_select(x > 0)), normal(3))


distributions = torch.distributions
DRAWS = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape) + torch.randint_like(x, 2**20) % 2,
    "randperm": lambda x: torch.randperm(len(x)).diff() / len(x),
    "dropout": lambda x: F.dropout(x, 0.3) + F.alpha_dropout(x, 0.2, True) + F.rrelu(-x, training=True),
    "in place": lambda x: x.clone().exponential_(2) + x.clone().geometric_(0.4) + x.clone().log_normal_(0, 0.3) + x.clone().cauchy_().atan(),
    "multinomial": lambda x: torch.multinomial(T([0.0, 1, 3, 0, 2]), len(x), True) + torch.multinomial(x[:, None] * T([1.0, 0, 2, 5]), 2)[:, 1],
    "Gamma": lambda x: distributions.Gamma(x * 0.7, 2).rsample(),
    "Beta": lambda x: distributions.Beta(x * 2, x.detach() * 5).rsample(),
    "counts": lambda x: torch.poisson(x * 4) + distributions.Binomial(9, x * 0.3).sample() + torch.bernoulli(x / 2),
}  # fmt: skip


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_pytorchs_distribution_and_follow_the_key(name):
    torch.manual_seed(0)
    x = torch.ones(20_000)
    f, want = jax.jit(imported(DRAWS[name], x)), DRAWS[name](x).double().numpy()
    got = np.float64(f(x.numpy(), rng=KEY))
    for level in np.quantile(want, [0.05, 0.3, 0.5, 0.7, 0.95]) + 1e-4:
        assert abs((got <= level).mean() - (want <= level).mean()) < 0.02
    assert np.array_equal(got, f(x.numpy(), rng=KEY)) and not np.array_equal(got, f(x.numpy(), rng=jax.random.key(1)))


@pytest.mark.parametrize("name", ["dropout", "in place", "multinomial", "Gamma", "Beta"])
def test_the_self_check_draws_the_same_numbers_on_both_sides(name):
    x = torch.linspace(0.5, 3, 12)
    f = imported(lambda x: x * DRAWS[name](x), x, check=True)
    assert np.isfinite(f(x.numpy(), rng=KEY)).all()


def test_the_slope_of_a_beta_draw_is_that_of_its_quantile():
    from scipy import stats

    x, a, b = np.meshgrid([0.02, 0.3, 0.6, 0.97], [0.4, 2.0, 9.0], [0.5, 3.0, 7.0])
    lower, upper = ((tail(x, a - 1e-5, b) - tail(x, a + 1e-5, b)) / 2e-5 for tail in (stats.beta.cdf, stats.beta.sf))
    slope = np.where(stats.beta.cdf(x, a, b) < 0.5, lower, -upper) / stats.beta.pdf(x, a, b)
    args = [T(y).float() for y in (x, a, a + b)]
    assert_close(imported(torch._dirichlet_grad, *args)(*args), slope / (1 - x), rtol=2e-3, atol=1e-5)


def lowered_gradient(function, *args):
    """The text of a gradient for a TPU, which has no 64-bit types of its own."""
    f = imported(function, *args)
    likes = [jax.ShapeDtypeStruct(x.shape, str(x.dtype)[6:].replace("64", "32")) for x in args]
    gradient = jax.grad(lambda *args: f(*args, rng=KEY).astype(np.float32).sum())
    return jax.jit(gradient).trace(*likes).lower(lowering_platforms=("tpu",)).as_text()


def test_a_16_bit_layer_multiplies_in_16_bits():
    text = lowered_gradient(lambda x: F.linear(x, x, x[0]).sin() @ x, normal(4, 4).bfloat16())
    products = re.findall(r"dot_general.*: \((.*)\) ->", text)
    assert products and not any("f32" in operands for operands in products)


def test_the_gradient_of_a_16_bit_read_is_summed_in_float32():
    table, ids = torch.ones(2, 2).bfloat16(), torch.zeros(1024, dtype=torch.long)
    f = imported(lambda table, ids: F.embedding(ids, table) + table[1], table, ids)
    gradient = jax.grad(lambda table: f(table, ids).astype(np.float32).sum())(jnp.ones((2, 2), jnp.bfloat16))
    assert gradient.tolist() == [[1024, 1024], [1024, 1024]]


def test_the_rules_bring_no_64_bit_type():
    def function(x, ids):
        parts = (f(x) for name, f in OF_ANY_SIZE.items() if name not in ("solves", "fourier"))
        return joined(*parts, F.cross_entropy(F.embedding(ids, x[0, 0]), ids), F.dropout(x), x[ids]).sin()

    assert not re.findall(
        r"tensor<(?:\d+x)*[fi]64>(?!.*dense)",
        re.sub(r"dense<[^>]*> : tensor<\S+xi64>", "", lowered_gradient(function, normal(2, 2, 7, 10), T([0, 1]))),
    )


def test_a_grouped_product_has_pytorchs_value_and_gradient():
    def function(x):
        return torch._grouped_mm(x.bfloat16(), (x[:3, :, None] * x[0]).bfloat16(), T([2, 2, 8]).int()).float()

    x = (normal(8, 8) * 2).round() / 2
    y = function(x.requires_grad_())
    value, pull = jax.vjp(imported(function, x.detach()), x.detach().numpy())
    (gradient,) = torch.autograd.grad(y, x, torch.ones(8, 8))
    assert_close((value, *pull(np.ones((8, 8), "f"))), (y.detach(), gradient), rtol=2e-2, atol=0.1)


def test_a_quotient_that_is_a_whole_number_rounds_to_that_number():
    def f(x):
        i = x.long()
        floats = (x / 47).floor(), (x / 41).frac(), (x / 82).round(), torch.ones_like(x)[:41].mean().trunc()
        integers = (i / 41).long(), (x / 41 * 2).clamp(0, 99).int(), torch.bucketize(x / 41, x[:9], right=True)
        return *floats, *integers, x / 41 >= 1, torch.linspace(i[50], 1, 50, dtype=torch.int32)

    x = torch.arange(2000.0)
    assert_close(imported(f, x)(x.numpy()), f(x), atol=1e-5)


@pytest.mark.parametrize("after", [torch.exp, lambda y: y[1:], lambda y: y], ids=["exp", "dropped", "kept"])
def test_xlogy_at_its_pole_has_pytorchs_slope(after):
    x, y = T([2.0, 1, 0, 3], requires_grad=True), T([0.0, 2, 0, 0.5])
    function = imported(lambda x, y: after(torch.xlogy(x, y)).sum(), x.detach(), y)
    want = torch.autograd.grad(after(torch.xlogy(x, y)).sum(), x)[0]
    np.testing.assert_allclose(jax.grad(function)(x.detach().numpy(), y.numpy()), want, rtol=1e-5)


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="This PyTorch has no such loss.")
def test_a_chunked_loss_keeps_its_logits_in_float32():
    def loss(x, weights, options=None):
        return F.linear_cross_entropy(x, weights, T([0, 1, 2]), reduction="none", options=options)

    x, weights = (normal(3, 8) + 8).bfloat16(), (normal(4, 8) / 16 + 4).bfloat16()
    chunked = lambda x, w: loss(x.bfloat16(), w.bfloat16(), torch.nn.LinearCrossEntropyOptions()).float()
    got = imported(chunked, x.float(), weights.float())(x.float().numpy(), weights.float().numpy())
    assert_close(got, loss(x.float(), weights.float()), rtol=1e-2)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="This PyTorch has no such loss.")
def test_a_plain_linear_loss_has_the_type_that_autocast_gives_it():
    @torch.autocast("cpu", torch.bfloat16)
    def loss(x, weights):
        return F.linear_cross_entropy(x.bfloat16(), weights, T([0, 1, 2]))

    x, weights = normal(3, 8), normal(4, 8)
    assert f"torch.{imported(loss, x, weights)(x.numpy(), weights.numpy()).dtype}" == str(loss(x, weights).dtype)
