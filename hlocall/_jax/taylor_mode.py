"""`jax.experimental.jet` fails on every `jax.custom_jvp`, native ones too, and has no rule for a loop.

So under `jet` a module that holds such a thing stays closed, and its series comes from nested JVPs. Their cost doubles
with each order.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

from hlocall._errors import UnsupportedError
from hlocall._jax import primitive
from hlocall._jax.jaxlib_compat import private
from hlocall._jax.sealed_jaxpr import SealedJaxpr
from hlocall._jax.utils import is_floating, marked, merge_lists, unmarked

_RULES = "jax.experimental.jet:jet_rules"


def call(sealed: SealedJaxpr, args: Sequence[Array]) -> list[Array]:
    return (primitive.call_openly if _has_rules(sealed.jaxpr.jaxpr) else primitive.call)(sealed, args)


def _has_rules(jaxpr: Any) -> bool:
    rules = private(_RULES)
    return all(eqn.primitive in rules and all(map(_has_rules, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


def _series(primals: Sequence[Array], series: Sequence[Sequence[Array]], **params: Any) -> Any:
    """The terms are Taylor coefficients: each derivative along the curve, over its factorial."""
    moving, order = list(map(is_floating, primals)), len(series[0])

    def along_curve(t: Array) -> list[Array]:
        points = [
            x + sum(term * t.astype(x.dtype) ** k for k, term in enumerate(terms, 1))
            for x, terms in zip(marked(primals, moving), marked(series, moving), strict=True)
        ]
        return primitive.hlo_call_p.bind(*merge_lists(moving, unmarked(primals, moving), points), **params)

    def with_next_derivative(function: Callable[[Array], list[Any]]) -> Callable[[Array], list[Any]]:
        def both(t: Array) -> list[Any]:
            known, slopes = jax.jvp(function, (t,), (jnp.ones_like(t),))
            return [*known, slopes[-1]]

        return both

    function: Any = lambda t: [along_curve(t)]  # noqa: E731
    for _ in range(order):
        function = with_next_derivative(function)
    values, *derivatives = function(jnp.zeros((), np.float32))
    return values, [
        [row[i] / math.factorial(k) if is_floating(y) else jnp.zeros_like(y) for k, row in enumerate(derivatives, 1)]
        for i, y in enumerate(values)
    ]


with contextlib.suppress(UnsupportedError):
    private(_RULES)[primitive.hlo_call_p] = _series
