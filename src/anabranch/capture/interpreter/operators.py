"""Operators, truth and subscripts, by Python's protocols."""

from __future__ import annotations

import ast
import collections
import decimal
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch.capture import intrinsics, prelude
from anabranch.capture.arrays import dispatch as arrays
from anabranch.capture.arrays import held
from anabranch.capture.builtins import numbers, phrases, strings, text
from anabranch.capture.flow import copies
from anabranch.capture.interpreter import attributes, authorship, calls, constants, mixed
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    ITEMS,
    MISSING,
    Array,
    Attributes,
    Choice,
    Items,
    Text,
    Unknown,
    class_of,
    is_heap_type,
    is_number,
    is_tensor,
)
from anabranch.capture.pytorch import scripts
from anabranch.ir import Value, ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

BINARY: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
}
# Each with the method that is tried on the right operand.
COMPARISONS: dict[type, tuple[str, str]] = {
    **{ast.Eq: ("eq", "eq"), ast.NotEq: ("ne", "ne")},
    **{ast.Lt: ("lt", "gt"), ast.Gt: ("gt", "lt"), ast.LtE: ("le", "ge"), ast.GtE: ("ge", "le")},
}
UNARY: dict[type, str] = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}


def _both(m: Machine, left: Any, right: Any, function: Callable[[Any, Any], Any]) -> Any:
    if type(left) is Choice:
        return m.each(left, lambda option: _both(m, option, m.refine(right), function))
    if type(right) is Choice:
        return m.each(right, lambda option: _both(m, left, option, function))
    for operand in (left, right):
        if type(operand) is Unknown:
            m.lacks(operand)
    return function(left, right)


def _is_plain(value: Any, *operations: str) -> bool:
    """Whether it is a constant with which Python can do these operations at once."""
    if not (constants.is_frozen(value) or isinstance(value, (int, str, float))):
        return False
    return not (is_heap_type(type(value)) and any(authorship.defines(value, f"__{name}__") for name in operations))


def _number(m: Machine, value: Any, name: str) -> Any:
    """An instance of a subclass computes as a plain number does, unless it has this operator itself."""
    is_own = isinstance(value, (int, float)) and attributes.is_written_in_python(m, value, f"__{name}__")
    return value if is_own else numbers.plain(value)


def _needs_number(left: Any, right: Any) -> bool:
    """Whether a run-time number meets a constant that computes with numbers in code that is not Python."""
    pairs = (left, right), (right, left)
    return any(is_number(a) and isinstance(b, (complex, decimal.Decimal, bytes)) for a, b in pairs)


def _is_arithmetic(value: Any) -> bool:
    """Whether it may compute with a list. A tensor will not, and `__rmul__` of a sequence only repeats it."""
    return not is_tensor(value) and not issubclass(class_of(value), (list, tuple, str, collections.deque))


def _is_count(m: Machine, value: Any, product: str) -> bool:
    """Whether a string that is multiplied by this takes its `__index__`."""
    if is_tensor(value) or held.is_scalar(value):
        return True
    return _method(m, value, "__index__") is not MISSING and _method(m, value, product) is MISSING


def _pinned(m: Machine, name: str, left: Any, right: Any) -> Any:
    return m.operation(lambda: constants.compute(m, getattr(operator, f"__{name}__"), (left, right), {}, insist=True))


def _method(m: Machine, owner: Any, name: str) -> Any:
    return attributes.lookup(m, torch.Tensor if is_tensor(owner) else class_of(owner), name)


def special(m: Machine, owner: Any, name: str, *args: Any) -> Any:
    """Call a special method, which is looked up on the class."""
    if type(owner) is Choice:
        return m.each(owner, lambda option: special(m, option, name, *args))
    if type(owner) is Unknown:
        m.lacks(owner)
    method = _method(m, owner, name)
    if method is MISSING or method is None:
        m.throw(TypeError, f"'{class_of(owner).__name__}' object does not support {name}")
    return calls.call(m, attributes.bind(m, method, owner, class_of(owner)), args)


def _first_answer(m: Machine, attempts: list[tuple[Any, str, Any]], otherwise: Callable[[], Any]) -> Any:
    if not attempts:
        return otherwise()
    owner, name, other = attempts[0]
    method = _method(m, owner, name)
    # Numbers and strings know nothing of the other kinds of operand that reach this point.
    inert = is_number(owner) or (
        _is_plain(owner) and type(method) is types.WrapperDescriptorType and not isinstance(owner, str)
    )
    if method is MISSING or inert or getattr(method, "__objclass__", None) in (object, str):
        return _first_answer(m, attempts[1:], otherwise)
    result = calls.call(m, method, (owner, other))
    if type(result) is Choice and all(option is not NotImplemented for _, option in result.options):
        return result
    return m.each(result, lambda found: _first_answer(m, attempts[1:], otherwise) if found is NotImplemented else found)


