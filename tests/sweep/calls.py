"""The public functions of JAX's library, each with arguments that it takes."""

import inspect
import itertools
import types

import jax
import jax.scipy as jsp
import numpy as np
from jax import lax, nn
from jax import numpy as jnp

ROOTS = {"jnp": jnp, "nn": nn, "jsp": jsp, "lax": lax}
# These read files, print, change settings, or never end on a tracer.
LEFT_OUT = "from_dlpack fromfile fromiter load print printoptions save savez set_printoptions dce_sink".split()


class Traced:
    """An argument of the module. Its values differ from one `seed` to the next; any other argument is fixed."""

    def __init__(self, *shape, form=lambda x: x, dtype=np.float32):
        self.shape, self.form, self.dtype = shape, form, dtype

    def draw(self, seed, position):
        """Seed 0 gives numbers between 0 and 1, where most functions are defined. Others give either sign."""
        rng = np.random.default_rng([seed, position])
        x = 2 * rng.standard_normal(self.shape) if seed else rng.uniform(0.1, 0.9, self.shape)
        return np.asarray(self.form(x)).astype(self.dtype)


V, M, S, CUBE, IMAGE = Traced(4), Traced(4, 4), Traced(), Traced(2, 3, 4), Traced(2, 2, 5, 4)
SQUARE = Traced(4, 4, form=lambda x: x @ x.T / 4 + np.diag([1, 2, 3, 4]))
SORTED, POSITIVE = Traced(4, form=np.sort), Traced(4, form=lambda x: abs(x) + 1)
I = Traced(4, form=lambda x: abs(x) * 7 % 4, dtype=np.int32)  # noqa: E741
N = Traced(form=lambda x: abs(x) * 7 % 3, dtype=np.int32)
B = Traced(4, form=lambda x: x > 0.5, dtype=bool)
Z = Traced(4, form=lambda x: x + 1j * np.cos(5 * x), dtype=np.complex64)
ORDER, GRID = np.int32([2, 0, 3, 1]), np.float32([0, 0.3, 0.6, 1])
WINDOW = (1, 1, 2, 2), (1, 1, 1, 2), "SAME"

# A function with no row in `CALLS` gets the first of these that it takes, after one array for each required parameter.
GUESSES = [
    *[(M, 1), (V, 2), (M, 0, 1), (V, I), (I, V), (B, V), (B, V, V), (M, (0,)), (M, (1, 0)), (V, I, V), (M, 1, 0), (4,)],
    *[((4,),), ([V, V],), ([M, M],), ([V, V], 0), (V, np.float16), (V, (2, 2)), (V, (2, 4)), (4, 4), ((4,), S), (2, V)],
    *[(I, V, V), (I, I, V), (I, I, V, V), (V, V, 0), (M, M, 0), (V, 2, 0), (np.float32, 4), (M, V, V), (V, V, V, V)],
]


def magnitudes(f):
    """For a factorisation, whose vectors have no fixed sign."""
    return lambda *args: jax.tree.map(lambda x: (x * x.conj()).real, tuple(f(*args)))


def sized(f, **options):
    return lambda *args: f(*args, size=4, **options)


def solved(f):
    return lambda a, b: f(a, b, tol=1e-7)[0]


def rotated(quaternion, x):
    return jsp.spatial.transform.Rotation.from_quat(quaternion).apply(x)


def step(carry, x):
    return jnp.sin(carry * x), carry


