"""Random numbers, and two passes for `stablehlo.rng`, which takes no seed: for a call with a key, and without.

    y = add(x, rng(a, b))  ->  r, key2 = hlocall.keyed_rng(a, b, key); y = add(x, r)
                           ->  y = hlocall.unrepeatable(add(hlocall.unrepeatable(x), rng(a, b)))

Without a key it draws from a state hidden in XLA, so running it again gives other numbers. Derivatives may run a part
of a program twice, and vmap would give one draw to a whole batch. So the module can then only be called.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.random import threefry2x32_p
from jax.interpreters import ad, batching, mlir

from hlocall._errors import UnsupportedError
from hlocall._ir import Block, Builder, Op, Origin, Trait, Type, Value
from hlocall._ir.state import thread_state
from hlocall._jax import compat
from hlocall._ops.elementwise import convert
from hlocall._ops.opaque import opaque
from hlocall._ops.registry import expansion, rule

KEY = Type((2,), np.dtype(np.uint32))
_DISTRIBUTIONS = {"@hlocall.uniform": "UNIFORM", "@hlocall.normal": "NORMAL", "@hlocall.bits": "UNIFORM"}
_SAMPLERS = "gamma", "loggamma", "poisson", "binomial"

# The identity. Its effect stops `jax.checkpoint`, and loops, out of which a derivative would hoist the draw.
_unrepeatable_p = Primitive("hlocall_unrepeatable")
_RNG_EFFECT = compat.unrepeatable_effect("stablehlo.rng")
_unrepeatable_p.def_effectful_abstract_eval(lambda x, origin: (x, {_RNG_EFFECT}))


def _refuse(*args: Any, origin: Origin) -> Any:
    raise UnsupportedError(
        f"The module draws random numbers from a hidden state, as dropout does, at {origin}. So it can be neither "
        "differentiated nor mapped. Pass it a key to draw from: rng=jax.random.key(0)."
    )


mlir.register_lowering(_unrepeatable_p, lambda ctx, x, origin: [x])
ad.primitive_jvps[_unrepeatable_p] = _refuse
batching.fancy_primitive_batchers[_unrepeatable_p] = _refuse


def first_rng(block: Block) -> Op | None:
    return next((op for op in block.walk() if op.name in ("stablehlo.rng", *_DISTRIBUTIONS)), None)


@expansion(*_DISTRIBUTIONS)
def draw_like(builder: Builder, op: Op, like: Value) -> Sequence[Value]:
    """Standard draws in the type of the operand, as `from_torch` writes them. Bits are any integer but the last."""
    bounds = 0, np.iinfo(like.type.dtype).max if op.name == "@hlocall.bits" else 1
    operands = *(Value.full(like.type.with_shape(()), x) for x in bounds), Value.of(np.array(like.shape, np.int64))
    attributes = {"rng_distribution": _DISTRIBUTIONS[op.name]}
    return builder.add(Op("stablehlo.rng", operands, (Value(like.type),), attributes, (), op.origin))


@rule("@hlocall.sample", attributes="distribution:word")
def sample(op: Op, key_data: Array, *parameters: Array) -> Array:
    """One draw from a distribution of `jax.random` for each element of the parameters."""
    if op["distribution"] not in _SAMPLERS:
        raise NotImplementedError(f"there is no distribution {op['distribution']}")
    key = jax.random.wrap_key_data(jax.numpy.asarray(key_data), impl="threefry2x32")
    dtype = np.int32 if op["distribution"] == "poisson" else op.type.dtype
    return convert(getattr(jax.random, op["distribution"])(key, *parameters, dtype=dtype), op.type.dtype)


def thread_rng_key(entry: Block) -> Block:
    """The block with the data of a key as its last argument. Each draw splits the key."""

    def keyed(op: Op, key: Value) -> Op:
        return op.replace(name="hlocall.keyed_rng", operands=(*op.operands[:2], key), results=(*op.results, Value(KEY)))

    block, _ = thread_state(entry, key := Value(KEY), "stablehlo.rng", keyed)
    return block.replace(args=(*block.args, key))


@rule("hlocall.keyed_rng", attributes="rng_distribution")
def keyed_rng(op: Op, a: Array, b: Array, key_data: Array) -> Sequence[Array]:
    rest, key = jax.random.split(jax.random.wrap_key_data(key_data, impl="threefry2x32"))
    shape, dtype = op.type.shape, op.type.dtype
    if op["rng_distribution"] != "UNIFORM":
        numbers = jax.random.normal(key, shape, dtype) * b + a
    elif op.type.kind == "f":
        numbers = jax.random.uniform(key, shape, dtype, a, b)
    else:
        drawn = dtype if dtype.itemsize >= 4 else np.dtype(np.int32)
        numbers = convert(jax.random.randint(key, shape, convert(a, drawn), convert(b, drawn), drawn), dtype)
    return numbers, jax.random.key_data(rest)


def fence_hidden_rng(entry: Block) -> Block:
    if (first := first_rng(entry)) is None:
        return entry
    for op in entry.walk():
        if not op.has(Trait.CONTROL_FLOW) and any(map(first_rng, op.regions)):
            raise UnsupportedError(f"The body of {op.origin} holds stablehlo.rng. Draw the numbers outside it.")
    args, results = (tuple(Value(value.type) for value in values) for values in (entry.args, entry.results))

    def fences(sources: tuple[Value, ...], targets: tuple[Value, ...]) -> list[Op]:
        pairs = zip(sources, targets, strict=True)
        return [Op.unary("hlocall.unrepeatable", source, target, first.origin) for source, target in pairs]

    ops = (*fences(args, entry.args), *entry.ops, *fences(entry.results, results))
    return Block(args, ops, results, entry.name)


@rule("hlocall.unrepeatable")
def unrepeatable(op: Op, operand: Array) -> Array:
    return _unrepeatable_p.bind(operand, origin=op.origin)


@rule("stablehlo.rng", attributes="rng_distribution")
def rng(op: Op, a: Array, b: Array, shape: Array) -> Array:
    sizes = op.type.shape if op.type.is_static else op.operands[2].array.tolist()
    if op["rng_distribution"] == "UNIFORM":
        drawn = np.dtype(np.int32) if op.type.kind == "b" else a.dtype
        return convert(lax.rng_uniform(convert(a, drawn), convert(b, drawn), sizes), a.dtype)
    words = lax.rng_uniform(np.uint32(0), np.uint32(np.iinfo(np.uint32).max), (2,))
    return jax.random.normal(jax.random.wrap_key_data(words, impl="threefry2x32"), sizes, a.dtype) * b + a


@rule("stablehlo.rng_bit_generator", attributes="rng_algorithm")
def rng_bit_generator(op: Op, initial_state: Array) -> Sequence[Array]:
    """`lax.rng_bit_generator` takes only one shape of state, and under vmap uses only the first row's."""
    return opaque(op, op.name, {"rng_algorithm": f"#stablehlo<rng_algorithm {op['rng_algorithm']}>"}, [initial_state])


@rule("@oneapi_threefry2x32_ffi")
@rule(*(f"@{gpu}_threefry2x32{end}" for gpu in ("cu", "hip") for end in ("", "_ffi")), attributes="backend_config")
def threefry2x32(op: Op, *operands: Array) -> Sequence[Array]:
    """The GPU kernel of JAX's generator takes two halves of a key and two of a counter, and maybe their size."""
    return threefry2x32_p.bind(*operands[:4])
