"""`json.dumps` of run-time numbers. Like other text, the result is made when it is printed, kept or returned."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.interpreter import constants
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import MISSING, Text
from anabranch.capture.world import patterns
from anabranch.ir import ListType, TensorType, Type, Value
from anabranch.ir.interface import patterns as p

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_OPTIONS = {"indent", "separators", "sort_keys", "ensure_ascii"}


def _holds_tensors(type_: Type) -> bool:
    return _holds_tensors(type_.item) if isinstance(type_, ListType) else isinstance(type_, TensorType)


def _is_json(pattern: p.Pattern, leaves: Sequence[Value]) -> bool:
    match pattern:
        case p.Leaf(index):
            return not _holds_tensors(leaves[index].type)
        case p.Const(value):
            return value is None or value is MISSING or isinstance(value, (str, int, float))
        case p.Object(cls) if cls.base == "float64" or not issubclass(cls.base_class, (dict, list, tuple)):
            return cls.base == "float64"
        case p.Object(_, items):
            return all(_is_json(item, leaves) for item in items)
        case p.Text() | p.Formatted():
            return True
    return all(_is_json(part, leaves) for part in p.children(pattern))


@builtin(json.dumps)
def _dumps(m: Machine, obj: Any, **options: Any) -> Any:
    if m.plan.portable or not options.keys() <= _OPTIONS:
        return DECLINED
    known = {name: constants.known(m, option, f"`{name}` of `json.dumps`") for name, option in options.items()}
    pattern, leaves = patterns.of_value(m, obj)
    if not leaves:
        return DECLINED
    m.spelt += [x for x in leaves if x.is_scalar]  # If the program looks into the text, these are pinned.
    if not _is_json(pattern, leaves):
        raise Refusal(
            "`json.dumps` may be given a tensor, or another object that JSON lacks", "use `.item()` or `.tolist()`"
        )
    given = p.Object(p.ClassRef.of(tuple), (pattern, p.Const(tuple(known.items()))))
    return Text(*leaves, label=p.Formatted(given, "json"))
