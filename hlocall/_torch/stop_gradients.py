"""Marks where PyTorch stops a gradient, in an exported graph that still has its views and its writes in place.

    d = detach(x); y = mul(d, w)       ->  d = alias(x); y = mul(stop_gradient(d), w)
    with no_grad(): x.clamp_(0, 1)     ->  old = clone(x); x.clamp_(0, 1); x.copy_(with_gradient_of(x, old))

A detached tensor shares its memory with the original, so the gradient is stopped where it is read, and not where it is
made. A write through it, or under `no_grad`, changes the original's values and leaves it its gradient.
"""

import operator
from typing import Any

import torch
from torch import fx

from hlocall._torch import markers

aten = torch.ops.aten
_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_DETACHES = (aten.detach.default, aten.detach_.default)
# These give a view only if they can, so the gradient is stopped before them, as for any op that makes a copy.
_MAY_COPY = (aten.to, aten.type_as)


def mark_stopped_gradients(root: fx.GraphModule) -> None:
    for module in [part for part in root.modules() if isinstance(part, fx.GraphModule)][::-1]:
        for node in module.graph.find_nodes(op="call_function", target=_GRAD_MODE):
            _inline(module, node)
    for module in [part for part in root.modules() if isinstance(part, fx.GraphModule)]:
        _mark(module.graph)
        module.recompile()


def _inline(module: fx.GraphModule, call: fx.Node) -> None:
    """Inside control flow, export puts the ops under `no_grad` into a subgraph. Here each comes back with a note."""
    is_enabled, attribute, *operands = call.args
    body = getattr(module, attribute.target)
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in body.graph.nodes:
        node.meta.setdefault("no_grad", not is_enabled)
        if node.op == "get_attr":
            setattr(module, name := f"{attribute.target}_{node.target}", getattr(body, node.target))
            node.target = name
    with module.graph.inserting_before(call):
        results = module.graph.graph_copy(body.graph, copies)
    for user in list(call.users):
        user.replace_all_uses_with(results[user.args[1]])
        module.graph.erase_node(user)
    module.graph.erase_node(call)
    module.graph.erase_node(attribute)
    delattr(module, attribute.target)


def _mark(graph: fx.Graph) -> None:
    held: dict[fx.Node, fx.Node] = {}  # Tensors with no gradient, each with the one whose memory it shares.
    order = {node: i for i, node in enumerate(graph.nodes)}
    last_read = {node: max(map(order.__getitem__, node.users), default=0) for node in order}
    for node in order:
        first, is_off = node.args[0] if node.args else None, node.meta.get("no_grad", False)
        if node.op not in ("call_function", "output"):
            continue
        if node.target in _DETACHES:
            held[node] = held.get(first, first)
            held |= {first: held[node]} if node.target is aten.detach_.default else {}
            node.target = aten.alias.default
        elif _is_view(node, held):
            if first in held or is_off:
                held[node] = held.get(first, first)
        elif _writes(node) and _is_float(first):
            _stop_operands(node, held, is_off, spared=first)
            base = held.get(first)
            if base and not is_off and base.op != "placeholder" and last_read[base] < order[node]:
                # Only the detached tensor lives on, and it takes the gradient of what is written to it.
                with graph.inserting_before(node):
                    graph.call_function(aten.copy_.default, (base, _emit(markers.stop_gradient, base)))
                held = {x: y for x, y in held.items() if y is not base}
            elif base or is_off:
                with graph.inserting_before(node):
                    old = graph.call_function(aten.clone.default, (first,))
                with graph.inserting_before(node.next):
                    graph.call_function(aten.copy_.default, (first, _emit(markers.with_gradient_of, first, old)))
                held |= {node: base} if base else {}
        else:
            _stop_operands(node, held, is_off)


def _stop_operands(node: fx.Node, held: dict[fx.Node, fx.Node], is_off: bool, spared: Any = None) -> None:
    for x in node.all_input_nodes:
        if x is not spared and _is_float(x) and (is_off or x in held):
            with node.graph.inserting_before(node):
                node.replace_input_with(x, _emit(markers.stop_gradient, x))


def _emit(marker: Any, *operands: fx.Node) -> fx.Node:
    node = operands[0].graph.call_function(marker, operands)
    node.meta.update(operands[0].meta)
    return node


def _is_float(x: Any) -> bool:
    value = x.meta.get("val") if isinstance(x, fx.Node) else None
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _is_view(node: fx.Node, held: dict[fx.Node, fx.Node]) -> bool:
    if node.target is operator.getitem:  # One of the views that an op such as `split` gives.
        return node.args[0] in held
    return getattr(node.target, "is_view", False) and node.target.overloadpacket not in _MAY_COPY


def _writes(node: fx.Node) -> bool:
    arguments = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    return bool(arguments and arguments[0].is_write)
