"""Arithmetic on values that are a Python number on some paths and a tensor without axes on others.

Line searches and running minima are full of them. A branch for each pair of alternatives would make nine copies of an
operation, so it is emitted once for tensors and once for each kind of number, and conditions say which one counts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from anabranch.capture import prelude
from anabranch.capture.builtins import lists
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.flow import abstract, packing
from anabranch.capture.interpreter.values import MISSING, Rows, choose, is_number, is_tensor, options_of
from anabranch.ir import DType, Value, ops, structure

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_ARITHMETIC = ("add", "sub", "mul", "truediv")
_COMPARISONS = ("lt", "le", "gt", "ge")
Options = tuple[tuple[Any, Any], ...]


def _kind(value: Any) -> Any:
    if is_tensor(value):
        return value.type if value.rank == 0 and value.dtype in (DType.float32, DType.float64) else None
    is_small = type(value) is not int or abs(value) < 2**63
    return ops.kind_of(value) if is_number(value) and is_small and ops.kind_of(value) is not bool else None


def _first(options: Options, convert: Callable[[Any], Any], otherwise: Any = None) -> Any:
    """The converted alternative whose condition is true. Without `otherwise`, one of them is."""
    if not options or (len(options) == 1 and otherwise is None):
        return convert(options[0][1]) if options else otherwise
    (when, value), rest = options[0], options[1:]
    return structure.branch(when, lambda: [convert(value)], lambda: [_first(rest, convert, otherwise)])[0]


def combine(m: Machine, name: str, left: Any, right: Any, apply: Callable[[Any, Any], Any]) -> Any:
    """`apply(left, right)`, which takes plain values. MISSING if these are not such operands."""
    sides = [options_of(m.refine(x)) for x in (left, right)]
    if len(sides[0]) * len(sides[1]) < 3 or name not in (*_ARITHMETIC, *_COMPARISONS):
        return MISSING
    kinds = {_kind(x) for side in sides for _, x in side}
    if None in kinds or len(kinds - {int, float}) != 1:
        return MISSING
    model = next(x for side in sides for _, x in side if is_tensor(x))

    def among(side: Options, *wanted: type) -> Options:
        return tuple(option for option in side if _kind(option[1]) in wanted)

    def both_are(*wanted: type) -> Any:
        return ops.apply("and", *(packing.any_of([when for when, _ in among(side, *wanted)]) for side in sides))

    def as_tensor(x: Any) -> Any:
        return x if is_tensor(x) else ops.full(ops.apply("float", x), dtype=model.dtype, device=model.device)

    def on_numbers(when: Any, kind: type) -> Any:
        """Where `when` is false the operands are ones, on which nothing fails."""
        found = (_first(among(side, int, kind), lambda x: ops.apply(kind.__name__, x), kind(1)) for side in sides)
        return apply(*(ops.apply("where", when, x, kind(1)) for x in found))

    numbers = both_are(int, float)
    ints = name != "truediv" and both_are(int)
    floats = ops.apply("and", numbers, ops.apply("not", ints))
    results = [(when, on_numbers(when, kind)) for when, kind in ((ints, int), (floats, float)) if when is not False]
    if name in _COMPARISONS and len(results) == 2:
        results = [(numbers, ops.apply("where", ints, results[0][1], results[1][1]))]
    tensor = apply(*(_first(side, as_tensor) for side in sides))
    return choose([(ops.apply("not", numbers), tensor), *results])


@builtin(prelude.iterables._extreme)
def _extreme_of_list(m: Machine, name: str, beats: Any, values: Any, key: Any, default: Any) -> Any:
    """`min` and `max` of a list of run-time length. Only the place of the best item is carried by the loop."""
    if key is not None or default is not prelude.iterables.NOTHING or len(values) != 1:
        return DECLINED
    if not any(type(x) is list and lists.is_open(m, x) for _, x in options_of(m.refine(values[0]))):
        return DECLINED
    owner = m.concrete(values[0])
    rows = type(owner) is list and lists.contents(m, owner)
    if type(rows) is not Rows or not isinstance(rows.item, abstract.OneOf):
        return DECLINED
    if not all(isinstance(x, abstract.Leaf) and _kind(Value(x.type)) for x in rows.item.options):
        return DECLINED

    def score(place: Any) -> Any:
        item = packing.fill(rows.item, (ops.list_get(column, place) for column in rows.columns), True)
        options = options_of(packing.realise(m.heap, item))
        return _first(options, lambda x: ops.item(x) if is_tensor(x) else ops.apply("float", x))

    def step(place: Value, best: Value, record: Value) -> list[Any]:
        found = score(place)
        wins = place.eq(0) | (found < record if name == "min" else found > record)
        return [ops.apply("where", wins, place, best), ops.apply("where", wins, found, record)]

    count = ops.list_len(rows.columns[0])
    m.emit(lambda: structure.require(count > 0, ValueError, f"{name}() arg is an empty sequence"))
    return lists.get(m, owner, structure.count_up(count, [0, 0.0], step)[0])
