"""Random numbers, drawn with the calls that eager's CPU kernels make, so that a seed gives the same ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anabranch.errors import CaptureError
from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import (
    Number,
    floats,
    integer,
    integers,
    is_sequence,
    is_tensor,
    real,
    require,
    require_all,
    same,
    same_shape,
    spread,
)
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import only
from anabranch.torchlib.convert import default_float
from anabranch.torchlib.fallback import RESIZED
from anabranch.torchlib.families.factories import like, placement
from anabranch.torchlib.families.pointwise import div
from anabranch.torchlib.families.sorting import order_of, search
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define

_RANGES: dict[str, Callable[[Number, Number], Any]] = {
    "uniform": lambda low, high: low <= high,
    "normal": lambda mean, deviation: deviation >= 0,
    "exponential": lambda rate, _: rate > 0,
    "bernoulli": lambda chance, _: (chance >= 0) & (chance <= 1),
}


def _draw(kind: str, first: Number, second: Number, shape: Sequence[Number], dtype: DType, device: str) -> Value:
    only(dtype.is_float or kind in ("integer", "permutation", "bernoulli"))
    # A check of its own, unlike the draw, can be tried ahead for a handler.
    require(_RANGES.get(kind, lambda a, b: True)(first, second), f"the parameters do not fit the {kind} distribution")
    for size in shape:
        require(size >= 0, "Trying to create tensor with negative dimension ", size)
    return ops.random(first, second, *shape, kind=kind, dtype=dtype, device=device)


def _fitting(into: Value, shape: Sequence[Number], dtype: DType, device: str) -> Value:
    """The `out` of a draw, which eager fills as the in-place variant would."""
    fits = same_shape(into.shape, shape)
    only(fits is not False and into.dtype is dtype and into.device == device)
    require(fits, RESIZED, kind=CaptureError)
    return into


def draw_like(x: Value, kind: str, first: Number, second: Number = 0.0, shape: Sequence[Number] | None = None) -> Value:
    if shape is not None:
        return _draw(kind, first, second, shape, x.dtype, x.device)
    return as_laid_out(x, lambda shape: _draw(kind, first, second, shape, x.dtype, x.device))


def as_laid_out(x: Value, draw: Callable[[list[Number]], Value], memory_format: Any = None) -> Value:
    """Eager fills a tensor like `x` in the order of its memory."""
    drawn = draw(list(x.shape))
    return drawn if x.rank < 2 or memory_format is torch.contiguous_format else ops.arranged(drawn, x, rule="filled")


def _standard(name: str, kind: str) -> None:
    @define(f"torch.{name}", fills=True)
    def make(*sizes: Any, size: Any = None, generator: None = None, into: Any = None, **options: Any) -> Value:
        only(generator is None)
        shape, place = spread(sizes, size), placement(default_float(), **options)
        if into is not None:
            return (normal_ if kind == "normal" else uniform)(_fitting(into, shape, **place))
        return _draw(kind, 0.0, 1.0, shape, **place)

    @define(f"torch.{name}_like", view=True)
    @like
    def make_like(x: Value, *, generator: None = None, **options: Any) -> Value:
        only(generator is None)
        return as_laid_out(
            x,
            lambda shape: _draw(kind, 0.0, 1.0, shape, **placement(x.dtype, x.device, **options)),
            options.get("memory_format"),
        )


_standard("rand", "uniform")
_standard("randn", "normal")


def _integers(low: Any, high: Any, shape: Sequence[Number], dtype: DType, device: str) -> Value:
    low, high = integer(low), integer(high)
    require(low < high, "random_ expects 'from' to be less than 'to', but got from=", low, " >= to=", high)
    require(dtype is not DType.bool or (low >= 0) & (high <= 2), "from or to - 1 is out of bounds for bool")
    return _draw("integer", low, high, shape, dtype, device)


@define("torch.randint", fills=True)
def randint(
    *args: Any,
    low: Any = 0,
    high: Any = None,
    size: Any = None,
    generator: None = None,
    into: Any = None,
    **options: Any,
) -> Value:
    *bounds, size = args if size is None else (*args, size)
    bounds += [] if high is None else [high]
    low, high = bounds if len(bounds) == 2 else (low, *bounds)
    only(generator is None and is_sequence(size))
    shape, place = integers(size), placement(DType.int64, **options)
    return _integers(low, high, shape, **place) if into is None else random_(_fitting(into, shape, **place), low, high)


@define("torch.randint_like", view=True)
@like
def randint_like(x: Value, *bounds: Any, low: Any = 0, high: Any = None, **options: Any) -> Value:
    given = bounds if high is None else (*bounds, high)
    low, high = given if len(given) == 2 else (low, *given)
    return as_laid_out(
        x,
        lambda shape: _integers(low, high, shape, **placement(x.dtype, x.device, **options)),
        options.get("memory_format"),
    )


@define("Tensor.random")
def random_(x: Value, first: Any, to: Any = None) -> Value:
    return randint_like(x, first, *([] if to is None else [to]))


@define("torch.randperm")
def randperm(n: Any, *, generator: None = None, **options: Any) -> Value:
    only(generator is None)
    return _draw("permutation", 0, 0, [integer(n)], **placement(DType.int64, **options))


@define("Tensor.uniform")
def uniform(x: Value, low: Any = 0.0, to: Any = 1.0, *, generator: None = None) -> Value:
    only(generator is None)
    return draw_like(x, "uniform", real(low), real(to))


@define("Tensor.normal")
def normal_(x: Value, mean: Any = 0.0, std: Any = 1.0, *, generator: None = None) -> Value:
    only(generator is None)
    require(real(std) >= 0, "normal expects std >= 0.0, but found std ", std)
    return b.either(
        ops.has_order(x, order=tuple(range(x.rank))),
        lambda: draw_like(x, "normal", real(mean), real(std), x.shape),
        lambda: draw_like(x, "serial_normal", real(mean), real(std)),
    )


@define("Tensor.exponential")
def exponential(x: Value, lambd: Any = 1.0, *, generator: None = None) -> Value:
    only(generator is None)
    return draw_like(x, "exponential", real(lambd))


@define("torch.normal", fills=True)
def normal(
    mean: Any = 0.0, std: Any = 1.0, size: Any = None, *, generator: None = None, into: Any = None, **options: Any
) -> Value:
    def draw(centre: Number, deviation: Number, shape: Sequence[Number], dtype: DType, device: str) -> Value:
        if into is None:
            return _draw("normal", centre, deviation, shape, dtype, device)
        return normal_(_fitting(into, shape, dtype, device), centre, deviation)

    only(generator is None)
    if size is not None:
        return draw(real(mean), real(std), integers(size), **placement(default_float(), **options))
    only(not options)
    if not is_tensor(std):
        return draw(0.0, real(std), mean.shape, mean.dtype, mean.device) + ops.detach(mean)
    only(not is_tensor(mean) or mean.dtype is std.dtype)
    floats(std)
    require_all(std >= 0, "normal expects all elements of std >= 0.0")
    noise = draw(0.0, 1.0, b.broadcast_shape(std.shape, mean.shape if is_tensor(mean) else ()), std.dtype, std.device)
    return noise * ops.detach(std) + (ops.detach(mean) if is_tensor(mean) else real(mean))


def _require_chances(chances: Value) -> None:
    """A check that can be tried ahead for a handler. Eager has drawn for the elements before the first wrong one."""

    def fail() -> list[Value]:
        ops.bernoulli(chances)
        structure.require(False, RuntimeError, "Expected p_in >= 0 && p_in <= 1 to be true")
        return []

    floats(chances)
    structure.branch(ops.item(b.fold((chances >= 0) & (chances <= 1), "all")), list, fail)


def _by_chances(chances: Value) -> Value:
    _require_chances(chances)
    return ops.bernoulli(chances)


@define("bernoulli", fills=True)
def bernoulli(x: Value, p: Any = None, *, generator: None = None, into: Any = None) -> Value:
    only(generator is None)
    if into is not None:
        return bernoulli_(_fitting(into, x.shape, x.dtype, x.device), x if p is None else p)
    if p is None:
        return _by_chances(ops.detach(x))
    if is_tensor(p):
        return cast(_by_chances(b.expand(ops.detach(p), x.shape)), x.dtype)
    return draw_like(x, "bernoulli", real(p), shape=x.shape)


@define("Tensor.bernoulli_", in_place=True)
def bernoulli_(x: Value, p: Any = 0.5, *, generator: None = None) -> Value:
    only(generator is None)
    if not is_tensor(p):
        return draw_like(x, "bernoulli", real(p))
    chances = b.expand(ops.detach(p), x.shape)

    def by_memory() -> Value:
        """Each element still has its own chance, so the draws are PyTorch's fractions, laid out like `x`."""
        dtype = DType.float64 if p.dtype is DType.float64 else DType.float32
        fractions = as_laid_out(x, lambda shape: _draw("uniform", 0.0, 1.0, shape, dtype, x.device))
        return cast(fractions < cast(chances, dtype), x.dtype)

    _require_chances(chances)
    is_plain = x.device != "cpu" or ops.has_order(x, order=tuple(range(x.rank)))
    return b.either(is_plain, lambda: cast(ops.bernoulli(chances), x.dtype), by_memory)