def _attempts(m: Machine, left: Any, right: Any, name: str, reflected: str) -> list[tuple[Any, str, Any]]:
    attempts = [(left, f"__{name}__", right), (right, f"__{reflected}__", left)]
    first, second = class_of(left), class_of(right)
    if second is first or not issubclass(second, first) or second is torch.Size:
        return attempts
    # A subclass goes first in a comparison, and in arithmetic if it has a reflected method of its own.
    methods = (_method(m, operand, f"__{reflected}__") for operand in (left, right))
    return attempts if reflected == f"r{name}" and operator.is_(*methods) else attempts[::-1]


def _unsupported(m: Machine, name: str, left: Any, right: Any) -> Any:
    if any(isinstance(x, (np.ndarray, Text)) for x in (left, right)):
        raise Refusal(
            f"`{name}` of a `{class_of(left).__name__}` and a `{class_of(right).__name__}` needs their values"
        )
    m.throw(
        TypeError, f"unsupported operand types for {name}: '{class_of(left).__name__}' and '{class_of(right).__name__}'"
    )


def binary(m: Machine, op: type, left: Any, right: Any, in_place: bool = False) -> Any:
    name = BINARY[op]
    if type(left) is type(right) is int and name in ("add", "sub", "mul"):
        return getattr(operator, name)(left, right)

    def apply(left: Any, right: Any) -> Any:
        if name == "mul" and class_of(right) is str and _is_count(m, left, "__mul__"):
            left, right = right, left
        if name == "mul" and class_of(left) is str and _is_count(m, right, "__rmul__"):
            return _both(m, left, m.operation(lambda: numbers.index(m, right)), apply)
        if arrays.meet(m, left, right, in_place):
            return m.operation(lambda: arrays.operate(m, name, left, right, in_place, apply))
        if all(_is_plain(x, own) or isinstance(x, type) for x, own in ((left, name), (right, f"r{name}"))):
            found = constants.compute(m, getattr(operator, f"__{name}__"), (left, right), {})
            return strings.grown(m, found) if name == "add" and type(found) is str else found
        if any(map(held.is_numpy, (left, right))) and range in map(class_of, (left, right)):
            return _pinned(m, name, left, right)
        if is_tensor(left) or is_tensor(right):
            if any(issubclass(class_of(x), np.complex64) for x in (left, right)):
                raise Refusal("a tensor meets an `np.complex64`, of which PyTorch drops a part", "use `complex(x)`")
            left, right = held.as_scalar_argument(m, left), held.as_scalar_argument(m, right)
        left, right = _number(m, left, name), _number(m, right, f"r{name}")
        if is_number(left) and is_number(right) and name != "matmul":
            return m.emit(lambda: numbers.binary(m, name, left, right))
        if _needs_number(left, right):
            return _pinned(m, name, left, right)
        if text.is_operation(name, left, right):
            return m.operation(lambda: text.binary(m, name, left, right))
        attempts = _attempts(m, left, right, name, f"r{name}")
        if in_place and class_of(left) in (list, collections.deque) and _is_arithmetic(right):
            if type(right) is np.ndarray:
                return _pinned(m, name, left, right)
            attempts = [attempts[1], (left, f"__i{name}__", right)]  # Python extends only if no arithmetic applies.
        elif in_place:
            attempts.insert(0, (left, f"__i{name}__", right))
        return _first_answer(m, attempts, lambda: _unsupported(m, name, left, right))

    found = MISSING if in_place else mixed.combine(m, name, left, right, apply)
    found = _both(m, left, right, apply) if found is MISSING else found
    return scripts.number_from(m, pow, (left, right), found) if op is ast.Pow else found


def unary(m: Machine, op: type, operand: Any) -> Any:
    name = UNARY[op]

    def apply(operand: Any) -> Any:
        if _is_plain(operand, name):
            return constants.compute(m, getattr(operator, name), (operand,), {})
        return numbers.unary(name, operand) if is_number(operand) else special(m, operand, f"__{name}__")

    return m.each(operand, apply)


def identical(m: Machine, left: Any, right: Any) -> Any:
    def apply(left: Any, right: Any) -> Any:
        if left is right:
            return True
        if type(left) is type(right) is Array:
            return m.operation(lambda: arrays.identical(m, left, right))
        if is_tensor(left) and is_tensor(right):
            return m.identities.identical_at_run_time(left, right)
        if is_number(left) and is_number(right) and Value in (type(left), type(right)):
            if ops.kind_of(left) is ops.kind_of(right) is float:
                has_number = ops.apply("eq", left, left) | ops.apply("eq", right, right)
                m.require(has_number, intrinsics.TWO_NANS, "use `math.isnan`")
            return ops.kind_of(left) is ops.kind_of(right) and ops.apply("eq", left, right)
        if type(left) is type(right) is Attributes:
            return left.parts[0] is right.parts[0]
        m.outside.tell_apart(left, right)
        return copies.identical(m, left, right)

    return _both(m, left, right, apply)


