"""The parts of a training step that reach into C++, or that would make lists of run-time length out of gradients.

Which parameters have a gradient may depend on the path that ran. Each is then handled under a branch of its own.
"""

from __future__ import annotations

import collections
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from anabranch.capture.builtins.registry import replaces, unwraps
from anabranch.capture.prelude import copying
from anabranch.torchlib import private


def as_written(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that has a model, without the model."""
    return function(*args, **kwargs)


def is_settled(value: Any) -> bool:
    """Whether the value is of one kind on all paths."""
    return True


def is_new(made: Any) -> bool:
    """Whether the captured code made this object."""
    return False


def require_no_nan(gradient: Any) -> None:
    if gradient.isnan().any():
        raise RuntimeError("anomaly detection: the backward pass returned nan values")


def run_gradient_hooks(hooks: tuple[Any, ...], gradient: torch.Tensor, keeps_history: bool) -> torch.Tensor:
    with torch.set_grad_enabled(keeps_history):
        for hook in hooks:
            changed = hook(gradient)
            if changed is not None:
                if (changed.dtype, changed.device, changed.shape) != (gradient.dtype, gradient.device, gradient.shape):
                    raise RuntimeError("a hook has changed the type or the size of a gradient")
                gradient = changed
        return gradient.clone()


def run_accumulation_hooks(hooks: tuple[Any, ...], leaf: torch.Tensor, keeps_history: bool) -> None:
    with torch.set_grad_enabled(keeps_history):
        for hook in hooks:
            if hook(leaf) is not None:
                raise RuntimeError("Tensor post accumulate grad hooks should return None.")


def _clear(parameter: torch.Tensor, set_to_none: bool) -> None:
    if set_to_none:
        parameter.grad = None
    elif parameter.grad is not None:
        parameter.grad.zero_()


@replaces(torch.optim.Optimizer.zero_grad)
def _clear_optimiser(optimiser: Any, set_to_none: bool = True) -> None:
    for group in optimiser.param_groups:
        for parameter in group["params"]:
            _clear(parameter, set_to_none)


@replaces(nn.Module.zero_grad)
def _clear_module(module: Any, set_to_none: bool = True) -> None:
    for parameter in module.parameters():
        _clear(parameter, set_to_none)


def _listed(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


@replaces(nn.utils.clip_grad_norm_)
def _clip_by_norm(
    parameters: Any, max_norm: Any, norm_type: Any = 2.0, error_if_nonfinite: bool = False, foreach: Any = None
) -> torch.Tensor:
    listed, order = _listed(parameters), float(norm_type)
    if isinstance(parameters, types.GeneratorType) and not listed:
        warnings.warn("`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=1)
    with torch.no_grad():
        norms = [torch.linalg.vector_norm(p.grad, order).to(listed[0].device) for p in listed if p.grad is not None]
        total = torch.linalg.vector_norm(torch.stack(norms), order) if norms else torch.tensor(0.0)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(f"The total norm of order {order} for gradients from `parameters` is non-finite")
        factor = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
        for parameter in listed:
            if parameter.grad is not None:
                parameter.grad.mul_(factor.to(parameter.device))
    return total


@replaces(nn.utils.clip_grad_value_)
def _clip_by_value(parameters: Any, clip_value: Any, foreach: Any = None) -> None:
    with torch.no_grad():
        for parameter in _listed(parameters):
            if parameter.grad is not None:
                parameter.grad.clamp_(-float(clip_value), float(clip_value))


def step_in_parts(step: Callable[..., Any], optimiser: Any, closure: Any = None) -> Any:
    """For an optimiser that updates each parameter without regard to the others."""
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    groups, state = optimiser.param_groups, optimiser.state
    settled = [[p for p in group["params"] if is_settled(p.grad) and is_settled(state.get(p))] for group in groups]
    _step_some(step, optimiser, list(zip(groups, settled, strict=True)))
    for group, done in zip(groups, map(set, settled), strict=True):
        for parameter in [p for p in group["params"] if p not in done]:
            if is_new(state):  # Otherwise each order in which the entries may appear would be a case of its own.
                state.setdefault(parameter, {})
            if parameter.grad is None:
                continue
            if parameter in state:
                _step_some(step, optimiser, [(group, [parameter])])
            else:
                _step_some(step, optimiser, [(group, [parameter])])
    return loss


def _step_some(step: Callable[..., Any], optimiser: Any, chosen: list[tuple[dict[str, Any], list[Any]]]) -> None:
    """A new entry joins the state when it is complete, so that the graph need not hold its earlier forms."""
    part, state = copying.shallow(optimiser), optimiser.state
    part.param_groups = [{**group, "params": parameters} for group, parameters in chosen]
    part.state = collections.defaultdict(dict)
    part.state.update([(p, state[p]) for _, parameters in chosen for p in parameters if p in state])
    as_written(step, part)
    for parameter, entry in part.state.items():
        if parameter not in state:
            state[parameter] = entry


class WatchedStep:
    """What a scheduler puts in place of its optimiser's `step`, without the weak reference."""

    def __init__(self, optimiser: Any) -> None:
        self.optimiser = optimiser
        setattr(self, private.IS_WATCHED_STEP, True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        setattr(self.optimiser, private.HAS_STEPPED, True)
        return type(self.optimiser).step(self.optimiser, *args, **kwargs)


def watch_steps(optimiser: Any) -> None:
    if not hasattr(optimiser.step, private.IS_WATCHED_STEP):
        optimiser.step = WatchedStep(optimiser)


@replaces(*private.CAPTURE_CHECKS)
def _check_nothing(optimiser: Any) -> None:
    """These concern CUDA graphs."""


@unwraps(private.hidden_from_dynamo(len))
def _not_hidden(fn: Any) -> Any:
    return fn
