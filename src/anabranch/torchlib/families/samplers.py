"""What `torch.distributions` calls beyond ordinary operators: its checks, and draws that eager makes one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from anabranch.ir import DType, Value, ops
from anabranch.ir.ops import draws
from anabranch.torchlib import blocks as b
from anabranch.torchlib import private
from anabranch.torchlib.arguments import alike, floats, real, require, require_all
from anabranch.torchlib.context import only
from anabranch.torchlib.convert import to_torch_dtype
from anabranch.torchlib.families.random import as_laid_out
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define


def _define_test(name: str, fn: str) -> None:
    @define(name)
    def test(x: Value) -> Value:
        only(x.dtype is DType.bool)
        return b.fold(x, fn)


_define_test(private.IS_ALL_TRUE, "all")
_define_test(private.IS_ANY_TRUE, "any")


def _parameters(generator: None, *tensors: Value) -> list[Value]:
    only(generator is None and alike(*tensors) in (DType.float32, DType.float64))
    return b.broadcast(*tensors)


@define(f"torch.{private.STANDARD_GAMMA}")
def standard_gamma(x: Value, generator: None = None) -> Value:
    return draws.sample(*_parameters(generator, x), kind="gamma")


@define("torch.poisson")
def poisson(x: Value, generator: None = None) -> Value:
    (rate,) = _parameters(generator, x)
    require_all(rate >= 0, "invalid Poisson rate, expected rate to be non-negative")
    return draws.sample(rate, kind="poisson")


@define("torch.binomial")
def binomial(count: Value, prob: Value, generator: None = None) -> Value:
    only(count.rank >= prob.rank)
    return draws.sample(*map(ops.detach, _parameters(generator, count, prob)), kind="binomial")


@define(f"torch.{private.SAMPLE_DIRICHLET}")
def dirichlet(x: Value, generator: None = None) -> Value:
    only(x.rank > 0 and x.device == "cpu")
    gammas = draws.sample(cast(ops.detach(*_parameters(generator, x)), DType.float64), kind="gamma")
    limits = torch.finfo(to_torch_dtype(x.dtype))
    return b.clip(cast(gammas / b.fold(gammas, "sum", [x.rank - 1], True), x.dtype), limits.tiny, 1 - limits.eps / 2)


@define(f"torch.{private.DIRICHLET_GRAD}")
def dirichlet_grad(x: Value, alpha: Value, total: Value) -> Value:
    floats(x, alpha, total)
    return cast(draws.beta_slope(*(cast(each, DType.float64) for each in (x, alpha, total))), x.dtype)


def _filled(x: Value, generator: None, kind: str, transform: Callable[[Value], Value]) -> Value:
    """Each element is a function of one float64 draw."""
    only(generator is None and x.device == "cpu")
    options = {"kind": kind, "dtype": DType.float64, "device": x.device}
    return cast(transform(as_laid_out(x, lambda shape: ops.random(0.0, 1.0, *shape, **options))), x.dtype)


@define("Tensor.cauchy")
def cauchy(x: Value, median: Any = 0.0, sigma: Any = 1.0, *, generator: None = None) -> Value:
    floats(x)
    require(real(sigma) > 0, "cauchy_ expects sigma > 0.0, but found sigma=", sigma)
    return _filled(x, generator, "uniform", lambda u: real(median) + real(sigma) * ops.tan(math.pi * (u - 0.5)))


@define("Tensor.log_normal")
def log_normal(x: Value, mean: Any = 1.0, std: Any = 2.0, *, generator: None = None) -> Value:
    floats(x)
    require(real(std) > 0, "log_normal_ expects std > 0.0, but found std=", std)
    return _filled(x, generator, "serial_normal", lambda z: ops.exp(z * real(std) + real(mean)))


@define("Tensor.geometric")
def geometric(x: Value, p: Any, *, generator: None = None) -> Value:
    only(x.dtype.is_float or x.dtype.is_integer)
    require((real(p) > 0) & (real(p) < 1), "geometric_ expects p to be in (0, 1), but got p=", p)
    return _filled(x, generator, "uniform", lambda u: ops.ceil(ops.log(u) / ops.apply("log1p", -real(p))))
