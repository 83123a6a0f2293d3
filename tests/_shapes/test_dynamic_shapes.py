"""Modules with `?` sizes are specialised to each call's arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import lax

from hlocall import HloCallError, hlo_call, load


def exported(f, *shapes, constraints=("n >= 3", "m >= 3")):
    scope = jax.export.SymbolicScope(constraints)
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), np.float32) for shape in shapes]
    return jax.export.export(jax.jit(f))(*specs)


def rows(x):
    return x.argmax(1) % 3


FUNCTIONS = {
    "dynamic_slice": lambda x: lax.dynamic_slice(x, (rows(x)[0], 1), (x.shape[0] - 1, 2)),
    "slices": lambda x: (x[1::2], x[::-1], x[-1], x[: x.shape[0] // 2]),
    "gather_and_scatter": lambda x: x.at[rows(x)].add(x[rows(x)]),
    "pad": lambda x: lax.pad(x, 1.0, [(-1, 1, x.shape[1]), (0, x.shape[0], 1)]),
    "convolution": lambda x: lax.conv(x[None, None], x[None, None, :3, :3], (2, 2), "SAME"),
    "pooling": lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 1), "SAME"),
    "cumsum": lambda x: x.cumsum(0),
    "top_k": lambda x: lax.top_k(x, x.shape[1] - 1),
    "sort": lambda x: jnp.sort(x, 0),
    "scan": lambda x: lax.scan(lambda h, row: (jnp.tanh(h + row), h * row), x[0], x),
    "fori_loop": lambda x: lax.fori_loop(0, x.shape[0], lambda i, h: jnp.sin(h + x[i]), x[0]),
    "cond": lambda x: lax.cond(x.sum() > 0, lambda: 2 * x[1:], lambda: jnp.sin(x[:-1])),
    "random": lambda x: x * jax.random.uniform(jax.random.key(0, impl="rbg"), x.shape),
    "reshape_and_iota": lambda x: jnp.tril(jnp.tile(x, (2, 1)).reshape(-1, x.shape[0])) / x.size,
    "solve": lambda x: jnp.linalg.solve(x @ x.T + jnp.eye(x.shape[0]), x),
}


def with_gradient(f, x):
    def total(x):
        results = jax.tree.leaves(f(x))
        return sum((y * normal(*y.shape)).sum() for y in results if y.dtype == np.float32), results

    return jax.jit(jax.grad(total, has_aux=True))(x)


@pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
def test_symbolic_export_has_the_values_and_gradient_of_its_function(f):
    x = normal(5, 4)
    assert_close(with_gradient(load(exported(f, "n, m"), vjp=False), x), with_gradient(f, x), atol=1e-4)


def test_one_module_serves_many_shapes():
    module = load(exported(lambda x: x[1:].mean(0), "n, m"))
    assert module.inputs[0].shape == (None, None)
    for x in (normal(3, 7), normal(6, 3), normal(3, 7, seed=1)):
        assert_close(module(x), x[1:].mean(0))


@pytest.mark.parametrize(
    "shapes,message",
    [([(3, 4), (4,)], r"args\[1\].shape\[0\] \(= 4\)"), ([(3, 5), (3,)], "remainder 1"), ([(2, 4), (2,)], "n >= 3")],
    ids=["unequal", "indivisible", "constraint"],
)
def test_failed_shape_assertion_gives_the_modules_own_message(shapes, message):
    source = exported(lambda x, y: y @ x, "n, 2 * k", "n", constraints=["n >= 3"])
    with pytest.raises(HloCallError, match=message):
        hlo_call(source, *(normal(*shape) for shape in shapes))


def function(body, result="tensor<?xf32>"):
    return f"""func.func @main(%x: tensor<?xf32>, %y: tensor<?xf32>, %i: tensor<1xi32>) -> {result} {{
      %one = stablehlo.constant dense<1> : tensor<1xi32>
      %four = stablehlo.constant dense<4> : tensor<1xi32>
      {body}
      return %z : {result}
    }}"""


SLICE = ": (tensor<?xf32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<?xf32>"
RESHAPE = ": (tensor<?xf32>, tensor<1xi32>) -> tensor<?xf32>"
REFUSALS = {
    "size_of_one_is_not_stretched": (
        function("%z = stablehlo.add %x, %y : tensor<?xf32>"),
        r"stablehlo.add \(line 4\) have different sizes: f32\[5\], f32\[1\]",
    ),
    "declared_size": (
        function("%z = stablehlo.negate %x : (tensor<?xf32>) -> tensor<4xf32>", "tensor<4xf32>"),
        r"stablehlo.negate \(line 4\) has f32\[5\] where the module declares f32\[4\]",
    ),
    "reshape": (function(f"%z = stablehlo.dynamic_reshape %x, %four {RESHAPE}"), r"dynamic_reshape \(line 4\)"),
    "broadcast": (
        function(f"%z = stablehlo.dynamic_broadcast_in_dim %x, %four, dims = [0] {RESHAPE}"),
        r"dynamic_broadcast_in_dim \(line 4\)",
    ),
    "slice_past_the_end": (
        function(f"%z = stablehlo.real_dynamic_slice %y, %one, %four, %one {SLICE}"),
        r"real_dynamic_slice \(line 4\)",
    ),
    "size_from_data": (
        function("%z = stablehlo.dynamic_iota %i, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>"),
        r"dynamic_iota \(line 4\) depends on data",
    ),
    "start_from_data": (
        function(f"%z = stablehlo.real_dynamic_slice %x, %i, %four, %one {SLICE}"),
        r"real_dynamic_slice \(line 4\) depends on data",
    ),
    "branches_of_two_sizes": (
        function("""%k = stablehlo.reshape %i : (tensor<1xi32>) -> tensor<i32>
        %z = "stablehlo.case"(%k) ({ stablehlo.return %x : tensor<?xf32> }, { stablehlo.return %y : tensor<?xf32> })
          : (tensor<i32>) -> tensor<?xf32>"""),
        r"stablehlo.case \(line 5\) has f32\[1\]",
    ),
    "growing_loop": (
        function("""%z = stablehlo.while(%h = %x) : tensor<?xf32>
        cond {
          %more = stablehlo.constant dense<false> : tensor<i1>
          stablehlo.return %more : tensor<i1>
        } do {
          %longer = stablehlo.concatenate %h, %y, dim = 0 : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
          stablehlo.return %longer : tensor<?xf32>
        }"""),
        r"stablehlo.while \(line 4\) carries change",
    ),
}


@pytest.mark.parametrize("text,message", REFUSALS.values(), ids=REFUSALS)
def test_sizes_that_disagree_or_depend_on_data_are_refused_by_name(text, message):
    with pytest.raises(HloCallError, match=message):
        hlo_call(text, normal(5), normal(1), np.array([2], np.int32))
