"""Runs a functional FX graph on JAX values, one rule for each node, and writes the trace out as StableHLO."""

import contextvars
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from hlocall._errors import BUGS, InternalError, UnsupportedError
from hlocall._ops.registry import EXPANSIONS, RULES
from hlocall._torch.aten import scalars
from hlocall._torch.aten.arrays import reshape, where
from hlocall._torch.aten.dtypes import convert, is_inexact, numpy_type
from hlocall._torch.aten.faults import collecting_conditions, nan_unless
from hlocall._torch.aten.markers import marker
from hlocall._torch.aten.registry import Out, rule_for
from hlocall._torch.aten.sizes import are_static, dimension, like
from hlocall._torch.blame import line_of

_DESCRIBE_THE_RESULT = {"dtype", "out_dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_MOST_REPORTED = 20
current_node: contextvars.ContextVar[fx.Node] = contextvars.ContextVar("current_node")


def export(function: Callable[..., Any], likes: Sequence[Any]) -> jax.export.Exported:
    """`jax.export`, under the settings that the rules assume, whatever the user's are."""
    markers = [name[1:] for name in (*RULES, *EXPANSIONS) if name.startswith("@hlocall.")]
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, markers))
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
    ):
        return jax.export.export(jax.jit(function, keep_unused=True), platforms=["cpu"], disabled_checks=allowed)(
            *likes
        )


def evaluate(graph_module: fx.GraphModule, args: Sequence[Any]) -> list[Any]:
    """The graph's results, given a value for each placeholder."""
    if found := dict(reversed(list(_obstacles(graph_module)))):  # Each with the first line that meets it.
        lines = [f"\n- {what}{line}" for what, line in reversed(found.items())]
        raise UnsupportedError("The model cannot be imported:", *lines[:_MOST_REPORTED])
    sizes = (size for x in args for size in getattr(x, "shape", [x]))
    scope = next((size.scope for size in sizes if jax.export.is_symbolic_dim(size)), None)
    return _run(graph_module, scope, *args)