# A row is the arguments, after a function to call in the place of the named one if there is need.
# fmt: off
CALLS = {
    **{f"jnp.{name}": (sized(getattr(jnp, name)), V) for name in "argwhere flatnonzero nonzero unique unique_all unique_counts unique_inverse unique_values".split()},
    **{f"jnp.{name}": (sized(getattr(jnp, name)), V, V) for name in "intersect1d setdiff1d setxor1d union1d".split()},
    **{f"jnp.{name}": (sized(getattr(jnp, name)), B, V) for name in ("compress", "extract")},
    **{f"jnp.{name}": (Traced(3), Traced(3)) for name in ("cross", "linalg.cross")},
    **{f"jnp.{name}": (CUBE, 2) for name in ["dsplit"]},
    **{f"jnp.{name}": (V, S) for name in "quantile nanquantile percentile nanpercentile".split()},
    **{f"jnp.{name}": (S, S, 4) for name in "linspace logspace geomspace".split()},
    **{name: (magnitudes(eval(name)), SQUARE) for name in "jnp.linalg.eigh jnp.linalg.svd jnp.linalg.qr jsp.linalg.eigh jsp.linalg.svd jsp.linalg.qr lax.linalg.eigh lax.linalg.svd lax.linalg.qr".split()},
    **{f"jsp.sparse.linalg.{name}": (solved(getattr(jsp.sparse.linalg, name)), SQUARE, V) for name in ("bicgstab", "cg", "gmres")},
    **{f"lax.{name}": (V, 2) for name in ("approx_max_k", "approx_min_k", "top_k", "integer_pow")},
    "jnp.apply_along_axis": (lambda x: jnp.apply_along_axis(jnp.sort, 0, x), M),
    "jnp.apply_over_axes": (lambda x: jnp.apply_over_axes(jnp.sum, x, [0]), M),
    "jnp.bincount": (lambda i, w: jnp.bincount(i, w, length=4), I, V),
    "jnp.choose": (lambda i, x: jnp.choose(i, x, mode="clip"), I, M),
    "jnp.clip": (V, 0.3, 0.7),
    "jnp.digitize": (V, SORTED),
    "jnp.einsum": (lambda a, b: jnp.einsum("ij,jj->i", a, b), M, M),
    "jnp.fill_diagonal": (lambda a, b: jnp.fill_diagonal(a, b, inplace=False), M, V),
    "jnp.interp": (V, GRID, V),
    "jnp.linalg.tensorinv": (SQUARE, 1),
    "jnp.packbits": (B,),
    "jnp.piecewise": (lambda x: jnp.piecewise(x, [x < 0.5], [jnp.sin, jnp.exp]), V),
    "jnp.place": (lambda a, m, b: jnp.place(a, m, b, inplace=False), V, B, V),
    "jnp.polyfit": (GRID, V, 2),
    "jnp.put": (lambda a, b: jnp.put(a, ORDER[:2], b[:2], inplace=False), V, V),
    "jnp.put_along_axis": (lambda a, b: jnp.put_along_axis(a, ORDER[:2], b[:2], 0, inplace=False), V, V),
    "jnp.ravel_multi_index": (lambda i, j: jnp.ravel_multi_index((i, j), (4, 4), mode="clip"), I, I),
    "jnp.searchsorted": (SORTED, V),
    "jnp.select": ([B, B], [V, V]),
    "jnp.take_along_axis": (V, I, 0),
    "jnp.unpackbits": (Traced(4, form=lambda x: abs(x) * 30, dtype=np.uint8),),
    "jnp.vectorize": (jnp.vectorize(jnp.dot, signature="(n),(n)->()"), M, V),
    "jnp.where": (B, V, V),
    "nn.dot_product_attention": (IMAGE, IMAGE, IMAGE),
    "nn.one_hot": (I, 4),
    "jsp.linalg.cho_solve": (lambda a, b: jsp.linalg.cho_solve(jsp.linalg.cho_factor(a), b), SQUARE, V),
    "jsp.linalg.eigh_tridiagonal": (lambda d, e: jsp.linalg.eigh_tridiagonal(d, e[1:], eigvals_only=True), V, V),
    "jsp.linalg.funm": (lambda a: jsp.linalg.funm(a, jnp.exp), SQUARE),
    "jsp.linalg.lu_solve": (lambda a, b: jsp.linalg.lu_solve(jsp.linalg.lu_factor(a), b), SQUARE, V),
    "jsp.ndimage.map_coordinates": (M, [V, V], 1),
    "jsp.spatial.transform.Rotation": (rotated, V, Traced(3)),
    "jsp.special.bessel_jn": (lambda z: jsp.special.bessel_jn(z, v=2, n_iter=12), POSITIVE),
    "jsp.special.multigammaln": (POSITIVE, 2),
    "jsp.special.polygamma": (I, POSITIVE),
    "jsp.special.zeta": (POSITIVE, POSITIVE),
    "jsp.stats.gaussian_kde": (lambda data, x: jsp.stats.gaussian_kde(data)(x), V, V),
    "jsp.stats.multivariate_normal.logpdf": (V, V, SQUARE),
    "jsp.stats.multivariate_normal.pdf": (V, V, SQUARE),
    **{f"lax.{name}": (M, 1, np.int32) for name in ("argmax", "argmin")},
    **{f"lax.reduce_{name}": (B, (0,)) for name in ("and", "or", "xor")},
    "lax.associative_scan": (lambda x: lax.associative_scan(jnp.multiply, x), V),
    "lax.batch_matmul": (M, M),
    "lax.bitcast_convert_type": (V, np.int32),
    "lax.broadcast_in_dim": (V, (2, 4), (1,)),
    "lax.cond": (lambda x: lax.cond(x[0] > 0.5, jnp.sin, jnp.exp, x), V),
    **{f"lax.{name}": (IMAGE, IMAGE, (1, 2), "SAME") for name in ("conv", "conv_general_dilated")},
    "lax.conv_general_dilated_patches": (IMAGE, (2, 2), (1, 1), "SAME"),
    "lax.conv_transpose": (Traced(1, 3, 2), Traced(2, 2, 3), (2,), "SAME"),
    "lax.conv_with_general_padding": (IMAGE, IMAGE, (1, 1), [(1, 1), (0, 2)], (1, 2), (1, 1)),
    "lax.dot_general": (M, M, (((0,), (1,)), ((), ()))),
    "lax.dynamic_index_in_dim": (M, N),
    "lax.dynamic_slice": (V, [N], (2,)),
    "lax.dynamic_slice_in_dim": (V, N, 2),
    "lax.dynamic_update_index_in_dim": (M, V, N, 0),
    "lax.dynamic_update_slice": (V, Traced(2), [N]),
    "lax.dynamic_update_slice_in_dim": (V, Traced(2), N, 0),
    "lax.fft": (Z, lax.FftType.FFT, (4,)),
    "lax.fori_loop": (lambda x: lax.fori_loop(0, 3, lambda i, y: jnp.sin(y) * x, x), V),
    "lax.gather": (V, ORDER[:, None], lax.GatherDimensionNumbers((), (0,), (0,)), (1,)),
    "lax.index_take": (M, [I], (0,)),
    "lax.linalg.cholesky_update": (lambda r, w: lax.linalg.cholesky_update(jnp.triu(r), w), SQUARE, V),
    "lax.linalg.symmetric_product": (lambda a, c: lax.linalg.symmetric_product(a, c, beta=2, symmetrize_output=True), M, M),
    "lax.linalg.lu_pivots_to_permutation": (I, 4),
    "lax.linalg.tridiagonal_solve": (lambda a, d, c, b: lax.linalg.tridiagonal_solve(a.at[0].set(0), d + 9, c.at[-1].set(0), b), V, V, V, M),
    "lax.map": (lambda x: lax.map(jnp.sin, x), M),
    "lax.pad": (V, S, [(1, 2, 1)]),
    "lax.ragged_dot": (M, Traced(2, 4, 3), np.int32([1, 3])),
    "lax.ragged_dot_general": (M, M, np.int32([1, 3]), lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])),
    "lax.reduce": (lambda x: lax.reduce(x, 1.0, lambda a, b: a * b, (0,)), M),
    "lax.reduce_precision": (V, 5, 10),
    "lax.reduce_window": (IMAGE, -np.inf, lax.max, *WINDOW),
    "lax.reshape": (M, (2, 8), (1, 0)),
    "lax.scan": (lambda x, xs: lax.scan(step, x, xs), V, M),
    **{f"lax.scatter{name}": (V, ORDER[:2, None], Traced(2), lax.ScatterDimensionNumbers((), (0,), (0,))) for name in ("", "_add", "_max", "_min", "_mul", "_sub")},
    "lax.slice": (V, (1,), (3,)),
    "lax.slice_in_dim": (V, 1, 3),
    "lax.squeeze": (Traced(4, 1), (1,)),
    "lax.switch": (lambda i, x: lax.switch(i, [jnp.sin, jnp.exp, jnp.tanh], x), N, V),
    "lax.while_loop": (lambda x: lax.while_loop(lambda y: abs(y).sum() < 9, lambda y: 2 * y, x), V),
}
# fmt: on


