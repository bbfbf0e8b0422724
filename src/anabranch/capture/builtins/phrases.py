"""Searching a string that holds run-time values for a fixed phrase, where those values cannot change the answer.

    "out of memory" in f"got {x.shape} and {x}"    ->    False

That is how a handler tells one error from another, and no graph can spell out a tensor.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from anabranch.capture.interpreter.values import Text
from anabranch.capture.pytorch.printing import Printed
from anabranch.ir import Value
from anabranch.ir.interface import patterns as p

_PLAIN_SPEC = re.compile(r"\d*,?(\.\d+)?[dfeg%]?")
_WORDS_OF_NUMBERS = ("torch", "Size", "inf", "nan", "True", "False")
_TWO_WORDS = re.compile(r"(?!r c)[A-Za-z] [A-Za-z]")  # The exception is for "Parameter containing".
Piece = str | Callable[[str], bool]  # Fixed text, or a test of whether some text may lie in the piece.


def _may_be_in_numbers(text: str) -> bool:
    return all(any(letters in word for word in _WORDS_OF_NUMBERS) for letters in re.findall("[A-Za-z]+", text))


def _may_be_in_tensors(text: str) -> bool:
    return not _TWO_WORDS.search(text)


def _is_numeric(part: p.Pattern) -> bool:
    """Whether it is made of numbers and tensors alone."""
    match part:
        case p.Const(value):
            return type(value) in (int, float, bool)
        case p.Repeated(item):
            return _is_numeric(item)
        case p.Object(cls, items) if cls.real in (tuple, list, torch.Size):
            return all(map(_is_numeric, items))
    return isinstance(part, p.Leaf) or (isinstance(part, p.Object) and part.cls.real is Printed)


def _pieces(pattern: p.Pattern, leaves: Sequence[Any]) -> Iterator[Piece]:
    match pattern:
        case p.Const(value) if type(value) is str:
            yield value
        case p.Text(parts):
            for part in parts:
                yield from _pieces(part, leaves)
        case p.Formatted(value, "" | "s" | "r", spec) if _PLAIN_SPEC.fullmatch(spec):
            yield _test_for(value, leaves)
        case _:
            yield lambda text: True


def _test_for(value: p.Pattern, leaves: Sequence[Any]) -> Callable[[str], bool]:
    if not _is_numeric(value):
        return lambda text: True
    shown = [leaves[at] for at in p.leaves(value)]
    are_numbers = all(isinstance(x, int | float) or (type(x) is Value and x.is_scalar) for x in shown)
    return _may_be_in_numbers if are_numbers else _may_be_in_tensors


def contains(text: Text, phrase: str) -> bool | None:
    """None if it may depend on the run."""
    pieces = list(_pieces(text.label, text.parts))
    matched = {0}  # How many characters of the phrase the text so far may end with.
    if any(isinstance(piece, str) and phrase in piece for piece in pieces):
        return True
    for piece in pieces:
        if isinstance(piece, str):
            for character in piece:
                matched = {0, *(at + 1 for at in matched if phrase[at] == character)}
                if len(phrase) in matched:
                    return None
        else:
            matched = {end for at in matched for end in range(at, len(phrase) + 1) if piece(phrase[at:end])}
            if len(phrase) in matched:
                return None
    return False
