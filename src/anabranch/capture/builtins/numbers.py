"""Python numbers that are known only at run time: operators, conversions and `math`."""

from __future__ import annotations

import enum
import math
import operator
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.capture.arrays import held
from anabranch.capture.builtins import lists
from anabranch.capture.builtins.registry import DECLINED, builtin, pure
from anabranch.capture.flow import iteration
from anabranch.capture.interpreter import attributes, calls, constants, operators
from anabranch.capture.interpreter.signals import Exit
from anabranch.capture.interpreter.values import DEAD, MISSING, Range, class_of, is_number, is_tensor
from anabranch.ir import Value, ops, structure
from anabranch.ir.ops.scalars import FUNCTIONS

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_NAMES = {"truediv": "div", "lshift": "shl", "rshift": "shr"}
_LARGEST = int(sys.float_info.max)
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
    if float not in kinds and any(map(_is_long, (left, right))):
        m.require(False, "an int of more than 64 bits meets one that is known only at run time", "use floats")
        raise Exit(DEAD)
    if name == "pow" and float not in kinds and m.decide(ops.apply("lt", right, 0)):
        left = ops.apply("float", left)
    if name == "pow" and kinds[1] is float:
        _require_real_power(m, ops.apply("float", left), ops.known(right))
    if name == "truediv" and float not in kinds and not all(map(_is_exact_as_float, (left, right))):
        return ops.apply("ratio", left, right)
    return ops.apply(_NAMES.get(name, name), left, right)


def _is_long(number: Any) -> bool:
    return type(number) is int and not -(2**63) <= number < 2**63


def _require_real_power(m: Machine, base: Any, exponent: Any) -> None:
    if (is_fraction := ops.apply("lt", 0.0, ops.apply("mod", exponent, 1.0))) is not False:
        is_negative = ops.apply("and", ops.apply("lt", base, 0.0), ops.apply("lt", -math.inf, base))
        is_real = ops.apply("not", ops.apply("and", is_negative, is_fraction))
        m.require(is_real, "this power is a complex number, which the graph cannot hold", "use `abs`, or `math.pow`")


def unary(name: str, operand: Any) -> Any:
    if name == "neg":
        return -operand
    if name == "invert":
        return -operand - 1
    return operand + 0 if ops.kind_of(operand) is bool else operand


def _is_modest(number: Value, depth: int = 6) -> bool:
    """Whether an int is a size, a small constant, or a few steps from those."""
    node = number.node
    if number.constant is not None:
        return abs(number.constant) < 2**16
    if node is None or node.op is not ops.scalar:
        return node is not None and node.op in (ops.size, ops.list_len)
    stays_modest = node.attrs["fn"] in ("add", "sub", "floordiv", "mod", "minimum", "maximum", "broadcast")
    return depth > 0 and stays_modest and all(_is_modest(x, depth - 1) for x in node.operands)


def _is_exact_as_float(number: Any) -> bool:
    if not isinstance(number := ops.known(number), Value):
        return type(number) is float or abs(number) <= 2**53
    return number.type.kind is not int or _is_modest(number)


def _rounded(number: Any) -> tuple[Any, Any]:
    """The nearest float, and what the number has more than that."""
    if _is_exact_as_float(number):
        return ops.apply("float", number), 0.0
    if not isinstance(number, Value):
        nearest = float(max(-_LARGEST, min(number, _LARGEST)))
        return nearest, float(max(-_LARGEST, min(number - int(nearest), _LARGEST)))
    nearest = ops.apply("float", number)
    half = ops.apply("int", nearest * 0.5)  # The whole may be 2**63.
    return nearest, ops.apply("float", number - half - ops.apply("int", nearest - half))


