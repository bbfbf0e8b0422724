"""What the generated Python calls where no single PyTorch function has an operation's meaning and errors."""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Sequence
from time import monotonic_ns
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as torch_grad

from anabranch.backends import timeline
from anabranch.backends.host import Commit
from anabranch.ir.interface.arrays import as_complex, as_pairs
from anabranch.ir.ops import PROBED_ERRORS
from anabranch.torchlib import private

# PyTorch applies fewer writes than this in order, on one thread.
SERIAL_ELEMENTS = 3000
SAMPLERS: dict[str, Any] = {
    "gamma": private.find(f"torch:{private.STANDARD_GAMMA}", "a gamma draw"),
    "poisson": torch.poisson,
    "binomial": torch.binomial,
}
_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}


def _holds(holder: Any, value: Any) -> bool:
    if holder is value:
        return True
    if isinstance(holder, Tensor):
        return isinstance(value, Tensor) and private.share_storage(holder, value)
    if not isinstance(holder, list) or not holder:
        return False
    if isinstance(value, list) and isinstance(holder[0], Tensor | int | float):
        return False
    return any(_holds(item, value) for item in holder)


def _copy(value: Any) -> Any:
    return list(map(_copy, value)) if isinstance(value, list) else value.clone() if isinstance(value, Tensor) else value


def apart(x: Tensor, base: Tensor) -> Tensor:
    """`x`, in memory that a change of `base` leaves alone."""
    return x.clone() if private.share_storage(x, base) else x


class Stores(dict[int, Any]):
    """The latest `store` of each result, until it is committed."""

    commit: Commit | None = None
    memory: Any = None  # An `inputs.Memory`, which every function of the run needs too.

    def flush(self, changing: Collection[int] = ()) -> None:
        """The results that the run may yet change in place go out as copies."""
        if self and self.commit is not None:
            latest = {slot: _copy(value) if slot in changing else value for slot, value in self.items()}
            self.clear()
            self.commit(latest)

    def hold(self, value: Any, slots: Collection[int], replaced: int | None) -> bool:
        """Whether one of these needs the value as it is. One that its changed form replaces at once does not."""
        return any(_holds(self.get(slot), value) for slot in slots if slot != replaced or self.get(slot) is not value)


def record(name: str, locations: Any, start: int) -> None:
    if (spans := timeline.spans) is not None:
        spans.append(timeline.Span(name, "kernel", locations, threading.get_native_id(), start, monotonic_ns() - start))


def failure_code(error: Exception) -> int:
    return next(code for code, kind in enumerate(PROBED_ERRORS, 1) if isinstance(error, kind))


def sizes(*shape: int) -> tuple[int, ...]:
    """PyTorch would read -1 as a size to infer."""
    if min(shape) < 0:
        raise RuntimeError(f"a tensor cannot have the shape {list(shape)}")
    return shape


