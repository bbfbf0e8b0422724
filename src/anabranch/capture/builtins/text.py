"""Strings that hold run-time values. They are built only when they are printed, raised or returned."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import re
import string
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture import prelude
from anabranch.capture.builtins import lists, strings
from anabranch.capture.builtins.registry import DECLINED, builtin, pure
from anabranch.capture.flow import iteration
from anabranch.capture.interpreter import attributes, authorship, calls, constants, operators
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    CHAIN,
    MISSING,
    Array,
    Choice,
    Closure,
    OpenTuple,
    Rows,
    Text,
    class_of,
    is_tensor,
)
from anabranch.capture.pytorch import printing
from anabranch.capture.pytorch.identity import is_new_object
from anabranch.capture.world import patterns
from anabranch.ir import Value, ops
from anabranch.ir.interface import ndarrays
from anabranch.ir.interface import patterns as p

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

pure(repr, ascii, format, chr, ord, hex, bin, oct)
MAX_GROWN_VALUES = 512
_PERCENT = re.compile(r"%(?:\((\w+)\))?([-+0 #]*)(\d*)(\.\d+)?([sdirafFeEgGx%])")


def _is_left_to_python(value: Any) -> bool:
    """Whether Python can make the text of a library's object later, when the text is used."""
    package = class_of(value).__module__
    if isinstance(value, (torch.optim.Optimizer, collections.UserDict, collections.UserList, collections.ChainMap)):
        return False
    is_library = package.partition(".")[0] in ("builtins", "torch", "collections", "enum")
    return is_library and not package.startswith("torch.distributions")


def _own_method(m: Machine, value: Any, conversion: str, spec: str) -> tuple[Any, ...] | None:
    """The method that makes this text, if capture is to interpret it, and its arguments."""
    cls = class_of(value)
    if isinstance(value, (Value, type)) or _is_left_to_python(value):
        return None
    names = ["__format__", "__str__", "__repr__"][{"": 0, "s": 1}.get(conversion, 2) :]
    for name in names:
        method = attributes.lookup(m, cls, name)
        if isinstance(method, (types.FunctionType, Closure)):
            generated = name == "__repr__" and p.has_generated_text(cls)
            return None if generated else (method, value, spec) if name == "__format__" else (method, value)
        if getattr(method, "__objclass__", None) is not object:
            return None
    return None


def _has_own_text(member: enum.Enum, conversion: str) -> bool:
    names = {"": ("__format__", "__str__"), "s": ("__str__",)}.get(conversion, ("__repr__",))
    return any(authorship.defines(member, name) for name in names)


def _sample(value: Any, conversion: str) -> Any:
    """A real object that takes the same formats as this value, or MISSING."""
    cls = class_of(value)
    if conversion or cls in (str, int, float, bool):
        return "" if conversion else cls()
    if is_tensor(value):
        return torch.zeros([1] * value.rank, dtype=torchlib.to_torch_dtype(value.dtype), device="cpu")
    if type(value) is Array and is_tensor(own := value.parts[0]):
        return np.zeros([1] * own.rank, own.dtype.numpy)[()]
    return cls() if cls in (list, tuple, dict, set) else MISSING


def _shows_its_contents(m: Machine, value: Any) -> bool:
    """Whether the text must be made of what the object holds now. Any other object is asked when the text is used."""
    if patterns.is_data(m, value):
        return True
    if isinstance(value, torch.nn.Module):
        return any(map(m.boundary.is_changed, value.modules()))
    is_record = dataclasses.is_dataclass(type(value)) or isinstance(value, (types.SimpleNamespace, BaseException))
    return is_record and not type(value).__module__.startswith("anabranch.")


def _by_items(m: Machine, value: Any) -> Any:
    """The `repr` of a container, with that of each item interpreted. MISSING if that is left to Python after all."""
    cls, start, location = class_of(value), m.checkpoint(), m.location
    is_record = dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    if cls not in (list, tuple, dict) and not (is_record and p.has_generated_text(cls)):
        return MISSING
    try:
        return calls.call(m, prelude.strings.shown, (value,))
    except Refusal:
        m.restore(start)
        m.location = location
        return MISSING