@define("multinomial")
def multinomial(x: Value, num_samples: Any, replacement: Any = False, *, generator: None = None) -> Value:
    only(generator is None and x.rank in (1, 2) and x.dtype.is_float)
    x, count, last = ops.detach(x), integer(num_samples), x.rank - 1
    require(count > 0, "cannot sample n_sample <= 0 samples")
    require(True if replacement else count <= x.size(last), "cannot sample more than there are without replacement")
    require_all((x >= 0) & (x < math.inf), "probability tensor contains either `inf`, `nan` or element < 0")
    require_all(b.fold(x, "sum", [last]) > 0, "invalid multinomial distribution (sum of probabilities <= 0)")

    def by_race() -> Value:
        keys = x / draw_like(x, "exponential", 1.0)
        if same(count, 1) is True:
            return b.unsqueeze(ops.arg_reduce(keys, fn="max", axis=last)[1], last)
        return order_of(keys, last, count, True, "topk")

    def by_search() -> Value:
        only(x.device == "cpu")
        running = ops.scan(cast(x, DType.float32) if x.dtype.is_half else x, fn="rounded_sum", axis=last)
        shares = cast(running / b.narrow(running, last, x.size(last) - 1, 1), DType.float64)
        return search(shares, _draw("uniform", 0.0, 1.0, [*x.shape[:-1], count], DType.float64, x.device), False)

    return b.either(count > 1, by_search, by_race) if replacement else by_race()


