"""The methods of strings that are made at run time, on lists of code points."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

from anabranch.capture.builtins.registry import replaces
from anabranch.capture.intrinsics import character, code_points, refuse, require, string_of

ZERO, MINUS, PLUS, SPACE = map(ord, "0-+ ")
_PREFIXES = {2: "0b", 8: "0o", 16: "0x"}


def digits(number: int, base: int, prefixed: bool, width: int, zeros: bool) -> list[int]:
    """The code points of an int, as `format` writes it."""
    rest, backwards = abs(number), []
    while True:
        digit, rest = rest % base, rest // base
        backwards.append(ZERO + digit if base <= 10 or digit < 10 else ord("a") - 10 + digit)
        if rest == 0:
            break
    prefix = code_points(_PREFIXES.get(base, "") if prefixed else "")
    if zeros:
        backwards += [ZERO] * (width - len(backwards) - len(prefix) - (number < 0))
    backwards += prefix[::-1]
    if number < 0:
        backwards.append(MINUS)
    if width and not zeros:
        backwards += [SPACE] * (width - len(backwards))
    return backwards[::-1]


@replaces(int)
def _parse(text: Any, /, base: int = 10) -> int:
    if not isinstance(text, str):
        refuse("`int` with a base needs a string")
    require(2 <= base <= 36, "`int` of a string that is made at run time takes a base from 2 to 36")
    total, count, sign, place = 0, 0, 1, 0
    for code in code_points(text):
        letter = (code | 32) - ord("a")
        digit = code - ZERO if ZERO <= code <= ZERO + 9 else letter + 10 if 0 <= letter < 26 else 36
        if digit < base:
            total, count = total * base + digit, count + 1
        elif place == 0 and (code == MINUS or code == PLUS):
            sign = -1 if code == MINUS else 1
        elif count == 1 and total == 0 and place == count + (code_points(text)[0] != ZERO) and _is_prefix(code, base):
            count = 0
        else:
            require(SPACE < code < 128 and code != ord("_"), "`int` meets a space or the like in a run-time string")
            count = 0
            break
        place += 1
    if count == 0:
        raise ValueError(f"invalid literal for int() with base {base}: {text!r}")
    return sign * total


def _is_prefix(code: int, base: int) -> bool:
    return base in _PREFIXES and code | 32 == ord(_PREFIXES[base][1])


@replaces(ord)
def _ord(text: Any) -> int:
    if not isinstance(text, str) or len(text) != 1:
        raise TypeError("ord() expected a character")
    return code_points(text)[0]


@replaces(chr)
def _chr(code: Any) -> str:
    code = operator.index(code)
    if not 0 <= code < 0x110000:
        raise ValueError("chr() arg not in range(0x110000)")
    return character(code)


def characters(text: str) -> list[str]:
    return [character(code) for code in code_points(text)]


def concatenated(separator: str, pieces: Any) -> str:
    codes: list[int] = []
    for piece in separated(separator, pieces):
        codes += code_points(piece)
    return string_of(codes)


def separated(separator: str, pieces: Any) -> list[str]:
    found: list[str] = []
    for piece in pieces:
        if not isinstance(piece, str):
            raise TypeError("sequence item: expected str instance")
        if separator and found:
            found.append(separator)
        found.append(piece)
    return found


def repeated(text: str, count: int) -> str:
    return string_of(code_points(text) * count)


@replaces(str.__len__)
def _length(text: str) -> int:
    return len(code_points(text))


@replaces(str.__getitem__)
def _item(text: str, key: Any) -> str:
    codes = code_points(text)
    if isinstance(key, slice):
        return string_of(codes[key])
    if not -len(codes) <= key < len(codes):
        raise IndexError("string index out of range")
    return character(codes[key])


def _search(codes: list[int], wanted: list[int], start: int) -> int:
    for place in range(start, len(codes) - len(wanted) + 1):
        if codes[place : place + len(wanted)] == wanted:
            return place
    return -1


@replaces(str.find)
def find(text: str, part: str, /) -> int:
    return _search(code_points(text), code_points(part), 0)


@replaces(str.index)
def _index(text: str, part: str, /) -> int:
    if (place := find(text, part)) < 0:
        raise ValueError("substring not found")
    return place


def _places(codes: list[int], wanted: list[int]) -> list[int]:
    """Where the occurrences begin that do not overlap."""
    found, start = [], 0
    while (place := _search(codes, wanted, start)) >= 0:
        found.append(place)
        start = place + max(len(wanted), 1)
    return found


@replaces(str.count)
def _count(text: str, part: str, /) -> int:
    return len(_places(code_points(text), code_points(part)))


@replaces(str.replace)
def _replace(text: str, old: str, new: str, /) -> str:
    made: list[int] = []
    codes, start = code_points(text), 0
    for place in _places(codes, code_points(old)):
        made += codes[start:place] + code_points(new)
        start = place + len(old)
    return string_of(made + codes[start:])


@replaces(str.startswith)
def _starts_with(text: str, part: Any, /) -> bool:
    return any(text[: len(x)] == x for x in (part if isinstance(part, tuple) else (part,)))


@replaces(str.endswith)
def _ends_with(text: str, part: Any, /) -> bool:
    return any(text[max(len(text) - len(x), 0) :] == x for x in (part if isinstance(part, tuple) else (part,)))


@replaces(str.removeprefix)
def _without_prefix(text: str, part: str, /) -> str:
    return text[len(part) if _starts_with(text, part) else 0 :]


@replaces(str.rjust)
def _right_justified(text: str, width: int, fill: str = " ", /) -> str:
    codes = code_points(text)
    return string_of([ord(fill)] * (width - len(codes)) + codes)


@replaces(str.ljust)
def _left_justified(text: str, width: int, fill: str = " ", /) -> str:
    codes = code_points(text)
    return string_of(codes + [ord(fill)] * (width - len(codes)))


@replaces(str.zfill)
def _zero_filled(text: str, width: int, /) -> str:
    codes = code_points(text)
    sign = int(len(codes) > 0 and (codes[0] == MINUS or codes[0] == PLUS))
    return string_of(codes[:sign] + [ZERO] * (width - len(codes)) + codes[sign:])


def _ascii(text: str) -> list[int]:
    codes = code_points(text)
    for code in codes:
        require(code < 128, "the kind of a character that is not ASCII is asked at run time")
    return codes


def _stripped(text: str, unwanted: str | None, left: bool, right: bool) -> str:
    codes = _ascii(text) if unwanted is None else code_points(text)
    dropped = code_points(" \t\n\v\f\r\x1c\x1d\x1e\x1f" if unwanted is None else unwanted)
    start, stop = 0, len(codes)
    while left and start < stop and codes[start] in dropped:
        start += 1
    while right and start < stop and codes[stop - 1] in dropped:
        stop -= 1
    return string_of(codes[start:stop])


replaces(str.strip)(lambda text, unwanted=None, /: _stripped(text, unwanted, True, True))
replaces(str.lstrip)(lambda text, unwanted=None, /: _stripped(text, unwanted, True, False))
replaces(str.rstrip)(lambda text, unwanted=None, /: _stripped(text, unwanted, False, True))


@replaces(str.upper)
def _upper(text: str) -> str:
    return string_of([code - 32 if ord("a") <= code <= ord("z") else code for code in _ascii(text)])


@replaces(str.lower)
def _lower(text: str) -> str:
    return string_of([code + 32 if ord("A") <= code <= ord("Z") else code for code in _ascii(text)])


@replaces(str.isdigit, str.isdecimal, str.isnumeric)
def _is_digit(text: str) -> bool:
    codes = _ascii(text)
    return len(codes) > 0 and all(ZERO <= code <= ZERO + 9 for code in codes)


def shown(value: Any) -> str:
    """`repr` of a list, a tuple, a dict, a named tuple or a dataclass."""
    if type(value) is dict:
        return "{" + ", ".join([f"{key!r}: {item!r}" for key, item in value.items()]) + "}"
    if type(value) is list or type(value) is tuple:
        items = ", ".join([repr(item) for item in value])
        return f"[{items}]" if type(value) is list else f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, tuple):
        title, names = type(value).__name__, type(value)._fields  # type: ignore[attr-defined]
    else:
        title, names = type(value).__qualname__, [field.name for field in dataclasses.fields(value) if field.repr]
    return title + "(" + ", ".join([f"{name}={getattr(value, name)!r}" for name in names]) + ")"
