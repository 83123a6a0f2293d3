"""Every op in PyTorch's own table of ops and samples, `op_db`, must give PyTorch's values and gradients.

By default one sample runs for each of a few ops, which the commit chooses. `HLOCALL_OP_SAMPLES=all` runs every sample of
every op in every kind, which takes hours, and `HLOCALL_OP_SAMPLES=4` that many of each.
"""

import itertools
import os
import random
import re
import subprocess
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlocall

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
pytree = torch.utils._pytree
database = pytest.importorskip("torch.testing._internal.common_methods_invocations")

# Rounded samples lie on kinks, zeros and ties. Extremes are for elementwise ops.
KINDS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int32": torch.int32, "complex64": torch.complex64}
KINDS |= {"rounded": torch.float32, "rounded_complex": torch.complex64, "extremes": torch.float32}
EXTREMES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 1e-9, -1e-9, 30.0, -30.0, 200.0, -200.0, 1e4, -1e4]
WIDER = {torch.bfloat16: torch.float32, torch.float32: torch.float64, torch.complex64: torch.complex128}
QUICK_KINDS, QUICK_CASES, SAMPLES_IN_A_MODEL = ("float32", "bfloat16", "int32"), 30, 24

# They are private, draw numbers, leave memory unset, need a GPU, or give factors that are fixed only up to signs.
LEFT_OUT = re.compile(
    r"^_|^torch\.ops|^jiterator|empty|resize|dropout|rrelu|^rand|normal$|^normal|bernoulli|uniform|exponential|cauchy"
    r"|geometric|multinomial|lowrank|svd$|linalg\.eigh?$|multi_head_attention|sparse|fractional"
    r"|as_strided_scatter"  # PyTorch's gradient for it is that of the part which it overwrites.
)
# PyTorch does not say which of equal elements these take, so they get only samples without ties.
OPEN_AT_TIES = re.compile(r"sort|topk|kthvalue|median|mode$|quantile")
# Rounded samples would be singular matrices, or poles.
NOT_ROUNDED = re.compile(r"linalg|cholesky|^lu|inverse|det$|qr|solve|nuc|digamma|polygamma")
# A cast out of range is undefined, and at poles and infinities PyTorch's special functions give arbitrary numbers.
WITHOUT_EXTREMES = re.compile(r"^(byte|char|short|int|long)$|polygamma|igamma|zeta|log_ndtr")
# These may be refused, with an error that says why.
REFUSED = re.compile(
    r"masked_select|nonzero|argwhere|unique.*|bincount|repeat_interleave|tensor_split|histogramdd|hash_tensor|.*inter-area|linalg.ldl.*|.*polynomial.*|special.airy_ai"
)
IS_OLDER = torch.__version__ < "2.16"  # Older releases trace fewer ops, so any may be refused. None may be wrong.


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def commit():
    """Without git, any fixed word serves."""
    try:
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, cwd=os.path.dirname(__file__)).stdout
    except OSError:
        return b""


SAMPLES = os.environ.get("HLOCALL_OP_SAMPLES")


def applies(op, kind):
    name = name_of(op)
    if KINDS[kind] not in op.supported_dtypes("cpu") or LEFT_OUT.search(op.name):
        return False
    if kind == "extremes":
        return isinstance(op, database.UnaryUfuncInfo | database.BinaryUfuncInfo) and not WITHOUT_EXTREMES.search(name)
    if "rounded" in kind and (NOT_ROUNDED.search(name) or not op.supports_autograd):
        return False
    is_refused = name == "logcumsumexp" and "complex" in kind
    return not is_refused and (kind == "float32" or not OPEN_AT_TIES.search(name))


CASES = [
    pytest.param(op, kind, id=f"{name_of(op)}-{kind}")
    for kind in (KINDS if SAMPLES else QUICK_KINDS)
    for op in database.op_db
    if applies(op, kind)
]


