"""Each pass of `_precision`, IR in and IR out."""

import numpy as np
from passes import assert_ir, refined

from hlocall import _precision


def test_fold_wide_splats_works_out_a_root():
    block = refined("""func.func @main(%x: T) -> T {
      %c = stablehlo.constant dense<16.0> : tensor<3xf64>
      %0 = stablehlo.sqrt %c : tensor<3xf64>
      %1 = stablehlo.convert %0 : (tensor<3xf64>) -> T
      %2 = stablehlo.add %x, %1 : T
      return %2 : T
    }""")
    assert_ir(_precision.fold_wide_splats(block), "func @main(%0: f32[3]):\n  %1: f32[3] = add(%0, 4.0)\n  return %1")


def test_with_narrow_boundary_takes_the_callers_integers():
    block = refined("""func.func @main(%x: tensor<3xi64>) -> T {
      %0 = stablehlo.convert %x : (tensor<3xi64>) -> T
      return %0 : T
    }""")
    narrow = _precision.with_narrow_boundary(block, [np.dtype(np.int32)], 1)
    assert {str(x.type) for x in narrow.values()} == {"i32[3]", "f32[3]"}


def test_enclose_wide_work_leaves_the_rest_outside():
    block = refined("""func.func @main(%x: T) -> T {
      %0 = stablehlo.convert %x : (T) -> tensor<3xf64>
      %1 = stablehlo.sine %0 : tensor<3xf64>
      %2 = stablehlo.convert %1 : (tensor<3xf64>) -> T
      %3 = stablehlo.tanh %2 : T
      return %3 : T
    }""")
    assert [op.name for op in _precision.enclose_wide_work(block).ops] == ["hlocall.wide", "stablehlo.tanh"]


def test_change_float_type_widens_every_value():
    block = refined("func.func @main(%x: T) -> T { %0 = stablehlo.tanh %x : T  return %0 : T }")
    changed = _precision.change_float_type(block, np.dtype(np.float32), np.dtype(np.float64))
    assert_ir(changed, "func @main(%0: f64[3]):\n  %1: f64[3] = tanh(%0)\n  return %1")
