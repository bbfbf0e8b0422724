"""The opaque node for a call with no definition.

Its result types come from a trial run: on meta tensors, or on small real ones where the operator has no meta kernel
or its sizes depend on data. The trial also shows which operands the call writes and whether it draws random numbers.
A result size counts as known only where nothing that it could depend on varies, and each run checks the rest.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from anabranch.errors import CaptureError
from anabranch.ir import (
    CertainFailure,
    DType,
    ListType,
    ScalarType,
    TensorType,
    Type,
    Value,
    current,
    ops,
    sizes,
    types,
)
from anabranch.torchlib import private, storage, strides
from anabranch.torchlib.arguments import map_leaves, values_in
from anabranch.torchlib.context import MODE, Mode, Unsupported
from anabranch.torchlib.convert import to_device, to_torch_dtype, type_of
from anabranch.torchlib.registry import name_of

RESIZED = (
    "this call changes the shape of a tensor in place, which a graph cannot do; use the result of the call instead"
)
_TRIAL_SIZES = (4, 2, 1, 3, 8)
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ERRORS = (NotImplementedError, IndexError, ValueError, TypeError, RuntimeError)


@dataclass(frozen=True)
class _Slot:
    place: int


@dataclass(eq=False)
class Operator:
    """The function of an opaque node. It gives the call's results, the new contents of what it writes, and masks."""

    function: Any
    arguments: Any  # (args, kwargs), with slots for the operands.
    mode: Mode
    written: list[int] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)  # The leaves of the result that are not written operands.
    expected: list[Type] = field(default_factory=list)  # Of all leaves.
    has_effect: bool = False
    is_partial: bool = False  # Whether it may leave elements of a written operand alone. Only then are there masks.

    def invoke(self, operands: Sequence[Any]) -> Any:
        args, kwargs = map_leaves(lambda slot: operands[slot.place], self.arguments, _Slot)
        with contextlib.ExitStack() as stack:
            for device, dtype in self.mode.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            if self.mode.default_device != "cpu":
                stack.enter_context(torch.device(self.mode.default_device))
            return self.function(*args, **kwargs)

    def __call__(self, *given: Any) -> list[Any]:
        operands = [self._copy(x) if place in self.written else x for place, x in enumerate(given)]
        before = {place: operands[place].detach().clone() for place in self.written if self.is_partial}
        leaves = _leaves(self.invoke(operands))
        if [types.erase(_type_of(leaf)) for leaf in leaves] != self.expected:
            raise CaptureError(
                f"{name_of(self.function)} gave results of another number, rank or dtype than when it was captured; "
                "define it with `register_op`"
            )
        if any(operands[place].shape != given[place].shape for place in self.written):
            raise CaptureError(RESIZED)
        tensors = [x for x in _leaves(operands) if isinstance(x, torch.Tensor)]
        return [
            *(_own(leaves[place], tensors) for place in self.kept),
            *(operands[place] for place in self.written),
            *(changed_elements(old, operands[place]) for place, old in before.items()),
        ]

    def _copy(self, x: torch.Tensor) -> torch.Tensor:
        """A draw depends on the gaps of the tensor that it fills."""
        return x.new_empty_strided(x.shape, x.stride()).copy_(x) if self.has_effect and all(x.stride()) else x.clone()

    def view(self, base: torch.Tensor) -> Any:
        """The result itself, of an operator whose only result is a view of its only operand."""
        return _leaves(self.invoke([base]))[0]

    def __repr__(self) -> str:
        return name_of(self.function)


