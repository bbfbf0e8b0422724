"""The C that tells an exported program's model.c about its inputs, outputs and weights. See interface.h."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from anabranch.backends.native.render.types import integer, string
from anabranch.ir import DType


class Stored(NamedTuple):
    """A tensor or a number among the weights."""

    dtype: DType
    shape: Sequence[int]
    offset: int


def _fields(*fields: Any) -> str:
    """Of a structure. A tuple is a structure within it, and a list holds limits."""

    def one(x: Any) -> str:
        if isinstance(x, list):
            return _array("limit", (_fields(*limit) for limit in x))
        if isinstance(x, tuple):
            return f"{{{_fields(*x)}}}"
        return f"MODEL_{x.value.upper()}" if isinstance(x, DType) else string(x) if isinstance(x, str) else integer(x)

    return ", ".join(map(one, fields))


def _array(type_name: str, structures: Iterable[str]) -> str:
    """It ends in a spare entry, since C has no empty arrays."""
    return f"(const {type_name}[]){{{''.join(f'{{{each}}}, ' for each in structures)}{{0}}}}"


def _value(value: Stored | list[Any] | None) -> str:
    """The fields of a `model_value`."""
    if value is None:
        return "MODEL_NONE"
    if isinstance(value, list):
        return f"MODEL_LIST, 1, (const i64[]){{{len(value)}}}, {_array('model_value', map(_value, value))}"
    shape = f"(const i64[]){{{_fields(*value.shape, 0)}}}"
    return f"{_fields(value.dtype, len(value.shape))}, {shape}, (const void *){value.offset}"


def description(
    parameters: Sequence[Any], outputs: Sequence[Any], counts: Sequence[int], constants: Sequence[int], weights: Any
) -> str:
    """The definition of `model_description`. Each argument has the fields of its structure, in their order."""
    lines = ['#include "interface.h"', "", "static const parameter parameters[] = {"]
    lines += [f"    {{{_fields(*fields)}, {{{_value(first)}}}}}," for *fields, first in parameters]
    lines += ["    {{0}},", "};", "", "static const output outputs[] = {"]
    lines += [f"    {{{_fields(*fields)}}}," for fields in outputs]
    lines += ["    {{0}},", "};", "", f"static const i64 constants[] = {{{_fields(*constants, 0)}}};", ""]
    lines += ["const description model_description = {", f"    parameters, outputs, {_fields(*counts)}, constants,"]
    return "\n".join([*lines, f"    {_fields(*weights)},", "};", "", ""])


def comment(lines: Iterable[str]) -> str:
    """Lines that stay inside a comment, whatever names and strings they quote."""
    return "\n".join(" * " + re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", "_", line) for line in lines)