def public_functions():
    """By name, each once. A class or an initialiser is no function of arrays."""
    found, pending = {}, list(ROOTS.items())
    while pending:
        prefix, module = pending.pop(0)
        for word in sorted(word for word in dir(module) if word[0] != "_" and word not in LEFT_OUT):
            member, name = getattr(module, word, None), f"{prefix}.{word}"
            if isinstance(member, types.ModuleType):
                if member.__name__ == f"{module.__name__}.{word}" and word != "initializers":
                    pending.append((name, member))
            elif name in CALLS or (callable(member) and not isinstance(member, type)):
                found.setdefault(id(member), (name, member))
    return dict(found.values())


def candidates(name, function):
    """Pairs of a function and its arguments, the likeliest first."""
    if name in CALLS:
        row = CALLS[name]
        return [(row[0], row[1:]) if callable(row[0]) else (function, row)]
    try:
        parameters = inspect.signature(function).parameters.values()
        count = sum(p.default is p.empty and p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters)
    except (TypeError, ValueError):
        count = 1
    count = getattr(function, "nin", count)
    arrays = [SQUARE, V, I] if "linalg" in name else [V, M, I, Z, CUBE]
    plain = [(x,) * count for x in arrays] + [(SQUARE, *[V] * (count - 1))]
    return [(function, args) for args in itertools.chain(plain, GUESSES)]
