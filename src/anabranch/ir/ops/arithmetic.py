"""Arithmetic on any mix of Python numbers and values. What is known is computed at once, and comes back as a number."""

from __future__ import annotations

from typing import Any

from anabranch.ir import sizes
from anabranch.ir.builder import current
from anabranch.ir.graph import Value
from anabranch.ir.op import OPS, CertainFailure, as_value
from anabranch.ir.ops.scalars import FUNCTIONS, scalar
from anabranch.ir.ops.tensors import full, size

_DECISIONS = {"eq": sizes.equal, "ne": sizes.equal, "lt": sizes.less, "le": sizes.at_most}
_ON_BOOLS = {"and", "or", "xor", "not", "eq", "ne", "lt", "le", "where", "int", "float"}
_ON_INTS = {name for name, (_, signatures) in FUNCTIONS.items() if "i:" in signatures} | {"int"}


def known(operand: Any) -> Any:
    """The Python number for a value that is constant, else the operand."""
    constant = operand.constant if isinstance(operand, Value) else None
    return operand if constant is None else constant


def kind_of(number: Any) -> type:
    """`bool`, `int` or `float`, for a Python number or a scalar value."""
    return number.type.kind if isinstance(number, Value) else type(number)


def size_of(x: Value, axis: int) -> Any:
    dim = x.type.shape[axis]
    if isinstance(dim, int):
        return dim
    found = current().recall(dim)
    return current().remember(dim, size(x, axis=axis % x.rank)) if found is None else found


def like(x: Value, number: Any) -> Value:
    """A number as a tensor of rank 0, with the dtype and device of `x`."""
    return full(number, dtype=x.dtype, device=x.device)


def apply(name: str, *operands: Any) -> Any:
    """An elementwise operation if an operand is a tensor, else a scalar one with Python's promotion."""
    first = 1 if name == "where" else 0
    for x in operands[first:]:
        if isinstance(x, Value) and x.is_tensor:
            rest = (y if isinstance(y, Value) and y.is_tensor else like(x, y) for y in operands[first:])
            return OPS[name](*operands[:first], *rest)
    kinds = {kind_of(x) for x in operands[first:]}
    if name in ("int", "float"):
        return known(operands[0]) if kinds == {int if name == "int" else float} else _scalar(name, *operands)
    common = "float" if float in kinds or name not in _ON_INTS | _ON_BOOLS else "int"
    if kinds != {bool} or name not in _ON_BOOLS:
        operands = (*operands[:first], *(apply(common, x) for x in operands[first:]))
    return _scalar(name, *operands)


def _scalar(name: str, *operands: Any) -> Any:
    numbers = [known(x) for x in operands]
    if not any(isinstance(x, Value) for x in numbers):
        try:
            return FUNCTIONS[name][0](*numbers)
        except (ArithmeticError, ValueError) as error:
            raise CertainFailure(type(error), str(error)) from None
    if name == "where" and (isinstance(numbers[0], bool) or numbers[1] is numbers[2]):
        return numbers[1] if numbers[0] is True else numbers[2]
    if name in ("and", "or") and kind_of(numbers[0]) is bool:
        for x, other in (numbers, numbers[::-1]):
            if isinstance(x, bool):
                return other if x == (name == "and") else x
    if name in _DECISIONS and kind_of(numbers[0]) is int:
        answer = _DECISIONS[name](*(x.type.value if isinstance(x, Value) else x for x in numbers))
        if answer is not None:
            return answer != (name == "ne")
    return _emit(name, [as_value(x) for x in numbers])


def _emit(name: str, operands: list[Value]) -> Any:
    builder, attrs = current(), {"fn": name}
    types, fallible = scalar.infer([x.type for x in operands], attrs)
    fact = types[0].value  # type: ignore[union-attr]
    if fact is not None and not fallible:
        if isinstance(fact, int):
            return fact
        for x in operands:
            if x.type.value == fact:
                return x
    key = (name, *operands) if fact is None or fallible else fact
    found = builder.recall(key)
    if found is None:
        found = builder.remember(key, builder.append(scalar, operands, attrs, types, fallible=fallible).result)
    return known(found)


def product(numbers: Any) -> Any:
    total = 1
    for number in numbers:
        total = total * number
    return total