def _needed_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that the results depend on. That leaves out assertions, and the arithmetic on sizes."""
    needed = set(graph.find_nodes(op="output"))
    for node in reversed(graph.nodes):
        if node in needed and not _is_known(node):
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed and node.op != "placeholder"]


def _is_known(node: fx.Node) -> bool:
    """Whether the node is a number, or a size, that follows from the shapes of the inputs."""
    value = node.meta.get("val")
    if node.op != "call_function":
        return False
    return isinstance(value, int | float) or (isinstance(value, torch.SymInt) and not free_unbacked_symbols(value))


def _line(node: fx.Node) -> str:
    return line_of(node.meta.get("stack_trace") or "")


def _obstacles(graph_module: fx.GraphModule) -> Iterator[tuple[str, str]]:
    """What cannot be evaluated, each with the line of the model."""

    def has_size_from_data(node: fx.Node) -> bool:
        return any(free_unbacked_symbols(x.shape) for x in _tensors(node))

    for node in _needed_nodes(graph_module.graph):
        if node.op == "get_attr" and isinstance(part := _attribute(graph_module, node), fx.GraphModule):
            yield from _obstacles(part)
        elif node.op == "call_module" or node.op == "call_method":
            yield f"{node.target} was not traced into PyTorch's ops.", _line(node)
        elif node.op != "call_function" or _is_known(node) or node.target is operator.getitem:
            continue
        elif any(x.layout != torch.strided or x.is_nested for x in _tensors(node)):
            yield (
                f"{node.target} gives a sparse or nested tensor. Use a dense one, with a mask if need be.",
                _line(node),
            )
        elif has_size_from_data(node):
            if not any(map(has_size_from_data, node.all_input_nodes)):
                advice = "Keep the size fixed and use a mask instead, as with torch.where."
                yield (
                    f"{node.target} gives a size that depends on data, which JAX cannot express. {advice}",
                    _line(node),
                )
        elif rule_for(node.target) is None and node.target not in scalars.FUNCTIONS:
            yield f"{node.target} has no rule in JAX. Write it with other ops of PyTorch's.", _line(node)


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, torch.Tensor)]


def _attribute(graph_module: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(graph_module)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no 16-bit or 8-bit floats of its own, so the bytes are reinterpreted."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().view(numpy_type(tensor.dtype)).reshape(tensor.shape)


def _run(graph_module: fx.GraphModule, scope: Any, *args: Any) -> list[Any]:
    placeholders = graph_module.graph.find_nodes(op="placeholder")
    values = {n: jnp.asarray(x) if isinstance(x, np.ndarray) else x for n, x in zip(placeholders, args, strict=True)}
    conditions: dict[fx.Node, list[Array]] = {}  # Those under which the integers that a node gives are valid.
    *nodes, output = _needed_nodes(graph_module.graph)
    for node in nodes:
        token = current_node.set(node)
        try:
            with collecting_conditions() as reported:
                value = _value(graph_module, node, values, scope)
            inherited = (x for operand in node.all_input_nodes for x in conditions.get(operand, ()))
            if pending := list({id(x): x for x in (*inherited, *reported)}.values()):
                if isinstance(value, jax.Array) and is_inexact(value):
                    value = nan_unless(functools.reduce(operator.and_, pending), value)
                else:
                    conditions[node] = pending
            values[node] = value
        except NotImplementedError as error:
            raise UnsupportedError(f"{node.target} cannot be imported: {error}.{_line(node)}") from None
        except jax.errors.InconclusiveDimensionOperation as error:
            advice = "Leave that axis out of dynamic_shapes."
            raise UnsupportedError(f"{node.target} cannot take a dynamic size. {advice}{_line(node)}") from error
        except BUGS as error:
            raise InternalError.during(f"the rule for {node.target}", error) from error
        finally:
            current_node.reset(token)

    def result(node: fx.Node) -> Any:
        """Reading an invalid integer is an error."""
        if node not in conditions or not isinstance(x := values[node], jax.Array):
            return values[node]
        is_valid = marker("check", functools.reduce(operator.and_, conditions[node]))
        return where(is_valid, x, 0)

    results = fx.map_arg(output.args[0], result)
    return list(results) if isinstance(results, list | tuple) else [results]


def _value(graph_module: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Any], scope: Any) -> Any:
    fake = node.meta.get("val")
    if _is_known(node):
        return dimension(fake, scope) if isinstance(fake, torch.SymInt) else fake
    if node.op == "get_attr":
        part = _attribute(graph_module, node)
        return functools.partial(_run, part, scope) if isinstance(part, fx.GraphModule) else jnp.asarray(as_numpy(part))
    given: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    args, kwargs = given
    if node.target is operator.getitem:
        if (item := args[0][args[1]]) is None and isinstance(fake, torch.Tensor):
            raise NotImplementedError(f"the model reads result {args[1]} of {node.all_input_nodes[0].target}")
        return _conform(item() if callable(item) else item, _description(fake, scope))
    if node.target in scalars.FUNCTIONS:
        return scalars.apply(node.target, *args)
    function, out = rule_for(node.target), _description(fake, scope)
    assert function
    if isinstance(node.target, torch._ops.OpOverload):
        args, kwargs = bind(node.target, args, kwargs)
    return _conform(function(out, *args, **kwargs), out)


def bind(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as a rule takes them."""
    positional, keywords = [], {}
    for i, parameter in enumerate(op._schema.arguments):
        value = args[i] if i < len(args) else kwargs.get(parameter.name, parameter.default_value)
        if parameter.name == "generator":
            if value is not None:
                raise NotImplementedError("it draws from a generator of its own. Leave that out, and pass rng= instead")
        elif parameter.name in _DESCRIBE_THE_RESULT:
            continue
        elif parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords


def _description(fake: Any, scope: Any) -> Any:
    if isinstance(fake, list | tuple):
        return [_description(x, scope) for x in fake]
    return like(fake, scope) if isinstance(fake, torch.Tensor) else None


def _conform(value: Any, out: Any) -> Any:
    """The value with the type that PyTorch gives it, and with its symbolic sizes spelled as PyTorch spells them."""
    if not isinstance(out, Out):
        return value
    value = convert(value, out.dtype)
    got, wanted = ([size for size in x.shape if size != 1] for x in (value, out))
    assert got == wanted or not are_static(*got, *wanted), f"the result is {value.shape}, and should be {out.shape}"
    return reshape(value, out.shape)
