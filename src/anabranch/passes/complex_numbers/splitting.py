"""Each complex tensor becomes *pairs*: a real tensor with a last axis of two, laid out as the complex one is.

    w = mul(z, z)                     re, im = select(z, 0), select(z, 1)
    y = real(w)             ->        y = re * re - im * im

Arithmetic works on the two parts, and they are put side by side only where a whole tensor is needed: in a list, a
loop's variables, an update, a transform, or the inputs and results of "main". So a chain of operations still fuses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.ir import DType, ListType, Module, Node, TensorType, Type, Value, ops, structure
from anabranch.ir.interface.arrays import as_complex, as_pairs, map_complex
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.complex_numbers.formulas import FORMULAS, Parts, multiply
from anabranch.passes.memory.flow import tensor_in
from anabranch.passes.pipeline import optimise

# These are the same operation on the real parts and on the imaginary ones.
_ON_EACH_PART = {ops.add, ops.sub, ops.neg, ops.where, ops.clone, ops.to_device, ops.reduce, ops.sum_to, ops.scan}
_ON_EACH_PART |= {ops.reshape, ops.permute, ops.unsqueeze, ops.expand, ops.select, ops.slice_, ops.flip, ops.index}


def is_complex(type_: Type) -> bool:
    tensor = tensor_in(type_)
    return tensor is not None and tensor.dtype.is_complex


def _paired(type_: Any) -> Type:
    if isinstance(type_, ListType):
        return ListType(_paired(type_.item))
    return TensorType(ops.REAL_OF[type_.dtype], (*type_.shape, 2), type_.device) if is_complex(type_) else type_


def _has_complex(module: Module) -> bool:
    values = [*module.main.params, *(result for node in module.walk() for result in node.results)]
    return any(is_complex(value.type) for value in values)


def _call_on_pairs(function: Callable[..., Any], given: list[Type], made: Sequence[Type], *operands: Any) -> list[Any]:
    return map_complex(as_pairs, function(*map_complex(as_complex, operands, given)), made)


class _Splitter(Rewriter):
    def __init__(self, source: Module) -> None:
        super().__init__(source)
        self.known: dict[Value, Parts] = {}  # The parts that pairs were made of.

    def translated(self, type_: Type) -> Type:
        return _paired(super().translated(type_))

    def parameter(self, type_: Type) -> Type:
        return _paired(type_)

    def placeholder(self, old: Value) -> Any:
        return ops.undefined(type=_paired(super().placeholder(old).type))

    def parts(self, pairs: Value) -> Parts:
        return self.known.get(pairs) or Parts(*(ops.select(pairs, at, axis=pairs.rank - 1) for at in (0, 1)))

    def joined(self, parts: Parts) -> Value:
        pairs = ops.pairs_of(*parts)
        if parts.re.type.shape == parts.im.type.shape:
            self.known[pairs] = parts
        return pairs

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        op, attrs = node.op, node.attrs
        are_complex = [is_complex(x.type) for x in node.operands]
        if node.regions or not (any(are_complex) or any(is_complex(y.type) for y in node.results)):
            return super().node(node, operands)
        if hasattr(self, f"_{op.name}"):
            found = getattr(self, f"_{op.name}")(node, *operands, **attrs)
        elif op in FORMULAS or op in _ON_EACH_PART:
            given = [self.parts(x) if split else x for x, split in zip(operands, are_complex, strict=True)]
            found = FORMULAS[op](*given) if op in FORMULAS else self.on_each_part(node, given)
        else:  # It hands tensors on, or works on leading axes alone.
            return super().node(node, operands)
        return [self.joined(found)] if isinstance(found, Parts) else found if isinstance(found, list) else [found]

    def on_each_part(self, node: Node, given: list[Any]) -> Parts:
        if node.attrs.get("fn") == "prod":
            return _product(given[0], **node.attrs)
        return Parts(*(node.op(*(x[at] if isinstance(x, Parts) else x for x in given), **node.attrs) for at in (0, 1)))

    def _to_pairs(self, node: Node, pairs: Value) -> Value:
        return pairs

    _from_pairs = _to_pairs

    def _cast(self, node: Node, x: Value, *, dtype: DType) -> Any:
        if not node.operands[0].dtype.is_complex:
            part = ops.REAL_OF[dtype]
            return Parts(ops.cast(x, dtype=part), ops.full(0, *x.shape, dtype=part, device=x.device))
        re, im = self.parts(x)
        if dtype.is_complex:
            return Parts(*(ops.cast(part, dtype=ops.REAL_OF[dtype]) for part in (re, im)))
        return re.ne(0) | im.ne(0) if dtype is DType.bool else ops.cast(re, dtype=dtype)

    def _full(self, node: Node, value: Value, *shape: Value, dtype: DType, device: str) -> Parts:
        return Parts(*(ops.full(number, *shape, dtype=ops.REAL_OF[dtype], device=device) for number in (value, 0)))

    def _constant(self, node: Node, *, value: np.ndarray, dtype: DType, device: str) -> Value:
        return ops.constant(value=as_pairs(value), dtype=ops.REAL_OF[dtype], device=device)

    def _undefined(self, node: Node, *, type: Type) -> Value:
        return ops.undefined(type=_paired(type))

    def _call(self, node: Node, *operands: Value, callee: str, results: tuple[Type, ...]) -> list[Value]:
        return ops.call(*operands, callee=callee, results=tuple(map(_paired, results)))

    def _opaque(self, node: Node, *operands: Value, function: Any, results: Any, **attrs: Any) -> list[Value]:
        function = functools.partial(_call_on_pairs, function, [x.type for x in node.operands], results)
        return ops.opaque(*operands, function=function, results=tuple(map(_paired, results)), **attrs)

    def _emit(self, node: Node, *operands: Value, **attrs: Any) -> list[Value]:
        """A message needs the complex tensor itself, which then stays an obstacle to the back end."""
        pairs = zip(operands, node.operands, strict=True)
        whole = [ops.undefined(type=old.type) if is_complex(old.type) else new for new, old in pairs]
        return node.op(*whole, **attrs)

    _check = _emit

    def _index_put(self, node: Node, base: Value, value: Value, *indices: Value, combine: str, **attrs: Any) -> Value:
        assert combine in ("set", "add"), "no definition multiplies complex tensors by index"
        return ops.index_put(base, value, *indices, combine=combine, **attrs)

    def _load(self, node: Node, handle: Value, *shape: Value, dtype: DType, **attrs: Any) -> list[Value]:
        return ops.load(handle, *shape, 2, dtype=ops.REAL_OF[dtype], **attrs)

    def _overwrite(self, node: Node, handle: Value, value: Value, *place: Value, **attrs: Any) -> list[Value]:
        assert attrs["combine"] in ("set", "add"), "no definition multiplies complex tensors by index"
        doubled = [*(2 * part for part in place), 1] if place else []
        return ops.overwrite(handle, value, *doubled, **attrs)


def _product(z: Parts, *, fn: str, axes: tuple[int, ...] = (), axis: int | None = None) -> Parts:
    """The product over `axes`, or the running product along `axis`."""
    if axis is not None:
        return _running_product(z, axis)
    for axis in sorted(axes, reverse=True):
        shape = [1 if at == axis else size for at, size in enumerate(z.re.shape)]
        one = (ops.full(number, *shape, dtype=z.re.dtype, device=z.re.device) for number in (1, 0))
        longer = Parts(*(ops.concat(first, part, axis=axis) for first, part in zip(one, z, strict=True)))
        z = Parts(*(ops.select(part, -1, axis=axis) for part in _running_product(longer, axis)))
    return z


def _running_product(z: Parts, axis: int) -> Parts:
    def step(at: Any, *parts: Value) -> list[Value]:
        before, own = (Parts(*(ops.slice_(x, at + gap, 1, 1, axes=(axis,)) for x in parts)) for gap in (0, 1))
        pairs = zip(parts, multiply(before, own), strict=True)
        return [ops.update(x, new, at + 1, 1, 1, axes=(axis,), combine="set") for x, new in pairs]

    return Parts(*structure.count_up(z.re.size(axis) - 1, list(z), step))


def split_complex(module: Module) -> Module:
    """A pure module without gradient marks, in which pairs stand for complex tensors, at its inputs and results too."""
    return optimise(_Splitter(module).run()) if _has_complex(module) else module