def compare(name: str, left: Any, right: Any) -> Any:
    """As in Python, an int is not rounded to be compared with a float."""
    if name in ("gt", "ge"):
        return compare("lt" if name == "gt" else "le", right, left)
    pair = left, right = ops.known(left), ops.known(right)
    if not any(isinstance(x, Value) for x in pair):
        return getattr(operator, name)(left, right)
    if any(type(x) is float and not math.isfinite(x) for x in pair) and int in map(ops.kind_of, pair):
        return getattr(operator, name)(*(0 if isinstance(x, Value) else x for x in pair))
    is_rounded = float in map(ops.kind_of, pair) and not all(map(_is_exact_as_float, pair))
    is_near_zero = any(type(x) is float and abs(x) < 2**53 for x in pair)  # No int is rounded across such a float.
    if any(map(_is_long, pair)) or (is_rounded and not is_near_zero):
        (a, a_rest), (b, b_rest) = _rounded(left), _rounded(right)
        left, right = (a - b) + (a_rest - b_rest), 0.0
    return ops.apply(name, left, right)


@builtin(operator.index)
def index(m: Machine, value: Any) -> Any:
    value = plain(held.number(m, m.concrete(value)))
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

    return builtin(kind)(convert)


_converter(int)
to_float = _converter(float)
builtin(bool, operator.truth)(lambda m, value: operators.truth(m, value))


@builtin(abs, operator.abs)
def _abs(m: Machine, value: Any) -> Any:
    value = m.concrete(value)
    return abs(value) if is_number(value) else operators.special(m, value, "__abs__")


@builtin(round)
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
            or not all(is_number(x) and not _is_long(x) for x in values)
            or {*map(ops.kind_of, values)} not in ({int}, {float})
        ):
            return DECLINED
        return ops.apply(name, *values)

    return model


builtin(min)(_extreme("minimum"))
builtin(max)(_extreme("maximum"))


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
        builtin(getattr(math, _name))(_math(_name))


@builtin(range)
def _range(m: Machine, *bounds: Any) -> Any:
    numbers = [index(m, bound) for bound in bounds]
    start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    m.emit(lambda: structure.require(ops.apply("ne", step, 0), ValueError, "range() arg 3 must not be zero"))
    return Range(start, stop, step) if any(isinstance(x, Value) for x in numbers) else range(*numbers)


builtin(range.__len__)(lambda m, numbers: iteration.steps(*numbers.parts).parts[2])
builtin(slice)(lambda m, *parts: slice(*parts))


@builtin(range.__getitem__)
def _range_item(m: Machine, numbers: Any, key: Any) -> Any:
    if type(key := m.concrete(key)) is slice:
        return calls.call(m, list.__getitem__, (calls.call(m, list, (numbers,)), key))
    start, stop, step = numbers.parts if type(numbers) is Range else (numbers.start, numbers.stop, numbers.step)
    position, count = index(m, key), iteration.steps(start, stop, step).parts[2]
    is_inside = (position < count) & (position >= -count)
    m.emit(lambda: structure.require(is_inside, IndexError, "range object index out of range"))
    return m.emit(lambda: start + ops.apply("where", position < 0, position + count, position) * step)


def constant_item(m: Machine, owner: Any, key: Any) -> Any:
    """`owner[key]`, for a constant such as a string, a range or an array."""
    key = m.concrete(key)
    if isinstance(owner, (str, range)) and type(key) is not slice and not constants.is_frozen(key):
        return _range_item(m, owner, key) if type(owner) is range else lists.pick(m, tuple(owner), index(m, key))
    return constants.compute(m, operator.getitem, (owner, key), {}, insist=True)


def enum_member(m: Machine, cls: enum.EnumMeta, value: Any) -> Any:
    """`cls(value)` for a run-time number."""
    value = m.concrete(value)
    if not isinstance(value, Value) or is_tensor(value):
        return constants.compute(m, cls, (value,), {}, insist=True)
    member: Any
    for member in cls.__members__.values():
        if is_number(member.value) and m.decide(compare("eq", value, member.value)):
            return member
    if issubclass(cls, enum.Flag):
        m.require(False, f"a run-time number makes a `{cls.__name__}` that has no name", "test its bits with `&`")
        raise Exit(DEAD)
    has_hook = attributes.lookup(m, cls, "_missing_") is not vars(enum.Enum)["_missing_"]
    found = m.concrete(calls.method(m, cls, "_missing_", value)) if has_hook else None
    return m.throw(ValueError, f"the value is not a valid {cls.__qualname__}") if found is None else found
