"""Strings in the state. What a call formatted from its values, the next can read only as code points."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from anabranch.capture.flow import abstract
from anabranch.capture.flow.abstract import AbstractValue, Unifier
from anabranch.capture.interpreter.values import Text
from anabranch.ir import INT, ListType
from anabranch.ir.interface.patterns import SPELT

ANY_STRING = abstract.Parts((Text, SPELT), (abstract.Leaf(ListType(INT)),))


def _is_formatted(shape: AbstractValue) -> bool:
    kind: Any = getattr(shape, "kind", None)
    return type(kind) is tuple and kind[0] is Text and kind[1] != SPELT


def readable(shape: AbstractValue) -> AbstractValue:
    """With any string as an alternative, wherever it has a formatted one."""

    def inside(option: AbstractValue) -> AbstractValue:
        if isinstance(option, abstract.Parts):
            return replace(option, parts=tuple(map(readable, option.parts)))
        return abstract.Many(readable(option.item)) if isinstance(option, abstract.Many) else option

    if not any(map(_is_formatted, abstract.walk(shape))):
        return shape
    options = abstract.alternatives(shape)
    return Unifier(len(options))(*map(inside, options), ANY_STRING if any(map(_is_formatted, options)) else None)


def as_read(value: AbstractValue) -> AbstractValue:
    """The description of a value that a call begins with, which is never a formatted string."""
    if isinstance(value, abstract.Parts):
        return replace(value, parts=tuple(map(as_read, value.parts)))
    if not isinstance(value, abstract.OneOf):
        return value
    kept = [pair for pair in zip(value.options, value.conditions, strict=True) if not _is_formatted(pair[0])]
    return abstract.OneOf(tuple(as_read(option) for option, _ in kept), tuple(when for _, when in kept))