def _is_made(m: Machine, x: Value) -> bool:
    """Whether an operation made this tensor, so that it is no parameter, whose text is not that of its number."""
    return is_new_object(x) and x not in m.training.variables and x.device != "meta"


def formatted(m: Machine, value: Any, conversion: str = "", spec: Any = "") -> Any:
    """`f"{value!conversion:spec}"`."""
    value = m.refine(value)
    if type(spec) is not str:
        return m.operation(lambda: formatted(m, value, conversion, constants.known(m, spec, "a format")))
    if type(value) is Choice:
        return m.each(value, lambda option: formatted(m, option, conversion, spec))
    if class_of(value) is str and conversion in ("", "s") and not spec:
        return value
    if is_tensor(value) and not (conversion or value.rank) and value.dtype.is_integer and _is_made(m, value):
        value = ops.item(value)  # So that the text can be a key, as in `layers[f"expert_{choice}"]`.
    if not (isinstance(value, enum.Enum) and _has_own_text(value, conversion)):
        found = constants.compute(m, lambda x: format(p.CONVERSIONS[conversion](x), spec), (value,), {})
        if found is not MISSING:
            return found
    if own := _own_method(m, value, conversion, spec):
        made = calls.call(m, own[0], own[1:])
        return made if len(own) == 3 else formatted(m, made, "", spec)
    if spec and (sample := _sample(value, conversion)) is not MISSING:
        constants.compute(m, functools.partial(format, sample), (spec,), {})  # A wrong format fails here, as in eager.
    pattern, leaves = patterns.of_value(m, value, functools.partial(_shows_its_contents, m), hidden=CHAIN)
    if with_own_text := list(filter(p.has_own_text, p.walk(pattern))):
        if (made := _by_items(m, value)) is not MISSING:
            return formatted(m, made, "", spec)
        m.shown_later.update(dict.fromkeys(map(p.class_of, with_own_text), m.location))
    arrays = {
        at
        for part in p.walk(pattern)
        if isinstance(part, p.Object) and part.cls.base in ndarrays.BASES
        for at in p.leaves(part)
    }
    printed = [
        p.Leaf(at) if at in arrays or (spec and is_tensor(value)) else printing.as_printed(m, at, leaves)
        for at in range(len(leaves))
    ]
    pattern = patterns.substitute(pattern, printed)
    # The text shows a tensor as it is now, whatever is written to it before the text is used.
    leaves = [ops.clone(leaf) if is_tensor(leaf) else leaf for leaf in leaves]
    return Text(*leaves, label=p.Formatted(pattern, conversion, spec))


def _note_length(m: Machine, count: int) -> None:
    """The values in a string may double with each pass over a loop."""
    longest, passes = m.longest_texts.setdefault(id(m.location), {}), tuple(loop.passes for loop in m.loops)
    earlier = [length for other, length in longest.items() if other != passes]
    longest[passes] = max(longest.get(passes, 0), count)
    if earlier and count > max(MAX_GROWN_VALUES, *earlier):
        m.grows_strings = True
        raise Refusal("a string keeps growing in this loop", "collect its parts in a list, and join them")


def joined(m: Machine, pieces: Sequence[Any]) -> Any:
    if all(type(piece) is str for piece in pieces):
        return "".join(pieces)
    whole, leaves = patterns.of_value(m, tuple(pieces))
    if m.loops:
        _note_length(m, len(leaves))
    return Text(*leaves, label=p.Text(whole.items))  # type: ignore[union-attr]


def is_never_empty(value: Text) -> bool:
    if isinstance(value.label, p.Formatted):
        return value.label.conversion != "j" and not isinstance(value.label.value, (p.Formatted, p.Text))
    return any(isinstance(x, p.Const) and x.value for x in p.children(value.label))