def full(shape: Sequence[int], value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    try:
        return torch.full(shape, value, dtype=dtype, device=device)
    except RuntimeError:  # `cast` wraps or saturates where `torch.full` refuses.
        wide = torch.float64 if isinstance(value, float) else torch.int64
        return torch.full(shape, value, dtype=wide, device=device).to(dtype)


def random(
    kind: str, a: Any, b: Any, shape: Sequence[int], dtype: torch.dtype, device: Any, generator: Any = None
) -> Tensor:
    if kind == "permutation":
        return torch.randperm(shape[0], dtype=dtype, device=device, generator=generator)
    if kind == "serial_normal":  # PyTorch draws one element at a time for a tensor with gaps.
        spaced = torch.empty((*shape, 2), dtype=dtype, device=device)[..., 0]
        return spaced.normal_(a, b, generator=generator).clone()
    made = torch.empty(shape, dtype=dtype, device=device)
    if kind in ("exponential", "bernoulli"):
        return (made.exponential_ if kind == "exponential" else made.bernoulli_)(a, generator=generator)
    fill: Any = made.uniform_ if kind == "uniform" else made.normal_ if kind == "normal" else made.random_
    return fill(a, b, generator=generator)


def window(x: Tensor, axis: int, start: int, count: int, step: int) -> Tensor:
    length = x.shape[axis]
    if count < 0 or step < 1 or (count and not 0 <= start < length - (count - 1) * step):
        raise RuntimeError(f"{count} elements from {start} in steps of {step} do not fit in {length}")
    if step == 1 or count <= 1:
        return x.narrow(axis, start if count else 0, count)
    return x[(*[slice(None)] * axis, slice(start, start + (count - 1) * step + 1, step))]


def _unwrapped(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Negative indices moved out of range, so that the kernel refuses them with no value read on the host."""
    return tuple(at.masked_fill(at < 0, x.shape[axis]) for axis, at in enumerate(indices))


def index(x: Tensor, indices: tuple[Tensor, ...], wrap: bool, error: type[Exception]) -> Tensor:
    try:
        if wrap or len(indices) > 1:
            return x[indices if wrap else _unwrapped(x, indices)]
        (at,) = indices
        if at.dim() == 1:
            return x.index_select(0, at)
        return x.index_select(0, at.reshape(-1)).reshape((*at.shape, *x.shape[1:]))
    except (IndexError, RuntimeError) as failure:
        raise error(str(failure)) from None


def index_put(
    base: Tensor, value: Tensor, indices: tuple[Tensor, ...], combine: str, wrap: bool, error: type[Exception]
) -> Tensor:
    """It may change `base` in place."""
    try:
        places = indices[0].shape if len(indices) == 1 else torch.broadcast_shapes(*(at.shape for at in indices))
    except RuntimeError as failure:
        raise error(str(failure)) from None
    rest, count = base.shape[len(indices) :], math.prod(places)
    value = value.expand((*places, *rest))
    in_order = count <= 1 or (len(places) == 1 and value.numel() < SERIAL_ELEMENTS) or not base.is_cpu
    try:
        if combine == "add" or (combine == "set" and in_order):
            return base.index_put_(indices if wrap else _unwrapped(base, indices), value, combine == "add")
        rows = math.prod(base.shape[: len(indices)])
        flat: Any = 0
        outside: Any = False
        for at, length in zip(indices, base.shape, strict=False):
            at = torch.where(at < 0, at + length, at) if wrap else at
            flat, outside = flat * length + at, outside | (at < 0) | (at >= length)
        flat = flat.masked_fill(outside, rows).reshape(count, *[1] * len(rest)).expand(count, *rest)
        base, value = base.contiguous(), value.reshape(count, *rest)
        if combine == "set":
            base.view(rows, *rest).scatter_(0, flat, value)
        else:
            base.view(rows, *rest).scatter_reduce_(0, flat, value, _REDUCTIONS[combine])
        return base
    except (IndexError, RuntimeError) as failure:
        raise error(str(failure)) from None


def product(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, dtype=x.dtype)
    return x


def argsort(x: Tensor, count: int, axis: int, descending: bool, ties: str) -> Tensor:
    if not 0 <= count <= x.shape[axis]:
        raise RuntimeError("selected index k out of range")
    if ties.endswith("topk"):
        return x.topk(count, axis, descending, sorted=ties == "topk").indices
    return x.argsort(dim=axis, descending=descending, stable=ties == "stable").narrow(axis, 0, count)


def rounded_sum(x: Tensor, axis: int) -> Tensor:
    """PyTorch has no such kernel. Only draws on the CPU ask for it."""
    return torch.from_numpy(x.numpy(force=True).cumsum(axis))


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None, *, causal: bool) -> Tensor:
    if mask is not None and causal:
        seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
        mask, causal = mask & seen if mask.dtype is torch.bool else torch.where(seen, mask, -math.inf), False
    if k.shape[-2] != v.shape[-2]:
        raise RuntimeError(f"there are {k.shape[-2]} keys and {v.shape[-2]} values")
    mask = mask if mask is None else torch.atleast_2d(mask)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)


def _max_pool(x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, with_places: bool) -> Any:
    """The result, and the input with any padding that is too wide for PyTorch."""
    if any(2 * pad > size for pad, size in zip(padding, kernel, strict=True)):
        x, padding = F.pad(x, [pad for pad in reversed(padding) for _ in range(2)], value=-math.inf), 0
    pools: list[Any] = [F.max_pool1d, F.max_pool2d, F.max_pool3d]
    return pools[len(kernel) - 1](x, kernel, stride, padding, dilation, return_indices=with_places), x


def max_pool(x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Tensor:
    return _max_pool(x, kernel, stride, padding, dilation, False)[0]


def max_pool_gradient(g: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Tensor:
    (_, places), padded = _max_pool(x, kernel, stride, padding, dilation, True)
    made = x.new_zeros(padded.shape)
    made.flatten(2).scatter_add_(2, places.flatten(2), g.flatten(2))
    return made if padded is x else F.pad(made, [-pad for pad in reversed(padding) for _ in range(2)])


def conv_transpose(g: Tensor, weight: Tensor, *space: int, geometry: tuple[Any, ...]) -> Tensor:
    shape = g.shape[0], weight.shape[1] * geometry[-1], *space
    return getattr(torch_grad, f"conv{len(space)}d_input")(shape, weight, g, *geometry)


def conv_weight_gradient(x: Tensor, g: Tensor, *kernel: int, geometry: tuple[Any, ...]) -> Tensor:
    shape = g.shape[1], x.shape[1] // geometry[-1], *kernel
    return getattr(torch_grad, f"conv{len(kernel)}d_weight")(x, shape, g, *geometry)


def normalise(x: Tensor, mean: Tensor, scale: Tensor, weight: Any = None, bias: Any = None) -> Tensor:
    made = (x - mean).mul_(scale if weight is None else scale * weight)
    return made if bias is None else made.add_(bias)


def fft(x: Tensor, length: int, kind: str) -> Tensor:
    if kind == "real_inverse":
        return torch.fft.irfft(as_complex(x), length, norm="forward")
    if kind == "inverse":
        return as_pairs(torch.fft.ifft(as_complex(x), length, norm="forward"))
    return as_pairs(torch.fft.rfft(x, length) if kind == "real_forward" else torch.fft.fft(as_complex(x), length))


def list_slice(items: list[Any], start: int, count: int, step: int) -> list[Any]:
    places = [start + offset * step for offset in range(count)]
    if places and min(places[0], places[-1]) < 0:
        raise IndexError("list index out of range")
    return [items[place] for place in places]


def list_tensor(items: list[Any], wide: torch.dtype, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(items, dtype=wide, device="cpu").to(device, dtype)
