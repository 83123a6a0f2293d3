"""Fourier transforms. PyTorch writes `torch.fft`, `stft` and `istft` with these three ops."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from hlocall._torch.aten.arrays import full, narrow, with_size
from hlocall._torch.aten.dtypes import convert
from hlocall._torch.aten.markers import marker
from hlocall._torch.aten.registry import Out, Size, rule


def _transform(x: Array, axis: int, kind: str, size: Size, dtype: object) -> Array:
    """One axis, which has `size` elements in the result. A marker, as JAX refuses a symbolic length."""
    x = jnp.moveaxis(x, axis, -1)
    like = Out(with_size(x.shape, -1, size), dtype)
    return jnp.moveaxis(marker("fft", x, like=like, kind=kind) if x.size != 0 else full(like.shape, 0, dtype), -1, axis)


def _scaled(x: Array, sizes: Sequence[Size], normalization: int, is_inverse: bool) -> Array:
    """PyTorch divides by the size to the power `normalization / 2`. StableHLO's inverse has divided by the size."""
    power = is_inverse - normalization / 2
    return x * convert(math.prod(sizes), x.real.dtype) ** power if power else x


@rule("_fft_c2c")
def complex_to_complex(out: Out, x: Array, dims: Sequence[int], normalization: int, is_forward: bool) -> Array:
    for axis in dims:
        x = _transform(x, axis, "FFT" if is_forward else "IFFT", x.shape[axis], x.dtype)
    return _scaled(x, [x.shape[axis] for axis in dims], normalization, not is_forward)


@rule("_fft_r2c")
def real_to_complex(out: Out, x: Array, dims: Sequence[int], normalization: int, is_one_sided: bool) -> Array:
    if not is_one_sided:
        return complex_to_complex(out, convert(x, out.dtype), dims, normalization, True)
    half = _transform(x, dims[-1], "RFFT", out.shape[dims[-1]], out.dtype)
    return _scaled(complex_to_complex(out, half, dims[:-1], 0, True), [x.shape[i] for i in dims], normalization, False)


@rule("_fft_c2r")
def complex_to_real(out: Out, x: Array, dims: Sequence[int], normalization: int, size: Size) -> Array:
    half = complex_to_complex(out, narrow(x, dims[-1], 0, size // 2 + 1), dims[:-1], 2, False)
    return _scaled(
        _transform(half, dims[-1], "IRFFT", out.shape[dims[-1]], out.dtype),
        [out.shape[i] for i in dims],
        normalization,
        True,
    )