def changed_elements(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Where the bits differ. Storing only those leaves alone what another thread writes meanwhile."""
    if old.is_complex():
        return changed_elements(*(torch.view_as_real(x.detach().resolve_conj()) for x in (old, new))).any(-1)
    bits = INTEGERS[old.itemsize]
    return old.detach().view(bits) != new.detach().view(bits)


def _own(leaf: Any, operands: list[torch.Tensor]) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.clone() if any(private.share_storage(leaf, x) for x in operands) else leaf.resolve_conj()


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, (tuple, list)):
        return [leaf for item in result for leaf in _leaves(item)]
    return [] if result is None or result is NotImplemented else [result]


def _type_of(leaf: Any) -> Type:
    if isinstance(leaf, torch.Tensor):
        return type_of(leaf)
    if type(leaf) not in (bool, int, float):
        raise Unsupported(f"it gives a {type(leaf).__name__}, which a graph cannot hold")
    return ScalarType(type(leaf))


def _rebuild(result: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(result, (tuple, list)):
        items = [_rebuild(item, leaves) for item in result]
        return tuple(items) if isinstance(result, torch.Size) else type(result)(items)
    return result if result is None or result is NotImplemented else next(leaves)


def _is_static(x: Value) -> bool:
    return x.is_tensor and all(isinstance(dim, int) for dim in x.type.shape)


def _stand_in(type_: Type, examples: dict[Any, Any], guess: int, fill: int | None) -> Any:
    """A trial operand: a meta tensor if `fill` is None."""

    def size(dim: Any) -> int:
        if dim is None or dim in examples:
            return examples.get(dim, guess)
        return sizes.substitute(dim, {symbol: examples.get(symbol, guess) for symbol in sizes.symbols(dim)})  # type: ignore[return-value]

    if isinstance(type_, ListType):
        return [_stand_in(type_.item, examples, guess, fill) for _ in range(2)]
    if isinstance(type_, ScalarType):
        return size(type_.value) if type_.kind is int else 0.5 if type_.kind is float else False
    shape, dtype = [size(dim) for dim in type_.shape], to_torch_dtype(type_.dtype)
    if fill is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.full(shape, fill, dtype=dtype, device=type_.device)


def _trials(operands: list[Value]) -> Iterator[tuple[list[Any], bool]]:
    """Operands to try, and whether they are meta tensors. The example's sizes come first, where capture has them."""
    example = getattr(current(), "example", lambda value: None)
    numbers = {x: example(x) for x in operands if x.is_scalar}
    known = [size for x in operands if x.is_tensor for size in x.shape if isinstance(size, Value)]
    examples = {size.type.value: found for size in known if (found := example(size)) is not None}
    constants = [dim for x in operands for dim in types.dims(x.type) if isinstance(dim, int) and dim <= 4096]
    guesses = [(examples, _TRIAL_SIZES[0])]
    if not all(map(_is_static, operands)):
        guesses += [(hints, n) for hints in (examples, {}) for n in dict.fromkeys([*_TRIAL_SIZES, *constants])]
    # Autocast leaves meta tensors alone, and a factory with no tensor operand makes a real one anyway.
    on_meta = not MODE.get().autocast and any(x.is_tensor for x in operands)
    for hints, guess in guesses:
        for fill in (None, 0, 1)[not on_meta :]:
            with contextlib.suppress(RuntimeError):  # The guess makes a size negative.
                trial = [_stand_in(x.type, hints, guess, fill) for x in operands]
                if hints is examples:
                    trial = [t if numbers.get(x) is None else numbers[x] for x, t in zip(operands, trial, strict=True)]
                yield trial, fill is None


def _try(operator: Operator, trial: list[Any]) -> tuple[Any, private.Watcher]:
    devices = {x.device for x in _leaves(trial) if isinstance(x, torch.Tensor) and x.is_cuda}
    with contextlib.ExitStack() as stack:
        for scope in (torch.random.fork_rng(devices=list(devices)), torch.no_grad(), warnings.catch_warnings()):
            stack.enter_context(scope)
        map_leaves(lambda own: stack.callback(own.set_state, own.get_state()), operator.arguments, torch.Generator)
        warnings.simplefilter("ignore")
        with private.Watcher() as watcher:
            return operator.invoke(trial), watcher


def _failure(name: str, operands: list[Value], errors: list[tuple[Exception, bool]]) -> Exception:
    """What to raise when no trial ran. Eager's error is certain only if no size or element can have caused it."""
    error = next((error for error, on_meta in errors if not on_meta), None)
    if error is None:
        return Unsupported(f"no trial sizes fit this call of {name}")
    by_type = all(isinstance(e, (TypeError, NotImplementedError)) for e, on_meta in errors if not on_meta)
    by_shape = all(map(_is_static, operands)) and len({type(e) for e, _ in errors}) == 1 and errors[0][1]
    if (by_type or by_shape) and type(error) in _ERRORS:
        return CertainFailure(type(error), str(error))
    return Unsupported(f"{name} has no definition for these arguments, and a trial run of it failed: {error}")


def _separate(function: Any, args: Any, kwargs: Any) -> tuple[Operator, list[Value]]:
    args, kwargs = map_leaves(ops.known, (args, kwargs))
    operands = list(dict.fromkeys(values_in((args, kwargs))))
    return Operator(function, map_leaves(lambda x: _Slot(operands.index(x)), (args, kwargs)), MODE.get()), operands


def is_accepted(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether the call runs on some real tensors of these types. Meta kernels check less than real ones."""
    operator, operands = _separate(function, args, kwargs)
    for trial in (trial for trial, on_meta in _trials(operands) if not on_meta):
        with contextlib.suppress(Exception):  # PyTorch's answer to a wrong call, of whatever class.
            _try(operator, trial)
            return True
    return False


def opaque(function: Any, args: Any, kwargs: Any, cause: Exception | None = None) -> Any:
    """Emit the call as an opaque node. `cause` is why its definition, if it has one, gave up."""
    name, (operator, operands) = name_of(function), _separate(function, args, kwargs)
    errors: list[tuple[Exception, bool]] = []
    for trial, on_meta in _trials(operands):
        shapes = [getattr(x, "shape", None) for x in trial]
        try:
            result, watcher = _try(operator, trial)
        except Exception as error:
            errors.append((error, on_meta))
            continue
        if shapes != [getattr(x, "shape", None) for x in trial]:
            raise Unsupported(f"{name}: {RESIZED}")
        exact = on_meta and all(map(_is_static, operands))
        return _emit(operator, operands, trial, result, watcher, exact, kwargs.get("device"))
    raise _failure(name, operands, errors) from cause


def _emit(
    operator: Operator,
    operands: list[Value],
    trial: list[Any],
    result: Any,
    watcher: private.Watcher,
    exact: bool,
    device: Any,
) -> Any:
    name, leaves = name_of(operator.function), _leaves(result)

    def sharing(tensor: Any) -> list[int]:
        if not isinstance(tensor, torch.Tensor):
            return []
        held = [[x for x in _leaves(operand) if isinstance(x, torch.Tensor)] for operand in trial]
        return [place for place, tensors in enumerate(held) if any(private.share_storage(tensor, x) for x in tensors)]

    operator.written = sorted({place for tensor in watcher.written for place in sharing(tensor)})
    if any(operands[place].is_list for place in operator.written):
        raise Unsupported(f"{name} writes to the tensors of a list whose length is known only at run time")
    devices = [x.device for x in operands if x.is_tensor]
    home = max(devices, key=lambda each: each != "cpu") if devices and device is None else to_device(device)
    found = [_type_of(leaf) for leaf in leaves]
    found = [replace(t, device=home) if isinstance(t, TensorType) and t.device == "meta" else t for t in found]
    operator.expected = [types.erase(type_) for type_ in found]
    own = {at: place for at, leaf in enumerate(leaves) for place in operator.written if leaf is trial[place]}
    operator.kept = [at for at in range(len(leaves)) if at not in own]
    results = [found[at] if exact else operator.expected[at] for at in operator.kept]
    results += [operands[place].type for place in operator.written]
    stem = getattr(operator.function, "__name__", "").removeprefix("special_")
    operator.is_partial = not strides.is_pointwise(stem.removeprefix("__i").strip("_"))
    results += [replace(operands[place].type, dtype=DType.bool) for place in operator.written if operator.is_partial]
    operator.has_effect = effect = watcher.has_effect or not results
    values = ops.opaque(*operands, name=name, function=operator, results=tuple(results), effect=effect)
    made, rest = dict(zip(operator.kept, values, strict=False)), values[len(operator.kept) :]
    contents, masks = rest[: len(operator.written)], rest[len(operator.written) :]
    for place, value, mask in itertools.zip_longest(operator.written, contents, masks):
        tracked = not any(place in sharing(x) for x in watcher.untracked)
        storage.write(operands[place], value, tracked=tracked, mask=mask)
    for at, value in made.items():
        if bases := [operands[place] for place in sharing(leaves[at]) if operands[place].is_tensor]:
            made[at] = storage.parted(value, *bases)
        elif stem.startswith(("fft_", "rrelu")):  # Their strides depend on the operand's in ways of their own.
            continue
        elif order := strides.order_of_opaque(stem, at, leaves[at], home):
            made[at] = strides.in_order(value, order)
        elif (arranged := strides.as_eager(stem, value, operands, [value.node])) is not None:
            made[at] = arranged
    return _rebuild(result, (operands[own[at]] if at in own else made[at] for at in range(len(leaves))))
