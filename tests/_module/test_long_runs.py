"""Threads, forks, many modules in turn, and caches that must never be stale."""

import concurrent.futures
import gc
import os
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from samples import reencoded

from hlocall import HloCallError, hlo_call, load
from hlocall._cache import Cache

X = normal(2, 2)


def scaling(factor, type="tensor<2x2xf32>"):
    return f"func.func @main(%x: {type}) -> {type} {{ %c = stablehlo.constant dense<{factor}> : {type} %y = stablehlo.multiply %x, %c : {type} return %y : {type} }}"


def test_threads_that_load_call_and_fail_each_get_their_own_answer():
    sources = [spell(scaling(float(k))) for k in range(4) for spell in (str, reencoded)]

    def work(i):
        with pytest.raises(HloCallError, match=f"nothing{i}"):
            load(scaling(1.0).replace("stablehlo.multiply", f"my.nothing{i}"))
        return jax.grad(lambda x: hlo_call(sources[i % 8], x).sum())(X)[0, 0]

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(64))) == [i % 8 // 2 for i in range(64)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_reads_with_a_worker_of_its_own():
    sizes = lambda first: [load(scaling(1.0, f"tensor<{n}xf32>")).inputs[0].shape[0] for n in range(first, first + 20)]
    sizes(100)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX cannot compute in a fork, but reading does not need it to.
        child = os.fork()
    if not child:
        try:
            os._exit(sizes(200) != list(range(200, 220)))
        finally:
            os._exit(1)
    assert sizes(300) == list(range(300, 320))
    assert os.waitpid(child, 0)[1] == 0


def test_a_module_that_was_called_is_freed_once_others_have_taken_its_place():
    module = load(scaling("[[1.0, 2.0], [3.0, 4.5]]"))
    jax.grad(lambda x, module=module: module(x).sum())(X)
    references = [weakref.ref(module), weakref.ref(module._bundle.function), weakref.ref(module._bundle.function.body)]
    del module
    for k in range(100):
        load(scaling(k + 0.25))
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_file_that_changes_with_the_same_size_and_time(tmp_path):
    path = tmp_path / "module.mlir"
    for factor in 2.0, 3.0:
        path.write_text(scaling(factor))
        os.utime(path, (0, 0))
        assert_close(hlo_call(path, X), factor * X)


def test_a_buffer_that_changes():
    buffer = bytearray(scaling(2.0).encode())
    assert_close(hlo_call(buffer, X), 2 * X)
    buffer[:] = scaling(3.0).encode()
    assert_close(hlo_call(buffer, X), 3 * X)


def test_the_x64_switch_may_change_between_calls():
    module = load(scaling(2, "tensor<i64>"))
    for x64 in False, True, False:
        with jax.enable_x64(x64):
            assert module(np.int32(3)).dtype == (np.int64 if x64 else np.int32)


def test_one_text_in_both_layouts():
    table = np.float32([[1, 2], [3, 4]])
    for layout, factor in ("row", table), ("col", table.T), ("row", table):
        assert_close(hlo_call(scaling(table.tolist()), X, layout=layout), X * factor)


def test_a_new_lowering_is_never_taken_for_one_that_was_freed():
    text = scaling(1.0).replace("stablehlo.multiply", "my.op")
    lowerings = {}
    for k in range(5):
        lowerings["my.op"] = lambda x, c, k=k: jnp.add(x, k)
        assert_close(hlo_call(text, X, lowerings=lowerings), X + k)
        lowerings.clear()


def test_the_cache_drops_the_least_recently_used_but_keeps_the_newest():
    cache = Cache(2)
    made = []
    for key, weight in ("a", 1), ("b", 1), ("a", 1), ("c", 1), ("a", 1), ("b", 1), ("huge", 9), ("huge", 9), ("a", 1):
        cache.get(key, lambda key=key: made.append(key), weight)
    assert made == ["a", "b", "c", "b", "huge", "a"]
