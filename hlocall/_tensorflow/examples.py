"""The arguments that a model is traced on, and the structure of what it returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from hlocall._errors import BindingError, UnsupportedError
from hlocall._export.structure import template_of
from hlocall._module.interface import Template, example_arguments, positional_names
from hlocall._module.signature import dotted
from hlocall._module.trees import flatten, opened, restored
from hlocall._module.type_rules import as_numpy
from hlocall._reading.names import tree_keys
from hlocall._tensorflow.models import Model

_PLAIN = (bool, int, float, complex, str)
_TEXT_ADVICE = "XLA has no strings. Import the part of the model that takes and gives numbers."


class Example:
    def __init__(self, model: Model, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        self.arguments = example_arguments(args, kwargs)
        self.positional = positional_names(model.positional, len(self.arguments[0]))
        self.leaves, self.tree = flatten(self.arguments)
        keys: list[Any] = [tree_keys(path) for path, _ in jax.tree.leaves_with_path(self.arguments)]
        paths = [(key if is_keyword else self.positional[key], tuple(rest)) for is_keyword, key, *rest in keys]
        pairs = list(zip(paths, self.leaves, strict=True))
        self.fixed = tuple((dotted((root, *keys)), x) for (root, keys), x in pairs if type(x) in _PLAIN)
        self.arrays = {path: _array(x, dotted((path[0], *path[1]))) for path, x in pairs if type(x) not in _PLAIN}
        # Autograph turns the model's `if` and `while` on tensors into ops, as `tf.function` would.
        self.function, self.converted = model.function, tf.autograph.to_graph(_call)

    def call(self, tensors: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], Template]:
        """The model's output tensors, and their structure, with these tensors in place of the example's arrays."""
        rest = iter(tensors)
        arguments = self.tree.unflatten([x if type(x) in _PLAIN else next(rest) for x in self.leaves])
        (outputs,) = opened((self.converted(self.function, *restored(self.arguments, arguments)),))
        return list(map(_output, jax.tree.leaves(outputs))), template_of(outputs)


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _array(leaf: Any, name: str) -> np.ndarray:
    if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        raise BindingError(f"The example's {name} is a {type(leaf).__name__}, which XLA lacks. Give a dense array.")
    if isinstance(leaf, tf.TypeSpec):
        raise BindingError(
            f"The example's {name} is a {type(leaf).__name__}. Give an array, whose sizes are then fixed."
        )
    if hasattr(leaf, "dtype") and (leaf.dtype == tf.string if tf.is_tensor(leaf) else leaf.dtype.kind in "OSU"):
        raise UnsupportedError(f"The example's {name} holds strings. {_TEXT_ADVICE}")
    array = as_numpy(leaf, f"The example's {name}")
    # JAX will narrow NumPy's float64 at each call.
    is_narrowed = not tf.is_tensor(leaf) and array.dtype.kind in "fc"
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) if is_narrowed else array


def _output(leaf: Any) -> tf.Tensor:
    try:
        tensor = tf.identity(tf.convert_to_tensor(leaf))  # The tape must tell apart two outputs that are one tensor.
    except (TypeError, ValueError):
        raise UnsupportedError(f"The model returns a {type(leaf).__name__}. Return dense tensors.") from None
    if tensor.dtype == tf.string:
        raise UnsupportedError(f"The model returns strings. {_TEXT_ADVICE}")
    return tensor
