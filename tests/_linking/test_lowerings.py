"""Ops that the module or the caller gives a meaning to, and the report of those that nobody does."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax.experimental import pallas
from jaxlib import lapack, xla_client

from hlocall import HloCallError, hlo_call, load
from hlocall._ops.foreign import with_callers_x64

X = normal(4)


def module(body, before="", type="tensor<4xf32>"):
    text = f"{before}\nfunc.func @main(%x: T) -> T {{\n{body}\nreturn %y : T\n}}"
    return re.sub(r"\bT\b", type, text)


def gradient(f):
    return jax.grad(lambda x: f(x).sum())


def template(name):
    return f"func.func private @{name}(%x: tensor<?xf32>) -> tensor<?xf32> {{ %0 = stablehlo.{name} %x : tensor<?xf32> return %0 : tensor<?xf32> }}"


def registering(*configs):
    lines = [
        f'enzymexla.lowering.register "my.op" @{name} ({config})'
        for name, config in zip(("sine", "cosine"), configs, strict=False)
    ]
    return "\n".join([template("sine"), template("cosine"), *lines])


def using(config):
    return f'%y = "my.op"(%x) {{enzymexla.lowering.config = {config}}} : (T) -> T'


@pytest.mark.parametrize(
    "first, second, wanted",
    [
        ('{"op" = "sin"}', '{"op" = "cos", "fast" = "no"}', '{op = "cos"}'),
        ('{"op" = "cos"}', '{"op" = "cos", "fast" = "no"}', '{fast = "no", op = "cos"}'),
        ("{n = 1 : i64}", "{\n n = 2 : i64\n}", "{n = 2}"),
        ("{n = true}", "{n = 1}", "{n = 1}"),
        ('{n = "1"}', "{n = 1}", "{n = 1}"),
        ("{d = {a = 1}}", "{d = {b = [2], a = 1}}", "{d = {a = 1, b = [2]}}"),
    ],
)
def test_the_registration_that_holds_the_whole_config_is_called(first, second, wanted):
    assert_close(gradient(load(module(using(wanted), registering(first, second))))(X), -np.sin(X))


@pytest.mark.parametrize("wanted, count", [('{op = "tan"}', 0), ('{op = "sin", more = 1}', 0), ("{}", 2), ("3", 0)])
def test_a_config_must_match_one_registration(wanted, count):
    text = module(using(wanted), registering('{"op" = "sin"}', '{"op" = "cos"}'))
    with pytest.raises(HloCallError, match=rf"my.op \(line 6\).* matches {count} "):
        load(text)


def test_a_registration_replaces_a_known_op_only_where_that_has_a_config():
    body = '%0 = stablehlo.tanh %x : T\n%y = stablehlo.tanh %0 {enzymexla.lowering.config = {op = "sin"}} : T'
    text = module(body, registering('{"op" = "sin"}').replace("my.op", "stablehlo.tanh"))
    assert_close(hlo_call(text, X), np.sin(np.tanh(X)))


@pytest.mark.parametrize("type, x", [("tensor<2x2xf32>", normal(2, 2)), ("tensor<4xf16>", X.astype(np.float16))])
def test_a_registered_function_must_agree_in_rank_and_element_type(type, x):
    with pytest.raises(HloCallError, match=r"my\.op"):
        hlo_call(module(using("{}"), registering("{}"), type), x)


def test_python_wins_over_the_module_and_over_a_rule():
    text = module(using("{}").replace("%y", "%0") + "\n%y = stablehlo.tanh %0 : T", registering("{}"))
    assert_close(hlo_call(text, X, lowerings={"my.op": jnp.exp, "stablehlo.tanh": jnp.negative}), -np.exp(X))


FIELDS = '{b = false, c = #complex.number<:f32 1.0, -2.5> : complex<f32>, d = {e = [1, "two"]}, f = 2.5 : f32, i = -3 : i8, inf = 0x7F800000 : f32, l = array<i64: 1, 2>, s = "π\\0A", u}'
VALUES = {
    "b": False,
    "c": 1 - 2.5j,
    "d": {"e": [1, "two"]},
    "f": 2.5,
    "i": -3,
    "inf": np.inf,
    "l": [1, 2],
    "s": "π\n",
    "u": True,
}
IDENTITY = "func.func private @identity(%x: T) -> T { return %x : T }"


@pytest.mark.parametrize(
    "op",
    [
        f'"my.op"(%x) {FIELDS}',
        f'"my.op"(%x) <{FIELDS}>',
        f"my.op %x {FIELDS}",
        f'"my.op"(%x) {{enzymexla.lowering.config = {FIELDS}, other = 1}}',
        f'stablehlo.composite "my.op" %x {{composite_attributes = {FIELDS}, decomposition = @identity}}',
        f'mhlo.composite "my.op" %x {{composite_attributes = {FIELDS}, decomposition = @identity}}',
        f"stablehlo.custom_call @my.op(%x) {{api_version = 4 : i32, backend_config = {FIELDS}}}",
        f"mhlo.custom_call @my.op(%x) {{api_version = 4 : i32, backend_config = {FIELDS}}}",
        f'stablehlo.custom_call @my.op(%x) {{backend_config = "", mhlo.backend_config = {FIELDS}}}',
    ],
    ids=lambda op: op.replace(FIELDS, "..."),
)
def test_config_arrives_as_python_values(op):
    seen = []
    lowerings = {"my.op": lambda x, **config: (seen.append(config), 2 * x)[1]}
    assert_close(hlo_call(module(f"%y = {op} : (T) -> T", IDENTITY), X, lowerings=lowerings), 2 * X)
    assert seen == [VALUES]


@pytest.mark.parametrize(
    "table", [normal(4), normal(20000), (1j * normal(4)).astype(np.complex64)], ids=["small", "large", "complex"]
)
def test_a_tensor_in_a_config_is_an_array(table):
    element = "f32" if table.dtype == np.float32 else "complex<f32>"
    body = (
        f'%y = "my.op"(%x) {{table = dense<"0x{table.tobytes().hex()}"> : tensor<{table.size}x{element}>}} : (T) -> T'
    )
    assert_close(
        hlo_call(module(body), X, lowerings={"my.op": lambda x, table: x * abs(table[-4:])}), X * abs(table[-4:])
    )


PLAIN = module('%y = "my.op"(%x) : (T) -> T')


def test_a_lowering_that_closes_over_a_tracer_passes_its_gradient_on():
    f = lambda scale, x: hlo_call(PLAIN, x, lowerings={"my.op": lambda x: scale * jnp.sin(x)}).sum()
    for grad in jax.grad(f, (0, 1)), jax.jit(jax.grad(f, (0, 1))), jax.grad(jax.jit(f), (0, 1)):
        for scale in 2.0, 3.0:
            assert_close(grad(scale, X), (np.sin(X).sum(), scale * np.cos(X)))
    assert_close(jax.vmap(f, (0, None))(X, X), X * np.sin(X).sum())


def test_a_pallas_kernel_with_a_custom_vjp():
    def kernel(x, y):
        y[...] = 2 * x[...]

    double = jax.custom_vjp(
        lambda x: pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)
    )
    double.defvjp(lambda x: (double(x), x), lambda x, g: (7 * x * g,))
    f = load(PLAIN, lowerings={"my.op": double})
    assert_close(f(X), 2 * X)
    assert_close(jax.jit(jax.vmap(gradient(f)))(normal(3, 4)), 7 * normal(3, 4))


def test_a_lowering_under_dynamic_shapes():
    f = load(module('%y = "my.op"(%x) : (T) -> T', type="tensor<?xf32>"), lowerings={"my.op": lambda x: jnp.tile(x, 2)})
    assert_close(f(X[:3]), np.tile(X[:3], 2))


@pytest.mark.parametrize(
    "wrong", [lambda x: x[:2], lambda x: (x, x), lambda x: x > 0, lambda x: None, lambda: 0, lambda x: "x"]
)
def test_a_lowering_that_does_not_fit_names_its_op(wrong):
    with pytest.raises(HloCallError, match=r"my.op \(line 3\)"):
        hlo_call(PLAIN, X, lowerings={"my.op": wrong})


UNSUPPORTED = [
    '"my.op"(%x)',
    '"my.op"(%x) ({ %0 = "my.inner"(%x) : (T) -> T "my.yield"(%0) : (T) -> () })',
    '"my.\\22quoted\\22"(%x)',
    "stablehlo.custom_call @custom_scale(%x)",
    "stablehlo.custom_call @with_body(%x) {called_computations = [@declared]}",
    "mhlo.custom_call @from_mhlo(%x)",
    "stablehlo.custom_call @enzymexla_compile_cpu(%x)",
    "stablehlo.custom_call @lapack_unheard_of(%x)",
    "stablehlo.sine %x {unheard_of = 1}",
    "mhlo.cosine %x {unheard_of = 1}",
    "call @declared(%x)",
    'stablehlo.composite "my.composite" %x {decomposition = @declared}',
]


@pytest.mark.parametrize("op", UNSUPPORTED)
def test_the_entry_that_the_report_suggests_cures_the_op(op):
    text = module(f"%y = {op} : (T) -> T", "func.func private @declared(T) -> T")
    with pytest.raises(HloCallError, match=r"\(line 3\)") as caught:
        load(text)
    (entry,) = re.findall(r"lowerings=(\{.*\})", str(caught.value))
    assert_close(hlo_call(text, X, lowerings=eval(entry, {"fn": lambda x, **config: 3 * x})), 3 * X)


def test_one_report_has_every_kind_of_op_with_its_line_and_reason():
    many = "".join(f'%a{i} = "my.many"(%x) : (T) -> T\n' for i in range(100))
    last = "%k = enzymexla.kernel_call @k blocks in (%x, %x) (%x) : (T, T, T) -> T\n%y = stablehlo.custom_call @custom_scale(%x) : (T) -> T"
    with pytest.raises(HloCallError) as caught:
        load(module(many + last))
    for part in (
        r"my.many \(line 3\)",
        r"kernel_call \(line 103\): .*Julia",
        r"custom_scale \(line 104\): it has no rule",
        "70 more",
    ):
        caught.match(part)


def test_a_kernel_that_the_caller_registered_runs_but_has_no_derivative(on_cpu):
    jnp.linalg.cholesky(jnp.eye(1))  # Loads LAPACK, whose kernel stands in for one of the caller's own.
    (handler,) = (capsule for name, capsule, _ in lapack.registrations()["cpu"] if name == "lapack_spotrf_ffi")
    jax.ffi.register_ffi_target("custom_factor", handler)
    types = jax.ShapeDtypeStruct((1, 1), np.float32), jax.ShapeDtypeStruct((), np.int32)
    f = load(text_of(lambda a: jax.ffi.ffi_call("custom_factor", types)(a, uplo=np.uint8(ord("L")))[0], normal(1, 1)))
    assert_close(jax.vmap(f)(np.float32([[[4]], [[9]]])), np.float32([[[2]], [[3]]]))
    with pytest.raises(HloCallError, match="custom_factor"):
        gradient(f)(np.float32([[4]]))


def test_a_kernel_is_found_while_it_waits_for_a_plugin_and_once_the_plugin_has_it(monkeypatch, on_cpu):
    """The CPU stands in for a plugin, whose table jaxlib cannot list."""
    jnp.linalg.cholesky(jnp.eye(1))
    (handler,) = (capsule for name, capsule, _ in lapack.registrations()["cpu"] if name == "lapack_spotrf_ffi")
    text = module("%y = stablehlo.custom_call @TARGET(%x) : (T) -> T")
    monkeypatch.setattr(xla_client, "custom_call_targets", lambda platform: {})
    monkeypatch.setattr(xla_client, "_custom_callback", {})
    jax.ffi.register_ffi_target("waiting", handler, platform="made_up")
    load(text.replace("TARGET", "waiting"))

    def register(name, kernel, platform, *rest):
        xla_client._custom_callback_handler["Host"](name, kernel, "Host", *rest)

    monkeypatch.setitem(xla_client._custom_callback_handler, "made_up", register)
    jax.ffi.register_ffi_target("handed_over", handler, platform="made_up")
    load(text.replace("TARGET", "handed_over"))
    with pytest.raises(HloCallError, match="no rule"):
        load(text.replace("TARGET", "never_registered"))


def test_no_kernel_of_jaxlibs_own_is_passed_on():
    code = "import jax, jaxlib.xla_client as x; jax.devices('cpu'); print(*x.custom_call_targets('cpu'))"
    targets = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "xla_ffi_python_cpu_callback" in targets
    jax.devices("cpu")
    for target in targets:
        try:
            text = text_of(load(module(f"%y = stablehlo.custom_call @{target}(%x) : (T) -> T")), X)
        except HloCallError:
            continue
        assert f"@{target}" not in text or "gamma" in target  # JAX lowers its own lgamma and digamma to those.


@pytest.mark.parametrize(
    "op",
    [
        '"hlocall.custom_call"(%x) {printed = {call_target_name = "\\22xla_ffi_python_cpu_callback\\22"}}',
        '"hlocall.bridged"(%x) {name = "stablehlo.custom_call", fields = ""}',
        '"@Sharding"(%x)',
        "hlocall.identity %x",
    ],
)
def test_a_module_cannot_name_an_internal_op(op):
    with pytest.raises(HloCallError, match="may not use this name"):
        load(module(f"%y = {op} : (T) -> T"))


def test_a_key_covers_the_numbered_copies_of_its_function_unless_one_has_its_own():
    @jax.jit
    def wave(x):
        return jnp.sin(x)

    text = text_of(lambda x: (wave(x), wave(x[:2])), X)
    (copy,) = set(re.findall(r"@wave_\d+", text))
    assert_close(hlo_call(text, X, lowerings={"@wave": jnp.exp}), (np.exp(X), np.exp(X[:2])))
    assert_close(hlo_call(text, X, lowerings={"@wave": jnp.exp, copy: jnp.cos}), (np.exp(X), np.cos(X[:2])))


def test_a_key_that_replaces_nothing_warns_and_names_the_nearest():
    with pytest.warns(UserWarning, match="'stablehlo.sin' .* nearest is 'stablehlo.sine'"):
        load(text_of(lambda x: jnp.sin(x) * 2, X), lowerings={"stablehlo.sin": jnp.cos})


def test_a_composite_that_is_spelled_as_a_custom_call():
    config = 'composite.backend_config = {name = "my.wave", attributes = {gain = 3}}'
    call = f"%y = stablehlo.custom_call @stablehlo.composite(%x) {{called_computations = [@f], {config}}} : (T) -> T"
    text = module(call, "func.func private @f(%x: T) -> T {\n%y = stablehlo.sine %x : T\nreturn %y : T }")
    assert_close(gradient(load(text))(X), np.cos(X))
    assert_close(hlo_call(text, X, lowerings={"my.wave": lambda x, gain: gain * x}), 3 * X)
    with pytest.raises(HloCallError, match="no rule"):
        load(text.replace("[@f]", "[@f, @f]"))


def test_with_callers_x64_tells_each_lowering():
    text = jax.jit(jnp.tanh).lower(1.0).as_text()
    body = load(text, lowerings={"stablehlo.tanh": jnp.sin})._bundle.function.body
    assert [with_callers_x64(body, x64).ops[0].get("x64") for x64 in (False, True)] == [False, True]