class Sample(NamedTuple):
    op: Any
    kind: str
    call: Any  # The first argument, the others, and the keywords.
    results: list  # These are PyTorch's, as NumPy arrays.
    cotangents: list
    gradients: list

    def __str__(self):
        call = pytree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}"[6:], self.call)
        return f"{name_of(self.op)}-{self.kind} {call}"


class Calls(torch.nn.Module):
    """Several samples in one model, as an import costs more than an op."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, *tensors):
        given, results = iter(tensors), []
        for op, call in self.calls:
            first, args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(given).clone(), call)
            results += tensors_in(op.op(first, *args, **kwargs))
        return results


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if torch.is_tensor(x)]


def as_array(x):
    x = x.detach().resolve_conj().resolve_neg().clone()
    return x.float().numpy().astype(jnp.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


def with_floats(change, call):
    def one(x):
        return change(x.detach()).requires_grad_(x.requires_grad) if x.is_floating_point() or x.is_complex() else x

    return pytree.tree_map_only(torch.Tensor, one, call)


def rounded(x):
    """Complex numbers come out on the real axis and the diagonals, and off most branch cuts."""
    return torch.complex(rounded(x.real).abs() + 1, rounded(x.imag)) / 5 if x.is_complex() else (x / 3).round()


def in_pytorch(op, kind, call):
    inputs, generator = tensors_in(call), torch.Generator().manual_seed(0)

    def cotangent(y):
        """Eighths, which every type holds exactly."""
        real, imaginary = torch.randint(-16, 17, (2, *y.shape), generator=generator) / 8
        return (torch.complex(real, imaginary) if y.is_complex() else real).to(y.dtype) if y.requires_grad else None

    results = Calls([(op, call)])(*inputs)
    cotangents, gradients = list(map(cotangent, results)), []
    if terms := [(y * w).sum().real for y, w in zip(results, cotangents, strict=True) if w is not None]:
        gradients = torch.autograd.grad(sum(terms), [x for x in inputs if x.requires_grad], materialize_grads=True)
    arrays = ([None if x is None else as_array(x) for x in group] for group in (results, cotangents, gradients))
    return Sample(op, kind, call, *arrays)


def in_jax(samples):
    """The results and the gradients of each sample."""
    model, inputs = Calls([(s.op, s.call) for s in samples]), tensors_in([s.call for s in samples])
    module, params, buffers = hlocall.from_torch(model, tuple(x.detach() for x in inputs), check=False)
    arrays, cotangents = list(map(as_array, inputs)), [w for s in samples for w in s.cotangents]
    is_moving = [x.requires_grad and bool(s.gradients) for s in samples for x in tensors_in(s.call)]

    def loss(moving, arrays, cotangents):
        results = module(params, buffers, *(moving.get(i, x) for i, x in enumerate(arrays)))[0]
        pairs = zip(results, cotangents, strict=True)
        return sum((jnp.sum(y * w).real.astype("f") for y, w in pairs if w is not None), np.float32(0)), results

    types = {x.dtype.name for x in arrays + [y for s in samples for y in s.results]}
    with jax.enable_x64(bool(types & {"float64", "complex128", "int64"})):
        moving = {i: x for i, x in enumerate(arrays) if is_moving[i]}
        gradients, results = jax.jit(jax.grad(loss, has_aux=True))(moving, arrays, cotangents)
    results, gradients = map(np.asarray, results), (np.asarray(x).conj() for x in gradients.values())
    return [
        {"results": [next(results) for _ in s.results], "gradients": [next(gradients) for _ in s.gradients]}
        for s in samples
    ]


def difference(got, want, tolerance, group):
    """What is wrong, if anything. A gradient is not judged where PyTorch's is not finite."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    is_wrong = got != want
    if want.dtype.kind not in "biu":
        got, want = (x.astype(np.complex128 if want.dtype.kind == "c" else np.float64) for x in (got, want))
        is_finite = np.isfinite(want)
        floor = tolerance * (np.median(np.abs(want[is_finite])) + 0.1) if is_finite.any() else 0
        is_wrong = ~np.isclose(got, want, tolerance, floor, equal_nan=True) & (is_finite | (group == "results"))
    return f"has {got[is_wrong][:4]} for {want[is_wrong][:4]}" if is_wrong.any() else None