def percent(m: Machine, template: str, values: Any) -> Any:
    """`template % values`."""
    values = lists.static_items(m, values) if type(values) is OpenTuple else values
    found = constants.compute(m, str.__mod__, (template, values), {})
    if found is not MISSING:
        return found
    pending, pieces, end = list(values) if isinstance(values, tuple) else [values], [], 0
    for match in _PERCENT.finditer(template):
        name, flags, width, precision, kind = match.groups("")
        pieces.append(template[end : match.start()])
        end = match.end()
        if kind == "%":
            pieces.append("%")
            continue
        if not name and not pending:
            m.throw(TypeError, "not enough arguments for format string")
        value = operators.get_item(m, values, name) if name else pending.pop(0)
        align = "<" if "-" in flags else ">" if width and (kind in "sra" or "0" not in flags) else ""
        if kind in "sra":
            pieces.append(formatted(m, value, kind, align + width + precision))
        else:
            number = calls.call(m, int if kind in "dix" else float, (value,))
            signs = "".join(flag for flag in "+ #0" if flag in flags and not (flag == "0" and align))
            pieces.append(formatted(m, number, "", align + signs + width + precision + kind.replace("i", "d")))
    if pending and isinstance(values, tuple):
        m.throw(TypeError, "not all arguments converted during string formatting")
    return joined(m, [*pieces, template[end:]])


def is_operation(name: str, left: Any, right: Any) -> bool:
    """Whether this operator makes a string of these operands."""
    classes = {class_of(left), class_of(right)}
    return {"add": classes == {str}, "mod": type(left) is str, "mul": classes == {str, int}}.get(name, False)


def binary(m: Machine, name: str, left: Any, right: Any) -> Any:
    if name == "add" and class_of(left) is class_of(right):
        return strings.grown(m, joined(m, [left, right]))
    if name == "mod" and type(left) is str:
        return percent(m, left, right)
    if name == "mul" and {class_of(left), class_of(right)} == {str, int}:
        piece, count = (left, right) if class_of(left) is str else (right, left)
        if isinstance(count, Value) and strings.can_spell(piece):
            m.spelt.append(count)
            return calls.call(m, prelude.strings.repeated, (piece, count))
        return joined(m, [piece] * constants.known(m, count, "how often a string is repeated"))
    return NotImplemented


@builtin(str)
def _str(m: Machine, value: Any) -> Any:
    value = m.concrete(value)
    if isinstance(value, BaseException) and not _own_method(m, value, "s", "") and not isinstance(value, KeyError):
        args = m.concrete(attributes.get(m, value, "args"))
        if len(args) == 1:
            return formatted(m, args[0], "s")
    return formatted(m, value, "s")


builtin(repr)(lambda m, value: formatted(m, value, "r"))
builtin(format)(lambda m, value, spec="": formatted(m, value, "", spec))


@builtin(str.join)
def _join(m: Machine, separator: Any, values: Any) -> Any:
    collected = calls.call(m, list, (values,))
    found = lists.contents(m, collected)
    if isinstance(found, Rows):
        pattern, leaves = patterns.of_value(m, calls.call(m, prelude.strings.separated, (separator, collected)))
        items = [getattr(leaf.type, "item", leaf.type) for leaf in leaves]
        if isinstance(pattern, p.Repeated) and strings.is_spellable(pattern.item, items):
            return calls.call(m, prelude.strings.concatenated, (separator, collected))
        return Text(*leaves, label=p.Formatted(pattern, "j"))
    pieces = m.concrete(iteration.as_tuple(m, collected))
    return joined(m, [part for piece in pieces for part in (separator, piece)][1:])


@builtin(str.format)
def _format(m: Machine, template: Any, /, *args: Any, **named: Any) -> Any:
    if type(template) is not str:
        return DECLINED
    pieces, position = [], 0
    for literal, field, spec, conversion in string.Formatter().parse(template):
        pieces.append(literal)
        if field is None:
            continue
        if not re.fullmatch(r"[\w.]*", field) or "{" in (spec or ""):
            return DECLINED
        first, *names = field.split(".")
        value = named[first] if first.isidentifier() else args[int(first or position)]
        position += not first
        for name in names:
            value = attributes.get(m, value, name)
        pieces.append(formatted(m, value, conversion or "", spec or ""))
    return joined(m, pieces)