def _noisy(x: Value, p: Any, train: Any, channels: bool, apply: Callable[[Value, Number], Value], kind: Any) -> Value:
    """The frame of every dropout: `apply` gets a mask of ones and zeros, and the chance of a zero."""
    p = real(p)
    require((p >= 0) & (p <= 1), "dropout probability has to be between 0 and 1, but got ", p, kind=kind)
    if ops.known(train) is False or same(p, 0) is True:
        return x
    only(x.dtype.is_float and x.device == "cpu" and (x.rank >= 2 or not channels))
    shape = [*x.shape[:2], *[1] * (x.rank - 2)] if channels else None

    def drop() -> Value:
        return b.either(p < 1, lambda: apply(draw_like(x, "bernoulli", 1 - p, shape=shape), p), lambda: x * 0)

    return b.either((p > 0) & train, drop, lambda: x)


def dropout(x: Value, p: Any, train: Any, channels: bool = False, kind: Any = RuntimeError) -> Value:
    return _noisy(x, p, train, channels, lambda mask, p: x * div(mask, 1 - p), kind)


def alpha_dropout(x: Value, p: Any, train: Any, channels: bool = False, kind: Any = RuntimeError) -> Value:
    def apply(mask: Value, p: Number) -> Value:
        saturation = 1.7580993408473766  # Of SELU, negated.
        scale = 1 / ops.apply("sqrt", (saturation * saturation * p + 1) * (1 - p))
        return x * (mask * scale) + ((mask - 1) * (saturation * scale) + saturation * scale * p)

    return _noisy(x, p, train, channels, apply, kind)


def _define_dropout(name: str, emit: Callable[..., Value], channels: bool) -> None:
    def kernel(x: Value, p: Any, train: Any) -> Value:
        return emit(x, p, train, channels)

    define(f"torch.{name}", view=True)(kernel)
    define(f"torch.{name}_", in_place=True, view=True)(kernel)


_define_dropout("dropout", dropout, False)
_define_dropout("feature_dropout", dropout, True)
_define_dropout("alpha_dropout", alpha_dropout, False)
_define_dropout("feature_alpha_dropout", alpha_dropout, True)
define("F.dropout", view=True)(lambda x, p=0.5, training=True: dropout(x, p, training, kind=ValueError))


@define("torch.rrelu F.rrelu")
def rrelu(x: Value, lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False) -> Value:
    only(not training and x.dtype.is_float)
    require(real(lower) <= real(upper), "Lower bound should be less than or equal to the upper bound")
    return where(x > 0, x, x * ((real(lower) + real(upper)) / 2))
