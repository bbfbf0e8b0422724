"""Looking into strings that are made at run time. One that holds only ints can be spelt out, as its code points.

A spelt string is a `Text` whose one leaf is that list. All such strings have one shape, so a loop can build one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anabranch.capture import intrinsics, prelude
from anabranch.capture.builtins import lists, numbers
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.flow import abstract
from anabranch.capture.interpreter import calls, constants
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import ITEMS, Choice, Rows, Text, class_of
from anabranch.ir import INT, Type, Value, as_value, ops, types
from anabranch.ir.interface import patterns as p

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_INT_SPEC = re.compile(r"(#?)(0?)([1-9]\d*|)([dbox]?)")
_BASES = {"": 10, "d": 10, "b": 2, "o": 8, "x": 16}


def is_spellable(pattern: p.Pattern, leaves: Sequence[Type]) -> bool:
    match pattern:
        case p.Const(value):
            return isinstance(value, str)
        case p.Text(parts) | p.Choice(_, parts):
            return all(is_spellable(part, leaves) for part in parts)
        case p.Formatted(p.Repeated(p.Formatted(p.Leaf(), "", "c")), "j", ""):
            return True
        case p.Formatted(p.Leaf(index), conversion, spec) if types.erase(leaves[index]) == INT:
            return not spec if conversion else spec == "c" or bool(_INT_SPEC.fullmatch(spec))
    return not p.leaves(pattern)


def _spell(m: Machine, pattern: Any, leaves: Sequence[Any]) -> Any:
    if not any(isinstance(leaves[index], Value) for index in p.leaves(pattern)):
        is_fixed = all(constants.is_frozen(x.value) for x in p.walk(pattern) if isinstance(x, p.Const))
        spelt = p.build(pattern, leaves) if is_fixed else m.outside.answer(p.build, pattern, leaves)
        return lists.new(m, map(ord, spelt))
    match pattern:
        case p.Text(parts):
            made = lists.new(m, ())
            for part in parts:
                calls.call(m, list.extend, (made, _spell(m, part, leaves)))
            return made
        case p.Choice(tag, options):
            chosen = next((x for at, x in enumerate(options[:-1]) if m.decide(leaves[tag].eq(at))), options[-1])
            return _spell(m, chosen, leaves)
    leaf = leaves[p.leaves(pattern)[0]]
    if pattern.conversion == "j":
        return m.heap.new(list, {ITEMS: Rows(abstract.Leaf(INT), (leaf,))})
    if pattern.spec == "c":
        return lists.new(m, [leaf])
    prefixed, zeros, width, kind = _INT_SPEC.fullmatch(pattern.spec).groups()  # type: ignore[union-attr]
    return calls.call(m, prelude.strings.digits, (leaf, _BASES[kind], bool(prefixed), int(width or 0), bool(zeros)))


def can_spell(value: Any) -> bool:
    if type(value) is not Text:
        return True
    is_mixed = any(type(part) is Choice for part in value.parts)  # Such as an int or a float.
    return not is_mixed and is_spellable(value.label, [as_value(part).type for part in value.parts])


def numbered(value: Text) -> tuple[Value, re.Pattern[str]] | None:
    """For a string such as `f"layer_{i}"`: its int, and what finds that in an equal string."""
    parts = value.label.parts if isinstance(value.label, p.Text) else (value.label,)
    is_int = len(value.parts) == 1 and type(number := value.parts[0]) is Value and types.erase(number.type) == INT
    fixed = [part.value if isinstance(part, p.Const) and type(part.value) is str else None for part in parts]
    if not is_int or fixed.count(None) != 1 or parts[fixed.index(None)] != p.Formatted(p.Leaf(0)):
        return None
    return number, re.compile("".join("(0|-?[1-9][0-9]{0,18})" if x is None else re.escape(x) for x in fixed))


@builtin(intrinsics.code_points)
def code_points(m: Machine, value: Any) -> Any:
    value = m.concrete(value)
    if isinstance(value, str):
        return lists.new(m, map(ord, value))
    if type(value) is not Text:
        m.throw(TypeError, f"must be str, not {class_of(value).__name__}")
    leaves = [m.concrete(part) for part in value.parts]
    m.spelt += [leaf for leaf in leaves if isinstance(leaf, Value) and leaf.is_scalar]
    if not can_spell(Text(*leaves, label=value.label)):
        raise Refusal("a string that holds run-time values other than ints is looked into", "use the numbers in it")
    return _spell(m, value.label, leaves)


@builtin(intrinsics.string_of)
def _string_of(m: Machine, codes: Any) -> Text:
    found = lists.contents(m, m.concrete(codes))
    if isinstance(found, Rows):
        return Text(found.columns[0], label=p.SPELT)
    return Text(ops.list_new(*map(as_value, found.parts), item=INT), label=p.SPELT)


@builtin(intrinsics.character)
def _character(m: Machine, code: Any) -> Any:
    code = ops.known(m.concrete(code))
    m.spelt += [code] * isinstance(code, Value)
    return Text(code, label=p.CHARACTER) if isinstance(code, Value) else chr(code)


def _in_base(spec: str) -> Any:
    def model(m: Machine, number: Any) -> Any:
        number = numbers.index(m, number)
        m.spelt += [number] * isinstance(number, Value)
        return Text(number, label=p.Formatted(p.Leaf(0), "", spec))

    return model


for _function, _spec in ((bin, "#b"), (oct, "#o"), (hex, "#x")):
    builtin(_function)(_in_base(_spec))


def grown(m: Machine, value: Any) -> Any:
    """A string that was just joined from others. If it may grow with each iteration of a loop, it is spelt out."""
    if not m.loops and not any(activation.graph for activation in m.activations):
        return value
    m.grows_strings = True
    if not m.plan.spells_strings or not can_spell(value):
        return value
    return calls.call(m, intrinsics.string_of, (calls.call(m, intrinsics.code_points, (value,)),))
