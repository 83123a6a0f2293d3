"""Every public function of jax.numpy, jax.nn, jax.scipy and lax, as a module for each platform, against itself.

    python tests/sweep/sweep.py [--only REGEX] [--exported]

It prints all that is not right, and the totals. It fails if anything is wrong in silence, or crashes.
"""

import argparse
import collections
import os
import re
import sys
import time
import warnings

os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import jax.numpy as jnp
import numpy as np
from calls import Traced, candidates, public_functions

import hlocall

PLATFORMS = "cpu", "cuda", "tpu"
SEEDS = 0, 1
LEFT_OUT = [
    "lax.stop_gradient",  # Its module is that of the identity.
    # JAX 0.10's own gradient of these holds only for symmetric changes, and differs from finite differences.
    *["jsp.linalg.cho_factor", "jsp.linalg.cho_solve", "jsp.linalg.cholesky"] * jax.__version__.startswith("0.10."),
]


def is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def of_arrays(function, template):
    """The function of the traced arguments alone, with a flat list of results, and those arguments for each seed."""
    leaves, tree = jax.tree.flatten(template)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Traced)]

    def flat(*arrays):
        given = dict(zip(places, arrays, strict=True))
        results = function(*tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves)))
        return [jnp.asarray(x) for x in jax.tree.leaves(results)]

    return flat, [[leaves[i].draw(seed, i) for i in places] for seed in SEEDS]


def find_call(name, function):
    for candidate in candidates(name, function):
        try:
            flat, samples = of_arrays(*candidate)
            if jax.eval_shape(flat, *samples[0]):
                return flat, samples
        except Exception:  # It does not take these.
            continue
    return None


def evaluated(f, samples, with_gradient):
    """For each sample, the results and the gradients of a weighted sum of them."""
    moving = [i for i, x in enumerate(samples[0]) if is_inexact(x)]

    def total(*args):
        results = jax.tree.leaves(f(*args))
        terms = [(x.ravel() * np.cos(np.arange(x.size))).real.sum() for x in results if is_inexact(x)]
        return sum(terms, jnp.float32(0)), results

    def both(*args):
        gradients, results = jax.grad(total, moving, has_aux=True)(*args)
        return results, gradients

    run = jax.jit(both if with_gradient and moving else lambda *args: (total(*args)[1], ()))
    return [jax.device_get(run(*args)) for args in samples]


def difference(got, want):
    """What differs, or None. A gradient is judged only where JAX's own is finite."""
    for (results, gradients), (true_results, true_gradients) in zip(got, want, strict=True):
        if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in true_results]:
            return "types"
        for what, ours, theirs in ("value", results, true_results), ("gradient", gradients, true_gradients):
            for x, y in zip(ours, theirs, strict=True):
                x, y = np.asarray(x, np.complex128).ravel(), np.asarray(y, np.complex128).ravel()
                size = np.abs(y[np.isfinite(y)]).max(initial=0.1)
                is_right = np.isclose(x, y, 2e-3, 2e-4 * size, equal_nan=True) | (what == "gradient") & ~np.isfinite(y)
                if not is_right.all():
                    return f"{what} {x[~is_right][:3]} for {y[~is_right][:3]}"
    return None


def judge(text, samples, want):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fault = difference(evaluated(hlocall.load(text), samples, bool(want[0][1])), want)
        except Exception as error:
            is_refusal = isinstance(error, hlocall.HloCallError) and "Internal error" not in str(error)
            return "refused" if is_refusal else "crashed", " ".join(str(error).split())[:200]
    is_warned = any("may not be its producer's" in str(warning.message) for warning in caught)
    return ("right", "") if fault is None else ("warned" if is_warned and "gradient" in fault else "wrong", fault)


def outcomes(name, function, is_exported=False):
    """For each platform that JAX can lower the function for, an outcome and its details."""
    if (call := find_call(name, function)) is None:
        return {}
    (f, samples), want, by_text, found = call, None, {}, {}
    for with_gradient in True, False:
        try:
            want = want or evaluated(f, samples, with_gradient)
        except Exception:  # JAX has no such derivative, or cannot run it on a CPU.
            continue
    jitted = jax.jit(f, keep_unused=True)
    for platform in PLATFORMS if want else ():
        try:
            if is_exported:
                text = jax.export.export(jitted, platforms=[platform])(*samples[0]).mlir_module()
            else:
                text = jitted.trace(*samples[0]).lower(lowering_platforms=(platform,)).as_text()
        except Exception:  # Not for this platform, or not without its plugin.
            continue
        found[platform] = by_text[text] = by_text.get(text) or judge(text, samples, want)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the names")
    parser.add_argument("--exported", action="store_true", help="take the text from jax.export")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    functions = {name: f for name, f in public_functions().items() if re.search(options.only, name)}
    functions = {name: f for name, f in functions.items() if name not in LEFT_OUT}
    totals, missed = collections.Counter(), []
    for count, (name, function) in enumerate(functions.items()):
        start = time.monotonic()
        found = outcomes(name, function, options.exported)
        if (seconds := time.monotonic() - start) > 60:
            print(f"slow {name}: {seconds:.0f} s", flush=True)
        missed += [name] * (not found)
        totals.update(outcome for outcome, _ in found.values())
        for outcome, details in dict.fromkeys(x for x in found.values() if x[0] != "right"):
            platforms = ",".join(platform for platform in found if found[platform] == (outcome, details))
            print(f"{outcome} {name} [{platforms}]: {details}", flush=True)
        if count % 50 == 49:
            jax.clear_caches()
    print(f"Not called: {' '.join(missed)}")
    print(
        f"JAX {jax.__version__}: {len(functions) - len(missed)} of {len(functions)} functions; modules: {dict(totals)}"
    )
    return bool(totals["wrong"] or totals["crashed"])


if __name__ == "__main__":
    sys.exit(main())
