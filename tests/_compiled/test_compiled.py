"""Compiled HLO. A CPU's is compiled here. A GPU's is written as XLA's rewriters write it, and held against JAX."""

import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, lowered, normal
from jax import lax

from hlocall import HloCallError, hlo_call, load


def assert_same(module, f, *args):
    def outcome(g):
        def total(*args):
            results = jax.tree.leaves(g(*args))
            return sum(jnp.sin(y.astype(np.float32)).sum() for y in results), results

        floats = [i for i, x in enumerate(args) if x.dtype == np.float32]
        return jax.jit(jax.grad(total, floats, has_aux=True))(*args)

    assert_close(outcome(module), outcome(f), atol=1e-4)


def entry(*lines):
    return "HloModule m\nENTRY main {\n" + "\n".join(lines) + "\n}"


def spelled(array, layout=""):
    return f"f32[{','.join(map(str, array.shape))}]{layout}"


def library_call(target, args, results, config, more=""):
    """A module that gives all but the call's last result, which is scratch memory."""
    return entry(
        *(f"p{i} = {spelled(x)} parameter({i})" for i, x in enumerate(args)),
        f"c = ({', '.join(results)}, u8[8]) custom-call({', '.join(f'p{i}' for i in range(len(args)))}), {more}"
        f'custom_call_target="{target}", backend_config={json.dumps(config)}',
        *(f"r{i} = {result} get-tuple-element(c), index={i}" for i, result in enumerate(results)),
        f"ROOT r = tuple({', '.join(f'r{i}' for i in range(len(results)))})",
    )


def network(w, x):
    h = jax.nn.relu(lax.conv(x, w, (1, 1), "SAME")).transpose(0, 2, 3, 1).reshape(2, -1, 4)
    return jax.nn.softmax(h) @ w.reshape(4, -1)


def recurrence(w, xs, ids):
    h = lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1].T
    return lax.top_k(h.at[ids].add(1)[ids[::-1]], 2)[0], jnp.linalg.cholesky(w @ w.T + jnp.eye(4))


@pytest.mark.parametrize(
    "f, args",
    [
        (network, [normal(4, 3, 3, 3), normal(2, 3, 6, 5)]),
        (recurrence, [normal(4, 4) / 2, normal(5, 3, 4), np.int32([3, 0])]),
        (lambda x: jax.nn.sigmoid(x.T) + jax.nn.softplus(x).T, [np.float32([[-200, 0, 200], [1, 2, 3]])]),
    ],
)
def test_a_module_that_was_compiled_for_a_cpu(f, args, on_cpu):
    assert_same(load(lowered(f, *args).compile().as_text()), f, *args)


def test_one_devices_part_of_a_program_is_refused():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("rows",)), jax.P("rows"))
    text = jax.jit(lambda x: x + jnp.arange(8.0), in_shardings=rows).lower(normal(8)).compile().as_text()
    with pytest.raises(HloCallError, match="one device's part"):
        load(text)


def test_dumped_text_and_protos(tmp_path):
    script = "import jax\ndef wave(x): return (jax.numpy.sin(x).T + 1).ravel()\njax.jit(wave)(jax.numpy.ones((2, 3)))"
    flags = "--xla_dump_to=. --xla_dump_hlo_as_text --xla_dump_hlo_as_proto --xla_dump_hlo_module_re=wave"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"XLA_FLAGS": flags}, check=True)
    files = [*tmp_path.glob("*optimizations.txt"), *tmp_path.glob("*optimizations.hlo.pb")]
    assert len(files) == 4
    for file in files:
        assert_close(hlo_call(file, normal(2, 3)), (np.sin(normal(2, 3)).T + 1).ravel())


@pytest.mark.parametrize(
    "source, result, expected",
    [
        ("{2,1,0}", "f32[4,3,2]{0,1,2}", lambda x: x.T),
        ("{0,2,1}", "f32[24]{0}", lambda x: x.transpose(1, 2, 0).ravel()),
        ("{1,0,2}", "f32[3,2,4]{0,2,1}", lambda x: x.transpose(2, 0, 1).reshape(2, 4, 3).transpose(2, 0, 1)),
        ("{0,1,2}", "s32[6,4]{1,0}", lambda x: x.T.ravel().view(np.int32).reshape(6, 4)),
        ("{0,1,2}", "u8[96]{0}", lambda x: x.T.ravel().view(np.uint8)),
    ],
)
def test_a_bitcast_reads_memory_in_the_order_of_its_layouts(source, result, expected):
    text = entry(f"x = f32[2,3,4]{source} parameter(0)", f"ROOT y = {result} bitcast(x)")
    np.testing.assert_array_equal(hlo_call(text, normal(2, 3, 4)), expected(normal(2, 3, 4)))


