"""One PyTorch call: all that is the same for every operator, around the operator's own definition."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from anabranch import faults
from anabranch.errors import CaptureError, Error
from anabranch.ir import CertainFailure, DType, Value, current, ops, structure
from anabranch.ir.derivatives import keeps_flag
from anabranch.torchlib import autocast, fallback, signatures, storage, strides
from anabranch.torchlib.arguments import is_tensor, map_leaves, require, same_shape, values_in
from anabranch.torchlib.context import MODE, Decline, MixedTypes, Mode, Unsupported, only
from anabranch.torchlib.promotion import HALVES, cast, category
from anabranch.torchlib.registry import ON_COMPLEX, Definition, definition_of, name_of

_SCATTERS = {"scatter", "scatter_add", "scatter_reduce", "put", "index_put", "index_add", "index_copy"}
_SPELLINGS = {"input": "x", "self": "x", "axis": "dim", "keepdims": "keepdim"}


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], mode: Mode) -> Any:
    """Emit `function(*args, **kwargs)`, whose tensors and run-time numbers are values, and give its result."""
    definition = definition_of(function)
    token = MODE.set(mode)
    try:
        records = mode.grad and (mode.takes_gradients or not _hides_its_view(function, definition))
        if records or (definition is not None and definition.metadata):
            return _emit(function, definition, tuple(args), dict(kwargs))
        return _emit_without_grad(function, definition, tuple(args), dict(kwargs))
    finally:
        MODE.reset(token)


def _hides_its_view(function: Any, definition: Definition | None) -> bool:
    """Autograd sees no view in `unsafe_chunk`."""
    return definition is not None and definition.view and ".unsafe_" in name_of(function)


def _emit_without_grad(function: Any, definition: Definition | None, args: Any, kwargs: Any) -> Any:
    builder, originals = current(), {}
    has_list, may_view = False, bool(definition and definition.view)
    shows_flag = may_view and not _hides_its_view(function, definition)
    viewed: set[Value] = set()  # The aliases of which a result may be a view.

    def detached(x: Value) -> Value:
        nonlocal has_list
        has_list |= x.is_list
        is_detached = x in builder.untracked or (x.made_by(ops.detach) and not keeps_flag(x.node))
        if not x.is_tensor or category(x.dtype) < 2 or is_detached:
            return x
        if shows_flag:
            alias = ops.detach(x, keeps_flag=True)
        elif (alias := builder.recall(("detach", x))) is None:
            alias = builder.remember(("detach", x), ops.detach(x))
            builder.stand_ins[alias] = x
        originals[alias] = x
        return alias

    def restored(x: Value) -> Value:
        if x in originals:  # In-place calls and conversions that change nothing give the very operand.
            return originals[x]
        source, order = _reformatted(x)
        if source in originals:  # So does `contiguous`, if the operand lies as it should.
            own = originals[source]
            return structure.branch(ops.has_order(own, order=order), lambda: [own], lambda: [x])[0]
        if has_list and x.is_tensor and x.dtype.is_float and not may_view:
            return ops.clone(ops.detach(x))
        if x.is_list or (base := _viewed_in_eager(x)) in originals:
            viewed.update(originals if x.is_list else [base])
        elif not has_list:
            builder.untracked.add(x)
        return x

    args, kwargs = map_leaves(detached, args), map_leaves(detached, kwargs) if kwargs else kwargs
    result = map_leaves(restored, _emit(function, definition, args, kwargs))
    for alias in originals.keys() - viewed:
        alias.node.attrs = {}
    return result


def _viewed_in_eager(x: Value) -> Value:
    """Its base up to a `detach`, also through a view that the graph has as a copy, such as `view_as_real`."""
    base = storage.root(x, until=[ops.detach])
    copy = base.made_by(ops.arranged)
    is_parted = copy and copy.attrs["rule"] == "parted" and copy.operands[1:]
    return _viewed_in_eager(copy.operands[1]) if copy and is_parted else base


def _reformatted(x: Value) -> tuple[Value | None, tuple[int, ...]]:
    """The operand and the order of axes, if this is what `contiguous` gives for some memory format."""
    if (back := x.made_by(ops.permute)) and (made := back.operands[0].made_by(ops.contiguous)):
        forth = made.operands[0].made_by(ops.permute)
        return (forth.operands[0], forth.attrs["dims"]) if forth else (None, ())
    made = x.made_by(ops.contiguous)
    return (made.operands[0], tuple(range(x.rank))) if made else (None, ())


def _emit(function: Any, definition: Definition | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """By the definition, or else as an opaque node, whose trial run raises eager's error if the call is wrong.

    Definitions do not check the classes of their arguments, so a wrong call may break one in any way. Only if PyTorch
    accepts the call was that a bug of ours.
    """
    if definition is None:
        return fallback.opaque(function, args, kwargs)
    builder, named = current(), {_SPELLINGS.get(key, key): value for key, value in kwargs.items()}
    start = len(builder.region.nodes)
    try:
        only(definition.view or definition.metadata or signatures.takes_its_numbers(function, args, kwargs))
        return _defined(definition, args, dict(named))
    except MixedTypes:
        if not fallback.is_accepted(function, args, kwargs):
            raise
        builder.truncate(start)
        return fallback.opaque(function, args, kwargs)
    except (CertainFailure, Unsupported, Error, RecursionError):
        raise
    except Exception as error:
        builder.truncate(start)
        result = fallback.opaque(function, args, kwargs, error)
        is_expected = isinstance(error, Decline) or _is_other_overload(error, named)
        if not is_expected and fallback.is_accepted(function, args, kwargs):
            faults.report(f"the definition of {name_of(function)} failed, so the graph calls PyTorch for it", error)
        return result


def _is_other_overload(error: Exception, keywords: Iterable[str]) -> bool:
    """Whether the definition, or a function that it hands its options to, lacks a parameter that the call has."""
    if type(error) is not TypeError:
        return False
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    was_not_entered = innermost.f_code in (_defined.__code__, _computed.__code__) and "argument" in str(error)
    return was_not_entered or any(f"argument '{keyword}'" in str(error) for keyword in keywords)


def _defined(definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if definition.metadata:
        return definition.emit(*args, **kwargs)
    out, in_place, at = kwargs.pop("out", None), definition.in_place, definition.in_place_at
    if at is not None:
        in_place = bool(args[at] if len(args) > at else kwargs.pop("inplace", False))
        args = args[:at] + args[at + 1 :]
    target = (args[0] if args else kwargs["x"]) if in_place else None
    nodes = current().region.nodes
    start = len(nodes)
    if MODE.get().autocast and not in_place and out is None:
        args, kwargs = autocast.apply(definition.name, (args, kwargs))
    given = kwargs | {"into": out} if definition.fills and is_tensor(out) else kwargs
    result = definition.emit(*args, **given) if definition.view else _computed(definition, args, given)
    if target is not None:
        return result if result is NotImplemented else _assign(target, result, _sources(definition, args, kwargs))
    if out is not None:
        return _into(out, result, _sources(definition, args, kwargs))
    if definition.view and not definition.is_new:
        return result
    made, operands = set(nodes[start:]), list(values_in((args, kwargs) if kwargs else args))
    if definition.view:
        return map_leaves(lambda x: storage.alias(x) if any(x is given for given in operands) else x, result)

    def own(x: Value) -> Value:
        arranged = strides.as_eager(definition.name, x, operands, made)
        return storage.fresh(x, made) if arranged is None else arranged

    return map_leaves(own, result)


def _sources(definition: Definition, args: Any, kwargs: Any) -> list[Value]:
    """The operands of a call that writes, which eager requires not to overlap its target in part."""
    name = definition.name.removeprefix("__i").strip("_")
    is_checked = definition.name.startswith("__i") or name in _SCATTERS or strides.is_pointwise(name)
    return list(values_in((args, kwargs))) if is_checked and "fill" not in name else []


def _computed(definition: Definition, args: Any, kwargs: Any) -> Any:
    dtypes = [x.dtype for x in values_in((args, kwargs) if kwargs else args) if x.is_tensor]
    if any(dtype.is_complex for dtype in dtypes) or any(isinstance(x, complex) for x in (*args, *kwargs.values())):
        only(definition.name in ON_COMPLEX and not MODE.get().autocast and not any(dtype in HALVES for dtype in dtypes))
        return ON_COMPLEX[definition.name](definition.emit, *args, **kwargs)
    narrow = next((dtype for dtype in dtypes if dtype.is_float), None)
    if not definition.widen or narrow not in HALVES or kwargs.get("dtype") is not None:
        return definition.emit(*args, **kwargs)
    only(all(dtype is narrow or not dtype.is_float for dtype in dtypes))

    def recast(tree: Any, old: DType, new: DType) -> Any:
        return map_leaves(lambda x: cast(x, new) if x.is_tensor and x.dtype is old else x, tree)

    args, kwargs = recast((args, kwargs), narrow, DType.float32)
    return recast(definition.emit(*args, **kwargs), DType.float32, narrow)


def _assign(target: Value, result: Value, sources: Sequence[Value]) -> Value:
    if category(result.dtype) > category(target.dtype):
        message = f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        raise CertainFailure(RuntimeError, message)
    if result is not target:
        storage.write(target, cast(result, target.dtype), sources=sources)
    return target


def _into(out: Any, result: Any, sources: Sequence[Value]) -> Any:
    pairs = [(out, result)] if is_tensor(out) else list(zip(out, result, strict=True))
    only(all(target.dtype is value.dtype and target.device == value.device for target, value in pairs))
    for target, value in pairs:
        fits = same_shape(target.shape, value.shape)
        only(fits is not False)
        require(fits, fallback.RESIZED, kind=CaptureError)
    # The results may be views of the targets, so all are read before any is written.
    for target, value in [(target, ops.clone(value)) for target, value in pairs]:
        storage.write(target, value, sources=sources)
    return out if is_tensor(out) else getattr(torch.return_types, f"{type(result).__name__}_out", tuple)(out)
