from passes import assert_ir, refined

from hlocall._linalg import drop_unused_results, recover_matrix_functions

M = "tensor<3x3xf32>"
LAYOUTS = {"M": "dense<[0, 1]> : tensor<2xindex>", "V": "dense<0> : tensor<1xindex>", "S": "dense<> : tensor<0xindex>"}


def layouts(results):
    return f"{{operand_layouts = [{LAYOUTS['M']}], result_layouts = [{', '.join(map(LAYOUTS.get, results))}]}}"


def test_recover_matrix_functions_finds_a_solve():
    def solve(lower):
        return f"{{left_side = true, lower = {lower}, unit_diagonal = {lower}, transpose_a = #stablehlo<transpose NO_TRANSPOSE>}}"

    block = refined(f"""func.func @main(%a: {M}, %b: {M}) -> {M} {{
      %lu:3 = stablehlo.custom_call @lapack_sgetrf_ffi(%a) {layouts("MVS")} : ({M}) -> ({M}, I, tensor<i32>)
      %0 = "stablehlo.triangular_solve"(%lu#0, %b) {solve("true")} : ({M}, {M}) -> {M}
      %1 = "stablehlo.triangular_solve"(%lu#0, %0) {solve("false")} : ({M}, {M}) -> {M}
      return %1 : {M}
    }}""")
    expected = """
    func @main(%0: f32[3,3], %1: f32[3,3]):
      %2: f32[3,3], %3: i32[3], %4: i32[], %5: i32[3] = hlocall.linalg.getrf(%0, gives=('lu', 'pivots', 'info', 'order'))
      %6: f32[3,3] = hlocall.linalg.lu_solve(%0, %2, %5, %1, gives=('x',))
      return %6"""
    assert_ir(recover_matrix_functions(block), expected)


def test_drop_unused_results_leaves_an_svd_its_singular_values():
    block = refined(f"""func.func @main(%a: {M}) -> T {{
      %0:5 = stablehlo.custom_call @lapack_sgesdd_ffi(%a) {layouts("MVMMS")} : ({M}) -> ({M}, T, {M}, {M}, tensor<i32>)
      return %0#1 : T
    }}""")
    expected = """
    func @main(%0: f32[3,3]):
      %1: f32[3] = hlocall.linalg.gesvd(%0, gives=('s',), is_thin=True)
      return %1"""
    assert_ir(drop_unused_results(block), expected)
