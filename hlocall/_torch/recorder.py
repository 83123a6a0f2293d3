"""Sees each call of PyTorch's that the model makes while it is traced, and keeps what `torch.export` would drop.

A `TorchFunctionMode` belongs to one thread and to one `with`, so PyTorch itself is not changed.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils import _pytree as pytree

from hlocall._torch import known_values, markers
from hlocall._torch.blame import caller, current_place, refusal
from hlocall._torch.custom_functions import CustomFunctions
from hlocall._torch.inner_gradients import InnerGradients
from hlocall._torch.subgraphs import with_moving_carries
from hlocall._torch.tape import (
    Tape,
    grad_fn,
    is_fake,
    is_inexact,
    is_real,
    on_real_tensors,
    storage,
    unobserved,
    unrecorded,
    writes,
)

NO_HOOKS = "A hook cannot be carried over to JAX. Remove it, or write it as a torch.autograd.Function."
_CHECKPOINT = torch.utils.checkpoint.CheckpointFunction.forward.__code__


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, tape: Tape, stand_in: Callable[[Tensor], Tensor]) -> None:
        """`stand_in` gives the traced tensor for a real one that the model reads."""
        super().__init__()
        self.tape, self._stand_in = tape, stand_in
        self.overwritten: set[int | None] = set()  # The memory that an op was told it may reuse, by `inplace=True`.
        self._functions, self._gradients = CustomFunctions(tape, self), InnerGradients(tape)
        self._unsettled: list[Tensor] = []  # Tensors from outside grad mode, which may be the outputs of a Function.
        self._frozen: dict[int, tuple[Tensor, Any]] = {}  # Tensors that the model froze, each with its place before.
        self._zero = torch.full((), -0.0)
        with unrecorded():
            self._zero.requires_grad_()
        self._exposed: set[Any] = set()  # The nodes of autograd's that the model has asked for.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # It is reading the functions of a `torch.cond` or the like.
            return function(*with_moving_carries(function, args, self._zero), **kwargs)
        if (
            not self.tape.is_recording()
        ):  # The op was called from C++, as when `Function.apply` takes a view of an input.
            result = function(*args, **kwargs)
            self._unsettled += filter(is_fake, _tensors(result))
            return result
        self._annotate(torch.is_grad_enabled())
        is_property = getattr(function, "__name__", None) in ("__get__", "__set__")
        handler = _HANDLERS.get(function.__self__ if is_property else function)
        if is_property and not handler:
            return function(*args, **kwargs)
        args, kwargs = self._traced((args, kwargs))
        self.settle(_tensors((args, kwargs)))
        return (handler or Recorder._run)(self, function, *args, **kwargs)

    def settle(self, tensors: Sequence[Tensor]) -> None:
        """Carry over the backward of any Function that has returned, before an op reads or changes its tensors."""
        self._unsettled += tensors
        with unobserved():
            for x in filter(is_fake, tensors):
                self.tape.remember(x)
        if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            unsettled, self._unsettled = self._unsettled, []
            self._functions.carry_over(unsettled)

    def finish(self, results: list[Tensor]) -> list[Tensor]:
        """The model's results as traced tensors, once it is sure that no rule on the way to them is lost."""
        results = self._traced(results)
        self.settle(results)
        self._functions.check_none_is_lost(results)
        self._gradients.numbers = itertools.count()  # A second call is compared with this one.
        for node in self._exposed:
            for register in node.register_hook, node.register_prehook:
                with register(print) as handle:  # A node lists its hooks only in the handle of a new one.
                    if len(handle.hooks_dict_ref()) > 1:
                        raise refusal("The model registers a hook on a grad_fn.", NO_HOOKS)
        return results

    def _traced(self, tree: Any) -> Any:
        with unobserved():
            for x in (tensors := _tensors(tree)):
                if is_fake(x) and not self.tape.place(x):
                    self.tape.adopt(x)
            if not any(map(is_real, tensors)):
                return tree
        with torch.inference_mode(False), _grad_mode(True):
            tree = pytree.tree_map_only(Tensor, lambda x: self._stand_in(x) if is_real(x) else x, tree)
        self._annotate(True)
        return tree

    def _annotate(self, is_grad_enabled: bool) -> list[torch.fx.Node]:
        """Write on each new node the model's line, and whether it ran under `no_grad`."""
        nodes, place = [], None
        for node in self.tape.new_nodes():
            if node.target is torch._C._set_grad_enabled:
                is_grad_enabled = node.args[0]
            if node.target is torch._C._set_grad_enabled or (node.op == "call_function" and _has_failed(node)):
                self.tape.graph.erase_node(node)
                continue
            node.meta["stack_trace"] = place = place or current_place()
            node.meta["no_grad"] = not is_grad_enabled
            nodes.append(node)
        return nodes

    def _run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_inference = torch.is_inference_mode_enabled()
        is_grad_enabled = torch.is_grad_enabled() and not is_inference
        first = args[0] if args and isinstance(args[0], Tensor) else None
        place = first is not None and self.tape.place(first)
        if kwargs.get("inplace") is True:
            with unobserved():
                self.overwritten.add(storage(first))
        _save_tensors_as_they_are()
        with _outside_inference_mode() if is_inference else contextlib.nullcontext():
            result = self._with_any_autograd(function, args, kwargs)
        nodes = self._annotate(is_grad_enabled)
        if result is first and place and not any(map(writes, nodes)):  # Such as `x.float()` of a float.
            self.tape.move(first, place)
        self.settle(_tensors(result))
        return result

    def _with_any_autograd(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Autograd refuses some calls, as with `out=`, only because the trace makes every float require a gradient."""
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            with unobserved():
                moving = [x for x in _tensors((args, kwargs)) if x.requires_grad]
            if not moving or not torch.is_grad_enabled():
                raise
        self._annotate(True)  # It erases the node of the call that failed.
        with _grad_mode(False):
            result = function(*args, **kwargs)
        with unrecorded():
            for y in _tensors(result):
                if is_inexact(y) and not y.requires_grad and not y._is_view():
                    y.copy_(markers.backward(y, y, moving, [], ""))  # An edge to each operand.
        return result

    def _set_grad_mode(self, function: Any, is_enabled: bool) -> None:
        """A checkpoint runs its function under `no_grad`, and later again with gradients. Here it runs only once."""
        frame = caller(besides=torch.autograd.grad_mode.__file__)
        if frame.f_code is _CHECKPOINT and not torch.is_grad_enabled() and frame.f_locals["ctx"].next_functions:
            is_enabled = True
        with unobserved():
            function(is_enabled)

    def _data(self, function: Any, x: Tensor, *new: Tensor) -> Tensor:
        if new:  # Writing to the tensor in its place would also change its views, which keep the old memory.
            raise refusal("The model sets a tensor's data. Write to it with `x.data.copy_(y)`.")
        return self._run(Tensor.detach, x)

    def _requires_grad(self, function: Any, x: Tensor, requires_grad: bool = True) -> Any:
        if function.__name__ == "__get__":
            return function(x) and id(x) not in self._frozen
        if requires_grad and id(x) in self._frozen:
            self.tape.move(x, self._frozen.pop(id(x))[1])
        elif not requires_grad and is_fake(x) and x.requires_grad and id(x) not in self._frozen:
            self._frozen[id(x)] = x, self.tape.place(x)
            self.tape.move(x, self.tape.place(self._run(Tensor.detach, x)))
        elif requires_grad and not x.requires_grad:
            with unrecorded():
                x.requires_grad_()
        return x

    def _grad_fn(self, function: Any, x: Tensor) -> Any:
        with unobserved():
            self._exposed |= {node := grad_fn(x)} - {None}
        return node

    def _grad(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self._gradients.grad(*args, **kwargs)

    def _read_value(self, function: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if function is Tensor.__bool__ and (answer := known_values.assumed_truth()) is not None:
            return answer
        with unobserved():
            value = known_values.value_of(self.tape, x)
        if value is None:
            return self._run(function, x, *args, **kwargs)
        with on_real_tensors():
            return function(value.cpu(), *args, **kwargs)

    def _index(self, function: Any, x: Tensor, index: Any) -> Any:
        """A mask that is a constant picks a known number of elements."""

        def positions(part: Any) -> Sequence[Any]:
            with unobserved():
                is_mask = isinstance(part, Tensor) and part.dtype == torch.bool and part.ndim > 0
                if not is_mask or (mask := known_values.value_of(self.tape, part)) is None:
                    return [part]
            with on_real_tensors():
                found = mask.nonzero(as_tuple=True)
            return self._traced(found)

        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Tensor) for part in parts):
            index = tuple(new for part in parts for new in positions(part))
        return self._run(function, x, index)

    def _refuse_hook(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        raise refusal(f"The model calls {function.__name__}.", NO_HOOKS)

    def _refuse_packing(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        raise refusal(
            "A packed sequence has a size that depends on data. Run the layer on the padded batch, and pick or mask "
            "its outputs by the lengths."
        )

    def _refuse_backward(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        raise refusal("The model calls backward(). Use torch.autograd.grad, which returns the gradients.")


# By a function, or by a property of tensors.
_HANDLERS: dict[Any, Callable[..., Any]] = {
    torch._C._set_grad_enabled: Recorder._set_grad_mode,
    Tensor.data: Recorder._data,
    Tensor.requires_grad: Recorder._requires_grad,
    Tensor.requires_grad_: Recorder._requires_grad,
    Tensor.grad_fn: Recorder._grad_fn,
    torch.autograd.grad: Recorder._grad,
    Tensor.__getitem__: Recorder._index,
    Tensor.register_hook: Recorder._refuse_hook,
    Tensor.register_post_accumulate_grad_hook: Recorder._refuse_hook,
    torch._pack_padded_sequence: Recorder._refuse_packing,
    Tensor.backward: Recorder._refuse_backward,
    torch.autograd.backward: Recorder._refuse_backward,
    **dict.fromkeys(known_values.READERS, Recorder._read_value),
    **{getattr(Tensor, name): Recorder._run for name in "T mT H mH real imag".split()},  # No other property runs an op.
}


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple | list | dict):
        return [x for part in (tree.values() if isinstance(tree, dict) else tree) for x in _tensors(part)]
    return [tree] if isinstance(tree, Tensor) else []


def _has_failed(node: torch.fx.Node) -> bool:
    """The tracer adds a node before it runs the op, and the node's value after."""
    return (
        "val" not in node.meta and not node.users and bool(getattr(getattr(node.target, "_schema", None), "returns", 0))
    )


@contextlib.contextmanager
def _grad_mode(is_enabled: bool) -> Iterator[None]:
    """Like `torch.set_grad_enabled`, but the tracer does not see it."""
    was_enabled = torch.is_grad_enabled()
    with unobserved():
        torch._C._set_grad_enabled(is_enabled)
    try:
        yield
    finally:
        with unobserved():
            torch._C._set_grad_enabled(was_enabled)


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), _grad_mode(False):
        yield


def _save_tensors_as_they_are() -> None:
    """A checkpoint's hooks would compute a saved tensor again when a `backward` reads it, with other random draws."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks and hooks[0] is not _same:
        torch._C._autograd._pop_saved_tensors_default_hooks()
        torch._C._autograd._push_saved_tensors_default_hooks(_same, _same)


def _same(x: Tensor) -> Tensor:
    return x
