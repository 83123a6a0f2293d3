"""A model as two graphs: one for its outputs, and one for its outputs and their gradients.

The model's *flat parameters* are its trainable variables, its other variables, its input arrays and, if it draws random
numbers, the data of a key. The graphs run on copies of the variables, so the model's own are never written.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hlocall._importing import Cotangent, Outcome
from hlocall._module.interface import KEY_PATH
from hlocall._tensorflow.draws import SEED, seed_state, thread_seed
from hlocall._tensorflow.examples import Example
from hlocall._tensorflow.graphs import Graph
from hlocall._tensorflow.models import Model, variables_of

KEY = np.array([1, 2], np.uint32)


def is_floating(x: Any) -> bool:
    dtype = tf.as_dtype(x.dtype)
    return dtype.is_floating or dtype.is_complex


class Traced:
    def __init__(self, model: Model, example: Example) -> None:
        self.example, self.is_saved = example, model.is_saved
        self.specs = [tf.TensorSpec(x.shape, x.dtype) for x in example.arrays.values()]
        self.value = Graph(self._value, [*self.specs, SEED])
        found = variables_of(model, self.value.variables)
        self.variables = sorted((v for v in found if not v.is_seed), key=lambda v: not v.is_trainable)
        captured = set(map(id, self.value.captures))
        self.seeds = [v.variable for v in found if v.is_seed and id(v.variable.handle) in captured]
        self.draws = thread_seed(self.value, len(self.specs)) or bool(self.seeds)
        originals = [*(v.variable for v in self.variables), *self.seeds]
        self.copies = [tf.Variable(v.read_value()) for v in originals]
        self.stand_ins = {id(v.handle): copy for v, copy in zip(originals, self.copies, strict=True)}
        self.paths: list[Any] = [("params" if v.is_trainable else "buffers", (v.name,)) for v in self.variables]
        self.paths += [*example.arrays, *[KEY_PATH] * self.draws]
        self.arrays = [np.asarray(copy.numpy()) for copy in self.copies[: len(self.variables)]]
        self.arrays += [*example.arrays.values(), *[KEY] * self.draws]
        self.floating_outputs = [i for i, y in enumerate(self.value.outputs) if is_floating(y)]
        self.joint = self.value  # Until `trace_gradient`.
        self.covered: list[int] = []  # The flat parameters that `joint` differentiates,
        self.reached: list[int] = []  # and those among them on which an output depends.

    def _value(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        outputs, self.template = self.example.call(tensors[:-1])
        return outputs

    def trace_gradient(self, of_inputs: bool = True) -> Graph:
        """From the inputs, the seed and the floating outputs' cotangents to the outputs and the gradients."""
        count = len(self.specs)

        def joint(*tensors: tf.Tensor) -> list[tf.Tensor]:
            flat = enumerate([*(v.variable for v in self.variables), *tensors[: count * of_inputs]])
            sources = {i: x for i, x in flat if is_floating(x)}
            with tf.GradientTape() as tape:
                tape.watch(list(sources.values()))
                outputs = self.example.call(tensors[:count])[0]
            # A complex gradient of TensorFlow's is the conjugate of JAX's.
            cotangents = list(map(tf.math.conj, tensors[count + 1 :]))
            targets = [outputs[i] for i in self.floating_outputs]
            gradients = tape.gradient(targets, sources, cotangents) if targets and sources else {}
            self.covered = list(sources)
            self.reached = sorted(i for i, gradient in gradients.items() if gradient is not None)
            return [*outputs, *(tf.math.conj(tf.convert_to_tensor(gradients[i])) for i in self.reached)]

        self.joint = Graph(
            joint, [*self.specs, SEED, *(self.value.outputs[i] for i in self.floating_outputs)], self.value
        )
        thread_seed(self.joint, count)
        return self.joint

    def cotangent_places(self, graph: Graph) -> list[int]:
        """The graph's cotangents among a pullback's parameters: the flat ones, and then one for every result."""
        return [] if graph is self.value else [len(self.paths) + i for i in self.floating_outputs]

    def runner(self, graph: Graph, jit_compile: bool) -> Any:
        """The graph as a `tf.function` of the copied variables, which takes a key's data for the seed."""
        count = len(self.specs)

        def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
            seed = tf.bitcast(tensors[count], tf.int32)
            for number, variable in enumerate(self.copies[len(self.variables) :]):
                variable.assign(seed_state(seed, variable, number))
            return graph.call([*tensors[:count], seed, *tensors[count + 1 :]], self.stand_ins)

        return tf.function(run, jit_compile=jit_compile, autograph=False)

    def outcome(
        self,
        runner: Any,
        shapes: dict[int, Any],
        updated: Sequence[int],
        arrays: Sequence[np.ndarray],
        cotangent: Cotangent,
    ) -> Outcome:
        """TensorFlow's side of the self-check. `shapes` are those of the outputs that take a cotangent, by index."""
        for copy, array in zip(self.copies[: len(self.variables)], arrays, strict=False):
            copy.assign(array)
        tensors = [*arrays[len(self.variables) :], *[KEY] * (not self.draws), *map(cotangent, shapes, shapes.values())]
        results = [np.asarray(y.numpy()) for y in runner(*map(tf.constant, tensors))]
        count = len(self.value.outputs)
        gradients = dict(zip(self.reached, results[count:], strict=False))
        return Outcome([*results[:count], *(self.copies[i].numpy() for i in updated)], gradients)
