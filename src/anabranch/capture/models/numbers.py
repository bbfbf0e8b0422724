"""Python numbers that are known only at run time: operators, conversions and `math`."""

from __future__ import annotations

import enum
import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.capture import attributes, calls, constants, iteration, operators
from anabranch.capture.models import lists
from anabranch.capture.models.registry import DECLINED, models, pure
from anabranch.capture.values import MISSING, Range, class_of, is_number, is_tensor
from anabranch.ir import Value, ops, structure
from anabranch.ir.ops.scalars import FUNCTIONS

if TYPE_CHECKING:
    from anabranch.capture.machine import Machine

_NAMES = {"truediv": "div", "lshift": "shl", "rshift": "shr"}
pure(abs, bool, divmod, max, min, pow, round, sum, operator.index)


def plain(value: Any) -> Any:
    """The Python number for an instance of a subclass, such as an `IntEnum`, or a NumPy scalar."""
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), value)


def binary(m: Machine, name: str, left: Any, right: Any) -> Any:
    kinds = ops.kind_of(left), ops.kind_of(right)
    if name in ("and", "or", "xor", "lshift", "rshift") and float in kinds:
        m.throw(TypeError, f"unsupported operand type for {name}: 'float'")
    if name == "pow" and float not in kinds and m.decide(ops.apply("lt", right, 0)):
        left = ops.apply("float", left)
    return ops.apply(_NAMES.get(name, name), left, right)


def unary(name: str, operand: Any) -> Any:
    if name == "neg":
        return -operand
    if name == "invert":
        return -operand - 1
    return operand + 0 if ops.kind_of(operand) is bool else operand


def compare(name: str, left: Any, right: Any) -> Any:
    left, right = (float(x) if type(x) is int and abs(x) >= 2**63 else x for x in (left, right))
    if name in ("gt", "ge"):
        return ops.apply("lt" if name == "gt" else "le", right, left)
    return ops.apply(name, left, right)


@models(operator.index)
def index(m: Machine, value: Any) -> Any:
    value = plain(m.concrete(value))
    if is_number(value) and ops.kind_of(value) is not float:
        return ops.apply("int", value)
    if is_number(value) or attributes.lookup(m, class_of(value), "__index__") is MISSING:
        m.throw(TypeError, f"'{class_of(value).__name__}' object cannot be interpreted as an integer")
    return ops.known(m.concrete(operators.special(m, value, "__index__")))


def _converter(kind: type) -> Any:
    def convert(m: Machine, value: Any, *rest: Any) -> Any:
        value = m.concrete(value)
        if rest or class_of(value) is str:
            return DECLINED
        if is_number(value):
            return m.emit(lambda: ops.apply(kind.__name__, value))
        return operators.special(m, value, f"__{kind.__name__}__")

    return models(kind)(convert)


_converter(int)
to_float = _converter(float)
models(bool, operator.truth)(lambda m, value: operators.truth(m, value))


@models(abs, operator.abs)
def _abs(m: Machine, value: Any) -> Any:
    value = m.concrete(value)
    return abs(value) if is_number(value) else operators.special(m, value, "__abs__")


@models(round)
def _round(m: Machine, value: Any, ndigits: Any = None) -> Any:
    value = m.concrete(value)
    if not is_number(value):
        return operators.special(m, value, "__round__", *([] if ndigits is None else [ndigits]))
    if ndigits is not None:
        return DECLINED
    return m.emit(lambda: ops.apply("round" if ops.kind_of(value) is float else "int", value))


def _extreme(name: str) -> Any:
    def model(m: Machine, *values: Any, **options: Any) -> Any:
        values = tuple(map(m.refine, values))
        if (
            options
            or len(values) != 2
            or not all(map(is_number, values))
            or {*map(ops.kind_of, values)} not in ({int}, {float})
        ):
            return DECLINED
        return ops.apply(name, *values)

    return model


models(min)(_extreme("minimum"))
models(max)(_extreme("maximum"))


def _math(name: str) -> Any:
    def model(m: Machine, *values: Any) -> Any:
        first = m.concrete(values[0])
        if name in ("floor", "ceil", "trunc") and is_number(first) and ops.kind_of(first) is not float:
            return ops.apply("int", first)
        numbers = [to_float(m, value) for value in values]
        if name == "log" and len(numbers) == 2:
            return m.emit(lambda: ops.apply("log", numbers[0]) / ops.apply("log", numbers[1]))
        return m.emit(lambda: ops.apply({"trunc": "int", "fabs": "abs"}.get(name, name), *numbers))

    return model


for _name in (*FUNCTIONS, "trunc", "fabs"):
    if hasattr(math, _name):
        models(getattr(math, _name))(_math(_name))


@models(range)
def _range(m: Machine, *bounds: Any) -> Any:
    numbers = [index(m, bound) for bound in bounds]
    start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    m.emit(lambda: structure.require(ops.apply("ne", step, 0), ValueError, "range() arg 3 must not be zero"))
    return Range(start, stop, step) if any(isinstance(x, Value) for x in numbers) else range(*numbers)


models(range.__len__)(lambda m, numbers: iteration.steps(*numbers.parts).parts[2])
models(slice)(lambda m, *parts: slice(*parts))


@models(range.__getitem__)
def _range_item(m: Machine, numbers: Any, key: Any) -> Any:
    return calls.call(m, list.__getitem__, (calls.call(m, list, (numbers,)), key))


def constant_item(m: Machine, owner: Any, key: Any) -> Any:
    """`owner[key]`, for a constant such as a string, a range or an array."""
    key = m.concrete(key)
    if isinstance(key, Value) and isinstance(owner, (str, range)):
        return lists.pick(m, tuple(owner), index(m, key))
    return constants.compute(m, operator.getitem, (owner, key), {}, insist=True)


def enum_member(m: Machine, cls: enum.EnumMeta, value: Any) -> Any:
    """`cls(value)` for a run-time number."""
    value = m.concrete(value)
    if not isinstance(value, Value) or is_tensor(value):
        return constants.compute(m, cls, (value,), {}, insist=True)
    member: Any
    for member in cls:
        if is_number(member.value) and m.decide(ops.apply("eq", value, member.value)):
            return member
    m.throw(ValueError, f"the value is not a valid {cls.__qualname__}")