def compare(m: Machine, op: type, left: Any, right: Any) -> Any:
    if op in (ast.Is, ast.IsNot, ast.In, ast.NotIn):
        found = (
            identical(m, left, right)
            if op in (ast.Is, ast.IsNot)
            else _both(m, right, left, lambda a, b: _contains(m, a, b))
        )
        return found if op in (ast.Is, ast.In) else ops.apply("not", found)
    name, reflected = COMPARISONS[op]
    if type(left) is type(right) and type(left) in (int, str):
        return getattr(operator, name)(left, right)

    def otherwise(left: Any, right: Any) -> Any:
        if Text in (type(left), type(right)) and class_of(left) is class_of(right):
            return compare(m, op, *(calls.call(m, intrinsics.code_points, (x,)) for x in (left, right)))
        if op is ast.Eq:
            return identical(m, left, right)
        if op is not ast.NotEq:
            return _unsupported(m, name, left, right)
        return ops.apply("not", truth(m, compare(m, ast.Eq, left, right)))

    def apply(left: Any, right: Any) -> Any:
        if arrays.meet(m, left, right):
            return m.operation(lambda: arrays.operate(m, name, left, right, False, apply))
        if any(isinstance(x, np.dtype) for x in (left, right)):  # It equals classes such as `float`.
            return _pinned(m, name, left, right)
        if _is_plain(left, name) and _is_plain(right, reflected):
            return constants.compute(m, getattr(operator, name), (left, right), {})
        left, right = _number(m, left, name), _number(m, right, reflected)
        if is_number(left) and is_number(right):
            return numbers.compare(name, left, right)
        if _needs_number(left, right):
            return _pinned(m, name, left, right)
        if (
            name in ("eq", "ne")
            and any(is_tensor(x) for x in (left, right))
            and any(x is None or type(x) is str for x in (left, right))
        ):
            return name == "ne"
        return _first_answer(m, _attempts(m, left, right, name, reflected), lambda: otherwise(left, right))

    found = mixed.combine(m, name, left, right, apply)
    return _both(m, left, right, apply) if found is MISSING else found


def _contains(m: Machine, container: Any, item: Any) -> Any:
    if type(container) is list and type(items := m.refine(m.heap.read(container, ITEMS))) is Items:
        if type(item) is str and all(type(other) is str for other in items.parts):
            return item in items.parts
    if _is_plain(item) and (_is_plain(container) or (type(container) is tuple and all(map(_is_plain, container)))):
        return constants.compute(m, operator.contains, (container, item), {})
    if type(container) is Text and type(item) is str and (found := phrases.contains(container, item)) is not None:
        return found
    if class_of(container) is str:
        return ops.apply("le", 0, calls.call(m, prelude.strings.find, (container, item)))
    if isinstance(container, (frozenset, range)) or _method(m, container, "__contains__") is MISSING:
        return calls.call(m, prelude.iterables.contains, (container, item))
    return truth(m, special(m, container, "__contains__", item))


def truth(m: Machine, value: Any) -> Any:
    """A Python bool, or a run-time one."""
    kind = type(value)
    if kind is bool:
        return value
    if kind is Choice:
        return m.each(value, lambda option: truth(m, option))
    if kind is Value and value.is_scalar:
        return ops.known(value) if value.type.kind is bool else value.ne(0)
    if _is_plain(value, "bool", "len") or isinstance(value, tuple):
        return constants.compute(m, bool, (value,), {}) if isinstance(value, np.ndarray) else bool(value)
    if kind is Text and text.is_never_empty(value):
        return True
    if _method(m, value, "__bool__") is not MISSING or kind is Unknown:
        return truth(m, special(m, value, "__bool__"))
    return truth(m, special(m, value, "__len__")) if _method(m, value, "__len__") is not MISSING else True


def get_item(m: Machine, owner: Any, key: Any) -> Any:
    if type(owner) is Choice:
        return m.each(owner, lambda option: get_item(m, option, key))
    is_generic = isinstance(owner, type) and attributes.of_metaclass(m, owner, "__getitem__") is MISSING
    if is_generic or (constants.is_frozen(owner) and hasattr(owner, "__getitem__")):
        return m.operation(lambda: numbers.constant_item(m, owner, key))
    return special(m, owner, "__getitem__", key)


def set_item(m: Machine, owner: Any, key: Any, value: Any) -> None:
    special(m, owner, "__setitem__", key, value)
