"""A traced function as TensorFlow's protocol buffers, which can be edited and then called on other variables."""

import contextlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.control_flow_ops import XLAControlFlowContext

from hlocall._errors import HloCallError, UnsupportedError

CALLS = ("PartitionedCall", "StatefulPartitionedCall")


class Graph:
    """`main` takes the traced function's arguments and then `captures`, which are handles and constants."""

    def __init__(
        self, python_function: Callable[..., Any], specs: Sequence[tf.TensorSpec], earlier: "Graph | None" = None
    ) -> None:
        """`earlier` is a trace of the same model, whose functions this one may differentiate."""
        traced = tf.function(python_function, jit_compile=True, autograph=False)
        try:
            with _for_xla(earlier):
                concrete = traced.get_concrete_function(*specs)
        except HloCallError:
            raise
        except Exception as error:  # It runs the user's code.
            raise UnsupportedError(
                f"TensorFlow cannot trace it on the example. {type(error).__name__}: {error}",
                "\nA SavedModel takes only the arguments that it was saved with. To train with dropout or batch "
                "statistics, import the Keras model itself." * ("'training'" in str(error)),
            ) from error
        self.specs, self.captures, self.variables = list(specs), concrete.captured_inputs, concrete.variables
        self.called = [function.graph for function in concrete.graph._functions.values()]
        self.outputs = [tf.TensorSpec.from_tensor(y) for y in concrete.outputs]
        whole = concrete.graph.as_graph_def()
        library = {function.signature.name: function for function in whole.library.function}
        # TensorFlow keeps functions in one table by name, so copies that may be edited need names of their own.
        self.definition, suffix = tf.compat.v1.GraphDef(versions=whole.versions), f"_{uuid.uuid4().hex}"
        pending = [concrete.function_def]
        while pending:
            function = self.definition.library.function.add()
            function.CopyFrom(pending.pop())
            function.signature.name += suffix
            for callee in (callee for node in function.node_def for callee in callees(node)):
                pending += [library.pop(callee.name)] if callee.name in library else []
                callee.name += suffix
        self.definition.library.function.extend(
            library.values() if any(node.op in library for node in self.nodes()) else ()
        )
        self.main = self.definition.library.function[0]
        self.main.attr.clear()  # Its caller decides whether XLA compiles it.
        self.functions = {function.signature.name: function for function in self.definition.library.function}

    def nodes(self) -> Iterator[Any]:
        return (node for function in self.definition.library.function for node in function.node_def)

    def call(self, args: Sequence[tf.Tensor], handles: dict[int, tf.Variable]) -> list[tf.Tensor]:
        """Call it inside a `tf.function`. `handles` gives the variable that stands in for a capture, by its `id`."""
        tf.graph_util.import_graph_def(self.definition)
        eager = context.context()
        for function in self.definition.library.function:
            if not eager.has_function(name := function.signature.name):
                eager.add_function_def(function)
                weakref.finalize(self, eager.remove_function, name).atexit = False
        captures = [
            handles[id(x)].handle
            if id(x) in handles
            else x
            if x.dtype == tf.resource
            else tf.constant(x.numpy(), x.dtype)
            for x in self.captures
        ]
        main = tf.compat.v1.NameAttrList(name=self.main.signature.name)
        results = tf.raw_ops.StatefulPartitionedCall(
            args=[*args, *captures], Tout=[y.dtype for y in self.outputs], f=main
        )
        return list(results) if self.outputs else []


@contextlib.contextmanager
def _for_xla(earlier: Graph | None) -> Iterator[None]:
    """Have branches and loops choose forms of their gradients that XLA can compile.

    They look for XLA's context in the graphs around them. The outermost is the default graph, or a SavedModel's own.
    """
    roots = {tf.compat.v1.get_default_graph()}
    for graph in earlier.called if earlier else ():
        while getattr(graph, "outer_graph", None):
            graph = graph.outer_graph
        roots.add(graph)
    with contextlib.ExitStack() as stack:
        for root in roots:
            stack.callback(root._set_control_flow_context, root._get_control_flow_context())
            root._set_control_flow_context(XLAControlFlowContext())
        yield


def callees(node: Any) -> list[Any]:
    """The references to functions among a node's attributes."""
    values = node.attr.values()
    return [f for value in values for f in (*value.list.func, value.func) if f.name]
