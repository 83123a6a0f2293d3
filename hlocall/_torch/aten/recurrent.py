"""LSTM, GRU and plain recurrent layers, each direction of each layer as one scan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from hlocall._torch.aten.activations import relu
from hlocall._torch.aten.arrays import concatenate, reshape
from hlocall._torch.aten.draws import dropout
from hlocall._torch.aten.dtypes import convert, widened
from hlocall._torch.aten.products import contract
from hlocall._torch.aten.registry import Out, rule

# A cell takes what the input and the hidden state add to the gates, and the state. It gives the new state.
Cell = Callable[..., list[Array]]


def _lstm(from_input: Array, from_hidden: Array, hidden: Array, memory: Array) -> list[Array]:
    takes, keeps, candidate, shows = jnp.split(from_input + from_hidden, 4, -1)
    memory = lax.logistic(keeps) * memory + lax.logistic(takes) * lax.tanh(candidate)
    return [lax.logistic(shows) * lax.tanh(memory), memory]


def _gru(from_input: Array, from_hidden: Array, hidden: Array) -> list[Array]:
    inputs, hiddens = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    resets, keeps = (lax.logistic(inputs[i] + hiddens[i]) for i in (0, 1))
    candidate = lax.tanh(inputs[2] + resets * hiddens[2])
    return [candidate + keeps * (hidden - candidate)]


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, hidden: [lax.tanh(from_input + from_hidden)],
    "rnn_relu": lambda from_input, from_hidden, hidden: [relu(hidden, from_input + from_hidden)],
}


def _direction(
    cell: Cell, x: Array, state: list[Array], weights: Sequence[Array], has_bias: bool, is_reverse: bool
) -> Any:
    """The last state, and the hidden state at each step. An LSTM's last weight may project its hidden state."""
    biases, projections = (weights[2:4], weights[4:]) if has_bias else ((), weights[2:])

    def gates(x: Array, i: int) -> Array:
        return (
            widened(contract(x, weights[i], -1)) + widened(biases[i])
            if biases
            else widened(contract(x, weights[i], -1))
        )

    def step(state: list[Array], from_input: Array) -> tuple[list[Array], Array]:
        state = [convert(part, x.dtype) for part in cell(from_input, gates(state[0], 1), *map(widened, state))]
        state[0] = contract(state[0], projections[0], -1) if projections else state[0]
        return state, state[0]

    return lax.scan(step, state, gates(x, 0), reverse=is_reverse)


@rule("hlocall_aten::recurrent")
def recurrent(out: list[Out], kind: str, x: Array, first: Any, weights: Sequence[Array], *options: Any) -> list[Array]:
    has_bias, layers, rate, is_training, is_bidirectional, is_batch_first = options
    x, directions, last = jnp.swapaxes(x, 0, 1) if is_batch_first else x, 1 + is_bidirectional, []
    first, count = first if isinstance(first, Sequence) else [first], len(weights) // (layers * directions)
    for layer in range(layers):
        if layer and rate and is_training:
            x = convert(dropout(out, x, rate, True)[0], x.dtype)
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            state = [reshape(part[i], (x.shape[1], part.shape[2])) for part in first]
            own = weights[i * count : (i + 1) * count]
            state, hidden = _direction(CELLS[kind], x, state, own, has_bias, i % directions == 1)
            last.append(state)
            outputs.append(hidden)
        x = concatenate(outputs, -1)
    return [jnp.swapaxes(x, 0, 1) if is_batch_first else x, *map(jnp.stack, zip(*last, strict=True))]


for _kind in CELLS:
    rule(f"{_kind}.input")(functools.partial(lambda kind, out, *args: recurrent(out, kind, *args), _kind))
