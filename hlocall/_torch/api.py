"""`from_torch`."""

from collections.abc import Mapping, Sequence
from typing import Any

from hlocall._errors import HloCallError
from hlocall._module.module import Module


def from_torch(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    check: bool = True,
) -> tuple[Module, dict[str, Any], dict[str, Any]]:
    """Import a PyTorch model, with PyTorch's gradients. It needs the extra `torch`.

    Args:
        model: A `torch.nn.Module`, one of its methods, a plain function or an `ExportedProgram`. A model's mode,
            `train()` or `eval()`, becomes the module's. The model is left as it was.
        args: An example of its positional arguments. An object, such as a cache, is opened down to its tensors.
            Whatever is not a tensor is fixed at this value.
        kwargs: The same for its keyword arguments.
        dynamic_shapes: Which sizes may differ from the example's, as `torch.export.export` takes them.
        check: Compare values and gradients with PyTorch's on the example, and raise an error if they differ.

    Returns:
        `(module, params, buffers)`, where `module(params, buffers, *args, rng=key, **kwargs)` gives
        `(outputs, buffers)`. The two dicts are flat and have PyTorch's names, with tied weights once. For a
        model on the meta device, which needs `check=False`, they hold a `jax.ShapeDtypeStruct` for each weight.

    Examples:
        ```python
        import jax
        import torch
        import hlocall

        x = torch.ones(3, 4)
        module, params, buffers = hlocall.from_torch(torch.nn.Linear(4, 2), (x,))
        gradient = jax.grad(lambda params: module(params, buffers, x)[0].sum())(params)
        print(gradient["bias"])  # [3. 3.]
        ```
    """
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise HloCallError(f"from_torch needs PyTorch ({error}): pip install torch") from None
    from hlocall._torch.importing import import_model

    return import_model(model, args, kwargs, dynamic_shapes, check)
