"""Makes a graph's random ops draw from a seed, so that a function and its pullback draw the same numbers.

    y = RandomUniform(shape)  ->  y = StatelessRandomUniform(shape, mix(seed, "the node's name"))

Every function on the way to such an op gets the seed as its last argument, and a loop mixes it again at each trip. A
node has the same name under a gradient tape as without, so it gets the same seed.
"""

import functools
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from hlocall._errors import UnsupportedError
from hlocall._tensorflow.graphs import Graph, callees

SEED = tf.TensorSpec([2], tf.int32)

# The stateless form of each random op, and the place of the seed among its inputs.
_STATELESS = {
    "Multinomial": ("StatelessMultinomial", 2),
    "RandomStandardNormal": ("StatelessRandomNormal", 1),
    "RandomUniform": ("StatelessRandomUniform", 1),
    "RandomUniformInt": ("StatelessRandomUniformInt", 1),
    "TruncatedNormal": ("StatelessTruncatedNormal", 1),
}
_UNSEEDABLE = {"ParameterizedTruncatedNormal", "RandomGamma", "RandomPoissonV2", "RandomShuffle"}
_ARGUMENT = "hlocall_seed"
_MULTIPLIER = 1664525  # It is odd, so that mixing loses nothing.


def thread_seed(graph: Graph, position: int) -> bool:
    """Edit the graph, whose argument at `position` is the seed. The result is whether the graph draws."""

    @functools.cache
    def draws(name: str) -> bool:
        return any(map(is_drawing, graph.functions[name].node_def))

    def is_drawing(node: Any) -> bool:
        if node.op in _UNSEEDABLE:
            raise UnsupportedError(
                f"{node.op} ({node.name}) draws from a hidden state, which rng cannot replace. Use its counterpart in "
                "keras.random, or a tf.random.Generator."
            )
        return node.op in _STATELESS or any(draws(callee.name) for callee in callees(node))

    @functools.cache
    def edit(name: str, is_loop_body: bool = False) -> None:
        function = graph.functions[name]
        if function is graph.main:
            seed = function.signature.input_arg[position].name
        else:
            seed = function.signature.input_arg.add(name=_ARGUMENT, type=tf.int32.as_datatype_enum).name
            function.attr.pop("_input_shapes", None)
        if is_loop_body:
            function.signature.output_arg.add(name=f"next_{_ARGUMENT}", type=tf.int32.as_datatype_enum)
            function.ret[f"next_{_ARGUMENT}"] = _mixed(function, seed, "next_trip")
        for node in drawing[name]:
            _pass_seed(node, _mixed(function, seed, node.name))
            for callee in callees(node):
                edit(callee.name, "body" in node.attr and callee.name == node.attr["body"].func.name)

    if not draws(graph.main.signature.name):
        return False
    drawing = {name: list(filter(is_drawing, function.node_def)) for name, function in graph.functions.items()}
    edit(graph.main.signature.name)
    return True


def _pass_seed(node: Any, seed: str) -> None:
    int32, place = tf.int32.as_datatype_enum, sum(not name.startswith("^") for name in node.input)
    node.attr.pop("_output_shapes", None)
    node.ClearField("experimental_type")
    if node.op in _STATELESS:
        node.op, place = _STATELESS[node.op]
        for key in "seed", "seed2":
            node.attr.pop(key, None)
        node.attr["Tseed"].type = int32
        if "Tout" in node.attr:
            node.attr["dtype"].type = node.attr.pop("Tout").type
    elif "body" in node.attr:
        node.attr["T"].list.type.append(int32)
        node.attr["output_shapes"].list.shape.append(SEED.shape.as_proto())
    else:
        node.attr["Tin"].list.type.append(int32)
    node.input.insert(place, seed)


def _mixed(function: Any, seed: str, site: str) -> str:
    """Add nodes for `seed * _MULTIPLIER + hash(site)`, and give the name of their result."""

    def add(name: str, op: str, *inputs: str) -> Any:
        node = function.node_def.add(name=f"{_ARGUMENT}_of/{site}/{name}", op=op, input=inputs)
        node.attr["T" if inputs else "dtype"].type = tf.int32.as_datatype_enum
        return node

    for name, op, number in ("times", "Mul", _MULTIPLIER), ("plus", "AddV2", zlib.crc32(site.encode()) >> 1):
        constant = add(f"{name}_constant", "Const")
        constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.int32(number)))
        seed = f"{add(name, op, seed, f'{constant.name}:output:0').name}:z:0"
    return seed


def seed_state(seed: tf.Tensor, variable: tf.Variable, number: int) -> tf.Tensor:
    """A state for a generator that keeps its own in a variable. Each `number` gives another state."""
    size = variable.shape.num_elements()
    salts = np.random.default_rng(number).integers(2**31, size=size, dtype=np.int32)
    words = tf.bitwise.bitwise_xor(tf.gather(seed, np.arange(size) % 2), salts)
    return tf.reshape(tf.cast(words, variable.dtype), variable.shape)