def faults(samples):
    try:
        found = in_jax(samples)
    except hlocall.HloCallError as error:
        if half := len(samples) // 2:
            yield from itertools.chain(faults(samples[:half]), faults(samples[half:]))
        elif not (IS_OLDER or REFUSED.fullmatch(name_of(samples[0].op))) or "Internal" in str(error):
            yield f"{samples[0]}: {error}"
        return
    for sample, groups in zip(samples, found, strict=True):
        for group, i, got in ((group, i, x) for group, arrays in groups.items() for i, x in enumerate(arrays)):
            want, tolerance = getattr(sample, group)[i], 5e-2 if sample.kind == "bfloat16" else 1e-3
            fault = difference(got, want, tolerance, group)
            # Where PyTorch's own rounding shows, a wider type decides.
            if fault and got.shape == want.shape and want.size:
                exact = in_pytorch(
                    sample.op, sample.kind, with_floats(lambda x: x.to(WIDER.get(x.dtype, x.dtype)), sample.call)
                )
                exact = getattr(exact, group)[i].astype(want.dtype)
                ours, theirs = (np.abs(x.astype(complex) - exact.astype(complex)).max() for x in (got, want))
                is_nearer = sample.kind == "bfloat16" and got.dtype == want.dtype and ours <= theirs < np.inf
                fault = not is_nearer and difference(got, exact, tolerance, group) and fault
            if fault:
                yield f"{sample}: {group}[{i}] {fault}"


def has_subnormals(call):
    """XLA takes them for zero on a CPU."""
    floats = (x for x in tensors_in(call) if x.is_floating_point() and x.layout == torch.strided)
    return any(((x != 0) & (x.abs() < torch.finfo(x.dtype).tiny)).any() for x in floats)


def samples_of(op, kind):
    """Those for which PyTorch gives dense tensors, in a fixed order that mixes them."""
    torch.manual_seed(0)
    has_gradient = op.supports_autograd and KINDS[kind] in op.supported_backward_dtypes("cpu")
    calls = [(s.input, s.args, s.kwargs) for s in op.sample_inputs("cpu", KINDS[kind], requires_grad=has_gradient)]
    random.Random("0").shuffle(calls)
    if kind == "extremes":  # Every pair of them, with the options of one sample.
        grids = itertools.cycle(torch.meshgrid([torch.tensor(EXTREMES)] * 2, indexing="ij"))
        calls = [with_floats(lambda x: next(grids).clone(), calls[0])]
    for call in (call for call in calls if not call[2].get("dropout_p") and not has_subnormals(call)):
        try:
            sample = in_pytorch(op, kind, with_floats(rounded, call) if "rounded" in kind else call)
        except (RuntimeError, TypeError, ValueError, IndexError):
            continue
        for gradient in sample.gradients if kind == "extremes" else ():  # Only a finite function's slope is judged.
            for x in [*sample.results, *map(as_array, tensors_in(call))]:
                gradient[~np.isfinite(x)] = np.nan
        if sample.results:
            yield sample


@pytest.mark.parametrize(("op", "kind"), CASES if SAMPLES else random.Random(commit()).sample(CASES, QUICK_CASES))
def test_op_gives_pytorchs_values_and_gradients(op, kind):
    warnings.simplefilter("ignore")
    samples = list(itertools.islice(samples_of(op, kind), None if SAMPLES == "all" else int(SAMPLES or 1)))
    if not samples:
        pytest.skip("PyTorch gives no tensor for any sample.")
    groups = (samples[i : i + SAMPLES_IN_A_MODEL] for i in range(0, len(samples), SAMPLES_IN_A_MODEL))
    found = list(itertools.islice(itertools.chain.from_iterable(map(faults, groups)), 3))
    assert not found, "\n".join(found)
