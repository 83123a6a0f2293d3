"""Finds the line of the user's model in a Python stack, and words what PyTorch could not trace."""

import contextlib
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import hlocall
from hlocall._errors import HloCallError, UnsupportedError

TORCH, HLOCALL = (os.path.dirname(str(package.__file__)) + os.sep for package in (torch, hlocall))
_LAYERS = re.compile(re.escape(TORCH) + r"(nn|ao)\b(?!.*\b(module|functional)\.py)")
_ON_DATA = (
    "A Python branch, a loop or a size depends on data, which JAX cannot express. Write it with torch.where, "
    "torch.cond or torch.while_loop, or use a mask."
)
# What to write instead, by a pattern in PyTorch's error and its stack.
_ADVICE = {
    r"\.numpy\(\)|__array__": "The model leaves PyTorch for NumPy. Write that part with PyTorch's ops.",
    "[Ss]parse": "JAX's arrays are dense. In place of a sparse tensor, use a dense one, or index_select and index_add.",
    "TorchScript": "TorchScript cannot be traced. Use the Python function or module from which it was made.",
}


def frames() -> Iterator[FrameType]:
    """The current stack, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def caller(besides: str = HLOCALL) -> FrameType:
    """The innermost frame that is not one of hlocall's, nor a step in the dispatch to a `TorchFunctionMode`."""
    dispatch = "__torch_function__", "handle_torch_function"
    outside = (frame for frame in frames() if not frame.f_code.co_filename.startswith((HLOCALL, besides)))
    return next(frame for frame in outside if frame.f_code.co_name not in dispatch)


def is_model_code(path: str) -> bool:
    """Whether a file is the user's, a library's or that of one of PyTorch's layers."""
    return not path.startswith((TORCH, HLOCALL, contextlib.__file__)) or _LAYERS.match(path) is not None


def current_place() -> str:
    """The model's innermost frame outside PyTorch, or else the innermost of its layers, as a traceback prints it."""
    found = None
    for frame in frames():
        path = frame.f_code.co_filename
        if path.startswith(HLOCALL) and frame.f_code.co_name == "call":  # The model's caller.
            break
        if is_model_code(path) and not (path.startswith(TORCH) and found):
            found = frame
            if not path.startswith(TORCH):
                break
    if found is None:
        return ""
    path, line = found.f_code.co_filename, found.f_lineno
    return f'File "{path}", line {line}, in {found.f_code.co_name}\n    {linecache.getline(path, line).strip()}\n'


def line_of(stack: str) -> str:
    """The innermost frame outside PyTorch, or else the innermost of its layers. Empty if there is neither."""
    found = re.findall(r'File "([^"<]+)", line (\d+), in .*(?:\n {4}(.*))?', stack)
    layers = [frame for frame in found if is_model_code(frame[0])]
    own = [frame for frame in layers if not frame[0].startswith(TORCH)]
    return "".join(f"\n  {path}, line {line}: {code}" for path, line, code in (own or layers)[-1:])


def refusal(*sentences: str) -> UnsupportedError:
    """An error that ends with the line that the model has reached."""
    return UnsupportedError(*sentences, line_of(current_place()))


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turn any error of PyTorch's or of the model's into one that says what failed, why, and where the model was."""
    try:
        yield
    except (HloCallError, TimeoutError, MemoryError):
        raise
    except Exception as error:
        stack = "".join(traceback.format_tb(error.__traceback__))
        reason = f"{type(error).__name__}: " + str(error).strip().split("\n\n")[0][:1000]
        names = " ".join(frame.name for frame in traceback.extract_tb(error.__traceback__))
        advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, f"{reason} {names}")]
        if isinstance(error, GuardOnDataDependentSymNode) or "DataDependent" in reason:
            reason, advice = "", advice or [_ON_DATA]
        raise UnsupportedError(failure, *advice[:1], reason, line_of(stack + str(error))) from error
