"""From a traced graph to StableHLO, by TensorFlow's own compiler, which needs every size to be fixed."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hlocall._errors import UnsupportedError
from hlocall._tensorflow.graphs import Graph
from hlocall._tensorflow.tracing import KEY, Traced
from hlocall._tensorflow.wiring import ALIASES, Wiring, parse

# The cure for ops that XLA lacks, by a regular expression for their names.
_OP_CURES = {
    "LookupTable|HashTable": "XLA has no hash tables. Look the keys up before the call, and import what follows.",
    "String|Regex": "XLA has no strings. Import the part of the model that works on numbers.",
    "PyFunc": "It calls back into Python. Write that part with TensorFlow's ops.",
    "": "Write that part with other ops, or do it before the call.",
}
_NO_KERNEL = re.compile(r"No registered '(\w+)' OpKernel")
_NO_BOUND = (
    "XLA cannot compile a While loop or a TensorArray with no bound on its length. Give tf.while_loop a "
    "maximum_iterations, or call tf.autograph.experimental.set_loop_options(maximum_iterations=...) in a Python loop."
)
_SIZE_FROM_DATA = "An array decides a size, which XLA must know. Give it as a Python number, which fixes it."


def lower(traced: Traced, graph: Graph, cotangents: Sequence[Any] = ()) -> tuple[Wiring, dict[int, int]]:
    """The graph's module, and for each flat parameter that it writes, the result which holds the new value.

    `cotangents` are `tf.TensorSpec`s, one for each floating output.
    """
    runner, specs = (
        traced.runner(graph, jit_compile=True),
        [*traced.specs, tf.TensorSpec(KEY.shape, KEY.dtype), *cotangents],
    )
    try:
        captures = runner.get_concrete_function(*specs).captured_inputs
        module = parse(runner.experimental_get_compiler_ir(*specs)(stage="stablehlo"))
    except (ValueError, tf.errors.OpError) as error:
        raise UnsupportedError(_explained(str(error), graph)) from error
    count = len(traced.variables)
    inputs = range(count, count + len(traced.specs))
    key: int | np.ndarray = len(traced.paths) - 1 if traced.draws else KEY
    # A generator's state is assigned before it is read.
    variables = {id(v.handle): i if i < count else np.zeros_like(v.numpy()) for i, v in enumerate(traced.copies)}
    if any(id(x) not in variables for x in captures):
        raise UnsupportedError("The model uses a resource that is not a plain tf.Variable, which XLA cannot compile.")
    operands = [*inputs, key, *traced.cotangent_places(graph), *(variables[id(x)] for x in captures)]
    wiring = Wiring(module, operands, list(range(len(graph.outputs))))
    if len(wiring.operand_types()) != len(operands):
        raise UnsupportedError(_SIZE_FROM_DATA)
    aliases: Any = module.operation.attributes[ALIASES] if ALIASES in module.operation.attributes else ()  # noqa: SIM401
    written = [(operands[x["alias"]["parameter_number"].value], next(iter(x["output_index"]), 0)) for x in aliases]
    return wiring, {i: result for i, result in written if isinstance(i, int)}


def _explained(message: str, graph: Graph) -> str:
    tables = {node.op for node in graph.nodes() if "LookupTable" in node.op}  # The compiler's message lacks these.
    if ops := sorted(tables.union(_NO_KERNEL.findall(message))):
        cure = next(cure for names, cure in _OP_CURES.items() if any(re.search(names, op) for op in ops))
        return f"XLA cannot compile {', '.join(ops)}. {cure}"
    if "fixed tensor list size" in message:
        return _NO_BOUND
    cause = _SIZE_FROM_DATA if "compile-time constant" in message else "XLA cannot compile the model."
    return f"{cause} TensorFlow says: {message.strip().splitlines()[0][:600]}"
