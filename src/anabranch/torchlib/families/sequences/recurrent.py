"""Recurrent cells, and the layers that run them over time as one loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.ir import Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import fixed, floats, is_tensor, items, require, same, same_shape
from anabranch.torchlib.context import only
from anabranch.torchlib.families import random
from anabranch.torchlib.families.products.matrices import linear
from anabranch.torchlib.families.sequences.packing import counts
from anabranch.torchlib.registry import define

# From the projections of the input and of the hidden state, and the states, to the next states.
Cell = Callable[[Value, Value, Sequence[Value]], list[Value]]


def _gates(x: Value, count: int, state: Value) -> list[Value]:
    width = state.size(1)
    require(same(x.size(1), count * width), "the weights do not match the size of the hidden state")
    return [b.narrow(x, 1, place * width, width) for place in range(count)]


def _lstm(seen: Value, held: Value, states: Sequence[Value]) -> list[Value]:
    admit, forget, content, show = _gates(seen + held, 4, states[1])
    memory = ops.sigmoid(forget) * states[1] + ops.sigmoid(admit) * ops.tanh(content)
    return [ops.sigmoid(show) * ops.tanh(memory), memory]


def _gru(seen: Value, held: Value, states: Sequence[Value]) -> list[Value]:
    first, second = _gates(seen, 3, states[0]), _gates(held, 3, states[0])
    reset, keep = ops.sigmoid(first[0] + second[0]), ops.sigmoid(first[1] + second[1])
    new = ops.tanh(first[2] + reset * second[2])
    return [(states[0] - new) * keep + new]


def _step(
    cell: Cell, seen: Value, states: Sequence[Value], weight: Value, bias: Any, projection: Any = None
) -> list[Value]:
    following = cell(seen, linear(states[0], weight, bias), states)
    following[0] = following[0] if projection is None else linear(following[0], projection)
    return [b.reshape(new, old.shape) for new, old in zip(following, states, strict=True)]


def _projected(cell: Cell, x: Value, w_ih: Value, b_ih: Any, b_hh: Any) -> tuple[Value, Any]:
    """The projection of all inputs at once, and the bias that is left for each step. Only a GRU gates its own."""
    if cell is _gru or b_hh is None or x.dtype.is_half:
        return linear(x, w_ih, b_ih), b_hh
    require(same_shape(b_ih.shape, b_hh.shape), "the two biases differ in size")
    return linear(x, w_ih, b_ih + b_hh), None


def _over_time(cell: Cell, x: Value, states: list[Value], weights: list[Any], backwards: bool) -> list[Value]:
    """The outputs of one layer in one direction, and its last states."""
    w_ih, w_hh, b_ih, b_hh, projection = weights
    steps, (seen, b_hh) = x.size(0), _projected(cell, x, w_ih, b_ih, b_hh)

    def body(done: Value, outputs: Value, *carried: Value) -> list[Value]:
        now = b.reshape(b.select(seen, 0, steps - 1 - done if backwards else done), [states[0].size(0), seen.size(2)])
        following = _step(cell, now, carried, w_hh, b_hh, projection)
        return [ops.list_append(outputs, following[0]), *following]

    outputs, *last = structure.count_up(steps, [ops.list_new(item=states[0].type), *states], body)
    stacked = b.reshape(ops.list_stack(outputs), [steps, *states[0].shape])
    return [ops.flip(stacked, axes=(0,)) if backwards else stacked, *last]


def _over_packed(
    batch_sizes: Value, cell: Cell, x: Value, states: list[Value], weights: list[Any], backwards: bool
) -> list[Value]:
    """Likewise for a packed sequence. Each step works on the first rows of the states."""
    w_ih, w_hh, b_ih, b_hh, projection = weights
    steps, ends = batch_sizes.size(0), ops.scan(batch_sizes, fn="sum", axis=0)
    seen, b_hh = _projected(cell, x, w_ih, b_ih, b_hh)

    def body(done: Value, outputs: Value, *carried: Value) -> list[Value]:
        now = steps - 1 - done if backwards else done
        count, end = (ops.item(b.select(each, 0, now)) for each in (batch_sizes, ends))
        active = [b.narrow(state, 0, 0, count) for state in carried]
        following = _step(cell, b.narrow(seen, 0, end - count, count), active, w_hh, b_hh, projection)
        pairs = zip(carried, following, strict=True)
        kept = (ops.update(old, new, 0, count, 1, axes=(0,), combine="set") for old, new in pairs)
        return [ops.update(outputs, following[0], end - count, count, 1, axes=(0,), combine="set"), *kept]

    return structure.count_up(steps, [b.filled(x, 0, [x.size(0), states[0].size(1)]), *states], body)


def _stack(
    run: Callable[..., list[Value]],
    x: Value,
    hx: Any,
    params: Any,
    has_biases: bool,
    num_layers: Any,
    dropout: Any,
    train: bool,
    bidirectional: bool,
) -> tuple[Value, ...]:
    """All layers and directions: the outputs of the last layer, and the last states of each."""
    initial, weights = [hx] if is_tensor(hx) else items(hx), items(params)
    floats(x, *initial, *weights)
    directions, count = 1 + bidirectional, fixed(num_layers)
    each, finals = len(weights) // (count * directions), []
    for layer in range(count):
        x = random.dropout(x, dropout, train) if layer else x
        runs = []
        for place in range(layer * directions, (layer + 1) * directions):
            own = weights[place * each : (place + 1) * each]
            own = [*own[:2], *(own[2:4] if has_biases else [None, None]), own[-1] if each % 2 else None]
            runs.append(run(x, [b.select(state, 0, place) for state in initial], own, place % directions == 1))
        x = b.concat([outputs for outputs, *_ in runs], x.rank - 1)
        finals += [last for _, *last in runs]
    return x, *(b.stack(states, 0) for states in zip(*finals, strict=True))


def _define(name: str, cell: Cell) -> None:
    @define(f"torch.{name}_cell")
    def one_step(x: Value, hx: Any, w_ih: Value, w_hh: Value, b_ih: Any = None, b_hh: Any = None) -> Any:
        states = [hx] if is_tensor(hx) else items(hx)
        floats(x, *states, w_ih, w_hh, b_ih, b_hh)
        only(all(each.rank == 2 for each in (x, *states)) and len(states) == 1 + (name == "lstm"))
        for state in states:
            require(same_shape(state.shape, [x.size(0), w_hh.size(1)]), "the hidden state has the wrong shape")
        states = [b.reshape(state, [states[0].size(0), w_hh.size(1)]) for state in states]
        seen = linear(b.reshape(x, [states[0].size(0), x.size(1)]), w_ih, b_ih)
        following = _step(cell, seen, states, w_hh, b_hh)
        return following[0] if is_tensor(hx) else tuple(following)

    @define(f"torch.{name}")
    def layers(x: Value, *rest: Any) -> tuple[Value, ...]:
        only(len(rest) == 8)
        if not isinstance(rest[2], bool):
            only(x.rank == 2 and x.device == "cpu")
            return _stack(functools.partial(_over_packed, counts(rest[0]), cell), x, *rest[1:])
        only(x.rank == 3)
        *settings, batch_first = rest
        x = b.swap(x, 0, 1) if batch_first else x
        require(x.size(0) > 0, "Expected sequence length to be larger than 0 in RNN")
        x, *finals = _stack(functools.partial(_over_time, cell), x, *settings)
        return b.swap(x, 0, 1) if batch_first else x, *finals


_define("lstm", _lstm)
_define("gru", _gru)
_define("rnn_tanh", lambda seen, held, states: [ops.tanh(seen + held)])
_define("rnn_relu", lambda seen, held, states: [ops.relu(seen + held)])
