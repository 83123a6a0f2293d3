"""Adds the installed JAX's functions to `fingerprints.json`. Run it under each new release of JAX."""

import inspect
import json
import pathlib

import jax.numpy as jnp
import numpy as np

from hlocall._derivatives import expanded_functions, fingerprints, inline_functions, jax_functions
from hlocall._ir import Type

found = fingerprints.STORED.copy()
for ending in expanded_functions.ENDINGS:
    found |= expanded_functions.installed_expansions(ending)
for name, function in jax_functions.FUNCTIONS.items():
    if name in jax_functions.WITH_LOOPS:
        continue
    most = len(inspect.signature(function).parameters)
    counts = {"clip": [2, 3], "celu": [1, 2], "squareplus": [1, 2], "log_ndtr": [1]}.get(name, [most])
    for dtype in map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)):
        lists = [[dtype, np.int32], [dtype, np.int64]] if name == "ldexp" else [[dtype] * count for count in counts]
        for dtypes in lists:
            types = tuple(Type((2,), np.dtype(x)) for x in dtypes)
            found |= dict(jax_functions.installed([name], types, dtype))
for name in "betainc", "igamma", "igammac":
    for dtype in map(np.dtype, (np.float32, np.float64)):
        found |= dict.fromkeys(inline_functions.installed(name, dtype), name)
text = json.dumps(dict(sorted(found.items(), key=lambda item: item[::-1])), indent=0)
pathlib.Path(fingerprints.__file__).with_suffix(".json").write_text(text + "\n")
