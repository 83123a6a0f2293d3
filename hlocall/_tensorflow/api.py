"""`from_tensorflow`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from hlocall._errors import HloCallError
from hlocall._module.module import Module


def from_tensorflow(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, *, check: bool = True
) -> tuple[Module, dict[str, Array], dict[str, Array]]:
    """Import a TensorFlow model, with the gradients of `tf.GradientTape`. It needs the extra `tensorflow`.

    Args:
        model: A Keras model, a `tf.Module`, a `tf.function` or any other callable. Or the path of a SavedModel, whose
            `__call__` or else default signature is imported. Its variables are left as they were.
        args: An example of its positional arguments, which may be nested. The module takes arrays of these sizes only,
            unless the SavedModel holds a JAX function with dynamic sizes. Whatever is not an array is fixed.
        kwargs: The same for its keyword arguments, such as `{"training": True}`.
        check: Compare values and gradients with TensorFlow's on the example, and raise an error if they differ.

    Returns:
        `(module, params, buffers)`, where `module(params, buffers, *args, rng=key, **kwargs)` gives
        `(outputs, buffers)`. `params` holds the trainable variables, and `buffers` the others. Both dicts are flat, and
        a key is Keras's `variable.path`, or else the variable's dotted path of attributes.

    Raises:
        HloCallError: If XLA cannot compile the model. If it cannot compile the model's gradient, the module can be
            called, and differentiating it is the error.

    Examples:
        ```python
        import jax
        import keras
        import numpy as np
        import hlocall

        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="fc")], name="net")
        x = np.ones((3, 4), np.float32)
        module, params, buffers = hlocall.from_tensorflow(model, (x,))
        gradient = jax.grad(lambda params: module(params, buffers, x)[0].sum())(params)
        print(gradient["net/fc/bias"])  # [3. 3.]
        ```
    """
    try:
        import tensorflow  # noqa: F401
    except ImportError as error:
        raise HloCallError(f"from_tensorflow needs TensorFlow ({error}): pip install tensorflow") from None
    from hlocall._tensorflow.importing import import_model

    return import_model(model, args, kwargs, check)