def addresses(spelling):
    """Where each element lies, one at a time, by the formula for an index in XLA's account of tiles."""
    dimensions, order, tiles = re.fullmatch(r"\w+\[(.*)\]\{([\d,]*):?T?(.*)\}", spelling).groups()
    shape, order, *tiles = ([*map(int, re.findall(r"\d+", x))] for x in (dimensions, order, *tiles.split(")")[:-1]))
    found = np.empty(shape, int)
    for element in np.ndindex(*shape):
        places = [(0, 1)] * 2 + [(element[axis], shape[axis]) for axis in order[::-1]]
        for tile in tiles:
            cut = list(zip(places[-len(tile) :], tile, strict=True))
            places[-len(tile) :] = [(i // t, -(-n // t)) for (i, n), t in cut] + [(i % t, t) for (i, n), t in cut]
        found[element] = np.ravel_multi_index(*zip(*places, strict=True))
    return found


@pytest.mark.parametrize(
    "source, result",
    [
        ("f32[3,5]{0,1:T(8,128)}", "f32[5,3]{1,0:T(8,128)}"),
        ("f32[2,3,3,5]{3,2,0,1:T(2,4)}", "f32[6,3,5]{2,1,0:T(2,4)}"),
        ("f32[2,4,3]{2,1,0:T(2,4)}", "f32[8,3]{1,0:T(2,4)}"),
        ("f32[5]{0:T(4)}", "f32[1,5]{1,0:T(1,4)}"),
        ("f32[]{:T(4)}", "f32[1,1]{1,0:T(1,4)}"),
        ("f32[4,8]{1,0:T(2,4)}", "f32[32]{0}"),
        ("f32[32]{0}", "f32[8,4]{0,1:T(2,4)(2,1)}"),
        ("f32[4,8]{1,0:T(2,4)(2,1)}", "f32[32]{0:T(8)(4)(2,1)}"),
        ("f32[4,8]{1,0:T(2,4)}", "f32[8,4]{1,0:T(2,4)}"),
    ],
)
def test_a_bitcast_between_tiles_keeps_each_element_at_its_address(source, result):
    old, new = addresses(source), addresses(result)
    indices = np.vectorize(old.ravel().tolist().index)(new)
    module = load(entry(f"x = {source} parameter(0)", f"ROOT y = {result} bitcast(x)"))
    assert_same(module, lambda x: x.ravel()[indices], jnp.asarray(normal(*old.shape)))


def test_a_bitcast_in_mhlo():
    text = """
    func.func @main(%x: tensor<2x3xf32>) -> tensor<6xf32> {
      %0 = mhlo.bitcast %x {LAYOUTS} : (tensor<2x3xf32>) -> tensor<6xf32>
      return %0 : tensor<6xf32>
    }"""
    layouts = "source_layout = dense<[0, 1]> : tensor<2xindex>, result_layout = dense<0> : tensor<1xindex>"
    assert_close(hlo_call(text.replace("LAYOUTS", layouts), normal(2, 3)), normal(2, 3).T.ravel())
    with pytest.raises(HloCallError, match="layouts are not in the module"):
        hlo_call(text.replace("LAYOUTS", ""), normal(2, 3))


@pytest.mark.parametrize(
    "source, result, why",
    [
        ("{1,0:T(*,2)}", "f32[8]{0}", "join axes|dimension >= 0"),
        ("{1,0:T(4,4)}", "f32[8]{0}", "same memory"),
        ("", "f32[6]{0}", "same memory"),
    ],
)
def test_a_bitcast_that_is_no_plain_reordering_is_refused(source, result, why):
    with pytest.raises(HloCallError, match=why):
        hlo_call(entry(f"x = f32[2,4]{source} parameter(0)", f"ROOT y = {result} bitcast(x)"), normal(2, 4))


def test_asynchronous_ops_give_their_results():
    text = entry(
        "x = f32[2,3]{1,0} parameter(0)",
        "start = (f32[2,3]{0,1}, f32[2,3]{1,0}, u32[]) copy-start(x), cross_program_prefetch_index=0",
        "copied = f32[2,3]{0,1} copy-done(start)",
        "other = ((f32[2,3]{0,1}), f32[6]{0}) call-start(copied), to_apply=flat",
        "ROOT done = f32[6]{0} call-done(other)",
    ).replace("ENTRY", "flat {\np = f32[2,3]{0,1} parameter(0)\nROOT b = f32[6]{0} bitcast(p)\n}\nENTRY")
    assert_same(load(text), lambda x: x.T.ravel(), normal(2, 3))


def test_a_custom_call_with_no_version_of_the_api():
    call = 'ROOT y = f32[3] custom-call(x), custom_call_target="f", api_version=API_VERSION_UNSPECIFIED'
    text = entry("x = f32[3] parameter(0)", call + ', backend_config=", api_version=API_VERSION_UNSPECIFIED"')
    lowerings = {"f": lambda x, backend_config: x * backend_config.count("API")}
    assert_close(hlo_call(text, normal(3), lowerings=lowerings), normal(3))


def gemm_config(**fields):
    numbers = {"lhs_contracting_dimensions": ["0"], "rhs_contracting_dimensions": ["1"], "lhs_batch_dimensions": []}
    usual = {"alpha_real": 1, "beta": 0, "dot_dimension_numbers": numbers, "lhs_stride": "6", "damax_output": False}
    return {"operation_queue_id": "0", "gemm_backend_config": usual | fields}


A, B, C, BIAS = normal(2, 3), normal(3, 2), normal(3, 3), normal(3)


@pytest.mark.parametrize(
    "fields, layout, args, expected",
    [
        ({"alpha_real": 2, "beta": 0.5}, "", [C], lambda y, c: 2 * y + c / 2),
        ({"epilogue": "BIAS_RELU", "beta": 1}, "", [C, BIAS], lambda y, c, b: jax.nn.relu(y + c + b[None])),
        ({"epilogue": "BIAS"}, "{0,1}", [BIAS], lambda y, b: y + b[:, None]),
        ({"epilogue": "BIAS_GELU_AUX"}, "", [BIAS], lambda y, b: (jax.nn.gelu(y + b[None]), y + b[None])),
    ],
)
def test_cublas_products(fields, layout, args, expected):
    results = [spelled(C, layout)] * (1 + fields.get("epilogue", "").endswith("AUX"))
    text = library_call("__cublas$lt$matmul", [A, B, *args], results, gemm_config(**fields))
    assert_same(load(text), lambda a, b, *rest: expected(a.T @ b.T, *rest), A, B, *args)


def test_a_config_in_camel_case():
    numbers = {"lhsContractingDimensions": ["1"], "rhsContractingDimensions": ["0"]}
    text = library_call("__cublas$gemm", [A, B], ["f32[2,2]"], {"alphaReal": 2, "dotDimensionNumbers": numbers})
    assert_close(hlo_call(text, A, B), 2 * A @ B)


def test_a_batched_cublas_product_with_the_config_of_an_older_xla():
    numbers = {"lhs_contracting_dimensions": ["2"], "rhs_contracting_dimensions": ["0"]}
    numbers |= {"lhs_batch_dimensions": ["0"], "rhs_batch_dimensions": ["1"]}
    args, config = [normal(2, 3, 4), normal(4, 2, 5)], {"alpha_real": 1, "dot_dimension_numbers": numbers}
    text = library_call("__cublas$gemm", args, ["f32[2,3,5]"], config | {"batch_size": "2"})
    assert_same(load(text), lambda a, b: jnp.einsum("bik,kbj->bij", a, b), *args)


@pytest.mark.parametrize(
    "fields, why",
    [
        ({"damax_output": True}, "damax_output"),
        ({"epilogue": "DRELU"}, "DRELU"),
        ({"beta": 1}, "3 operands"),
        ({"alpha_real": 0}, "alpha"),
    ],
)
def test_a_product_whose_config_is_not_understood_is_refused(fields, why):
    with pytest.raises(HloCallError, match=why):
        hlo_call(library_call("__cublas$gemm", [A, B], [spelled(C)], gemm_config(**fields)), A, B)


def test_a_gpus_triangular_solve_and_cholesky_factor():
    a = C @ C.T + np.eye(3, dtype=np.float32)
    config = {"left_side": True, "lower": True, "transpose_a": "TRANSPOSE"}
    text = library_call("__cublas$triangularSolve", [a, B], [spelled(B)], config)
    assert_close(hlo_call(text, a, B), np.linalg.solve(np.tril(a).T, B))
    text = library_call("__cusolver$cholesky", [a], [spelled(a), "f32[4]"], {"lower": True}).replace("u8[8]", "s32[]")
    assert_close(np.tril(hlo_call(text, a)[0]), np.linalg.cholesky(a))


IMAGE, KERNEL, OUTPUT = normal(2, 7, 6, 4), normal(6, 3, 2, 2), normal(2, 6, 4, 4)
WINDOW = "window={size=3x2 stride=2x1 pad=1_1x0_0 rhs_dilate=1x2}, dim_labels=b01f_o01i->bf01, feature_group_count=2, "


def convolved(x, kernel):
    return lax.conv_general_dilated(x, kernel, (2, 1), [(1, 1), (0, 0)], None, (1, 2), ("NHWC", "OHWI", "NCHW"), 2)


def pulled_back(x, kernel, cotangent):
    return jax.vjp(convolved, x, kernel)[1](cotangent)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("kind", ["Forward", "BackwardInput", "BackwardFilter"])
def test_cudnn_convolutions(kind, is_reversed):
    flip = (lambda kernel: kernel[:, ::-1, ::-1]) if is_reversed else (lambda kernel: kernel)
    args, result, expected = {
        "Forward": ([IMAGE, KERNEL], OUTPUT, lambda x, k: convolved(x, flip(k))),
        "BackwardInput": ([OUTPUT, KERNEL], IMAGE, lambda y, k: pulled_back(IMAGE, flip(k), y)[0]),
        "BackwardFilter": ([IMAGE, OUTPUT], KERNEL, lambda x, y: flip(pulled_back(x, KERNEL, y)[1])),
    }[kind]
    window = WINDOW.replace("}", " rhs_reversal=1x1}") if is_reversed else WINDOW
    config = {"cudnn_conv_backend_config": {"conv_result_scale": 1, "algorithm": {"algo_id": "28"}}}
    assert_same(load(library_call(f"__cudnn$conv{kind}", args, [spelled(result)], config, window)), expected, *args)


@pytest.mark.parametrize(
    "mode, activation",
    [("kNone", lambda y: y), ("2", jax.nn.relu), ("kElu", jax.nn.elu), ("kLeakyRelu", jax.nn.leaky_relu)],
)
def test_a_fused_cudnn_convolution(mode, activation):
    args = IMAGE, KERNEL, normal(6), OUTPUT
    config = {"conv_result_scale": 0.5, "side_input_scale": 2, "activation_mode": mode, "leakyrelu_alpha": 0.01}
    text = library_call("__cudnn$convBiasActivationForward", args, [spelled(OUTPUT)], config, WINDOW)
    assert_same(load(text), lambda x, k, b, y: activation(convolved(x, k) / 2 + b.reshape(1, 6, 1, 1) + 2 * y), *args)


def test_onednn_calls():
    fusions = {"ops": ["BIAS", "LINEAR", "TANH", "BINARY_ADD"], "alpha": [3]}
    config = {"onednn_matmul_config": {"transpose_a": True, "transpose_b": True, "fusions": fusions}}
    text = library_call("__onednn$matmul", [A, B, BIAS, C], [spelled(C)], config)
    assert_same(load(text), lambda a, b, bias, c: jnp.tanh(3 * (a.T @ b.T + bias[None])) + c, A, B, BIAS, C)

    text = library_call("__onednn$softmax", [A], [spelled(A)], {"onednn_softmax_config": {"softmax_axis": 0}})
    assert_same(load(text), lambda x: jax.nn.softmax(x, 0), A)

    config = {"rescale": "SCALE_AND_SHIFT", "epsilon_typecast": int(np.float32(0.5).view(np.int32))}
    text = library_call("__onednn$layernorm", [A, BIAS, BIAS], [spelled(A)], {"onednn_layer_norm_config": config})
    assert_close(
        hlo_call(text, A, BIAS, -BIAS), (A - A.mean(1)[:, None]) / np.sqrt(A.var(1) + 0.5)[:, None] * BIAS - BIAS
    )

    data, kernel = {"data": {"batch_dim": "0", "feature_dim": "3", "spatial_dims": ["1", "2"]}}, normal(3, 2, 4, 5)
    config = {
        "input": data,
        "output": data,
        "kernel": {"filter": {"input_feature_dim": "2", "output_feature_dim": "3", "spatial_dims": ["0", "1"]}},
        "window": {"pad_left": ["1", "0"], "pad_right": ["1", "1"], "strides": ["2", "1"]},
    }
    text = library_call("__onednn$convolution", [IMAGE, kernel], ["f32[2,4,6,5]"], {"onednn_conv_config": config})
    expected = lax.conv_general_dilated(IMAGE, kernel, (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    assert_close(hlo_call(text, IMAGE, kernel), expected)
