"""What the releases of PyTorch do differently. Each answer comes from trying the one that is installed."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from anabranch.errors import raised_by


def _tensor(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _slope(function: Callable[[torch.Tensor], torch.Tensor], at: float) -> float:
    with torch.inference_mode(False), torch.enable_grad():
        x = _tensor(at).requires_grad_()
        return torch.autograd.grad(function(x), x)[0].item()


@functools.cache
def clamp_passes_at_bounds() -> bool:
    """Up to 2.13 the whole gradient passes there. Later none does for a number, a tensor gets half, and NaN passes."""
    return _slope(lambda x: x.clamp(min=0), 0.0) == 1


@functools.cache
def fmax_splits_ties() -> bool:
    """Up to 2.13 the first operand gets the whole gradient."""
    return _slope(lambda x: torch.fmax(x, x.detach()), 0.0) != 1


@functools.cache
def has_derivative(function: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """For an elementwise function. Some of Bessel's have one from 2.16."""
    with torch.inference_mode(False), torch.enable_grad():
        return function(_tensor(1).requires_grad_()).requires_grad


@functools.cache
def cholesky_solve_fills_the_square() -> bool:
    """Whether its gradient reaches the triangle of the factor that it does not read, as before 2.16."""

    def solve(x: torch.Tensor) -> torch.Tensor:
        ones = _tensor(1).expand(2, 2)
        return torch.cholesky_solve(ones, ones.tril().triu() + x * ones.triu(1)).sum()

    return _slope(solve, 0.0) != 0


@functools.cache
def negative_zero_has_an_angle() -> bool:
    return _tensor(-0.0).angle().item() != 0


@functools.cache
def error_of_an_integer_mean() -> type[Exception]:
    return raised_by(lambda: _tensor(1).long().mean()) or RuntimeError


@functools.cache
def error_of_subtracting_bools() -> type[Exception]:
    return raised_by(lambda: _tensor(1).bool() - 1) or RuntimeError


@functools.cache
def fft_takes_an_empty_batch() -> bool:
    return raised_by(lambda: torch.fft.fft(_tensor(0).expand(0, 2))) is None


@functools.cache
def attention_fuses_one_shared_head() -> bool:
    """Whether its result lies like the query if keys and values have one head for all, as from 2.14."""
    keys = _tensor(1).expand(1, 1, 2, 2).contiguous()
    queries = _tensor(1).expand(1, 2, 2, 2).contiguous().transpose(1, 2)
    with torch.autocast("cpu", enabled=False):
        return not torch.nn.functional.scaled_dot_product_attention(queries, keys, keys).is_contiguous()


def conv3d_keeps_its_format(dtype: torch.dtype, batch: int, kernel: int) -> bool:
    """Whether a small channels-last volume gives such a result. It depends on the processor and on the threads."""
    volumes = torch.ones(batch, 3, 3, 3, 2, dtype=dtype, device="cpu").movedim(-1, 1)
    with torch.autocast("cpu", enabled=False):
        return not torch.conv3d(volumes, volumes.new_ones(2, 2, kernel, kernel, kernel)).is_contiguous()
