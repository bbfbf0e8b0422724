"""Parts of PyTorch that reach into its C++ state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import pure, replaces
from anabranch.capture.prelude import optimisers
from anabranch.torchlib import private

_HOOKS = private.MODULE_GLOBALS


@replaces(private.MODULE_CALL_BODY)
def _call_with_hooks(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    tables = [getattr(module, name) or _HOOKS[f"_global{name}"] for name in private.HOOK_TABLES]
    if torch.is_grad_enabled() and (tables[2] or tables[3]):
        intrinsics.refuse("a module has a backward hook, which a compiled backward pass would not run")
    pending = [key for key in module._forward_hooks if key in module._forward_hooks_always_called]
    if not pending:
        return _forward_with_hooks(module, args, kwargs, pending)
    try:
        return _forward_with_hooks(module, args, kwargs, pending)
    finally:
        for key in pending:  # Only an error leaves any.
            extra = (kwargs,) if key in module._forward_hooks_with_kwargs else ()
            module._forward_hooks[key](module, args, *extra, None)


def _forward_with_hooks(module: Any, args: Any, kwargs: Any, pending: list[int]) -> Any:
    for key, hook in (*_HOOKS["_global_forward_pre_hooks"].items(), *module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            changed = hook(module, args, kwargs)
            if changed is not None:
                args, kwargs = changed
        else:
            changed = hook(module, args)
            if changed is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
    result = module.forward(*args, **kwargs)
    for key, hook in (*_HOOKS["_global_forward_hooks"].items(), *module._forward_hooks.items()):
        if key in pending:
            pending.remove(key)
        with_kwargs = key in module._forward_hooks_with_kwargs or key in _HOOKS["_global_forward_hooks_with_kwargs"]
        changed = hook(module, args, kwargs, result) if with_kwargs else hook(module, args, result)
        if changed is not None:
            result = changed
    return result


@replaces(RemovableHandle.__init__)
def _new_handle(handle: Any, hooks_dict: Any, *, extra_dict: Any = None) -> None:
    """Without the weak references, and without the counter that all handles share."""
    extras = extra_dict if isinstance(extra_dict, list) else [] if extra_dict is None else [extra_dict]
    handle.id = intrinsics.new_hook_key()
    handle.hooks_dict_ref = lambda: hooks_dict
    handle.extra_dict_ref = tuple([lambda table=table: table for table in extras])


@replaces(nn.Module.__setattr__)
def _set_attribute(module: Any, name: str, value: Any) -> None:
    own = vars(module)
    if isinstance(value, nn.Parameter) or name in own.get("_parameters", ()):
        if value is not None and not isinstance(value, nn.Parameter):
            raise TypeError(f"cannot assign '{torch.typename(value)}' as parameter '{name}'")
        table, hooks = own["_parameters"], _HOOKS["_global_parameter_registration_hooks"]
    elif isinstance(value, nn.Module) or name in own.get("_modules", ()):
        if value is not None and not isinstance(value, nn.Module):
            raise TypeError(f"cannot assign '{type(value).__name__}' as child module '{name}'")
        table, hooks = own["_modules"], _HOOKS["_global_module_registration_hooks"]
    elif name in own.get("_buffers", ()):
        if value is not None and not isinstance(value, torch.Tensor):
            raise TypeError(f"cannot assign '{type(value).__name__}' as buffer '{name}'")
        table, hooks = own["_buffers"], _HOOKS["_global_buffer_registration_hooks"]
    else:
        return object.__setattr__(module, name, value)
    if hooks:
        intrinsics.refuse("a global registration hook would see this attribute of a module being set")
    own.pop(name, None)
    table[name] = value


def _is_converted(module: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Whether its tensors already have the device and the dtype that they would get."""
    usual = [getattr(cls, private.MODULE_CONVERSION) for cls in (nn.Module, nn.RNNBase)]
    if any(getattr(type(each), private.MODULE_CONVERSION) not in usual for each in module.modules()):
        return False
    pairs = [(x, convert(x)) for x in (*module.parameters(), *module.buffers())]
    has_dtype = [x.dtype == y.dtype or not (x.is_floating_point() or x.is_complex()) for x, y in pairs]
    return all(has_dtype) and all(x.device == y.device for x, y in pairs)


def _conversion(name: str) -> None:
    original = getattr(nn.Module, name)

    @replaces(original)
    def convert(module: Any, *args: Any, **kwargs: Any) -> Any:
        if "memory_format" not in kwargs and _is_converted(module, lambda x: getattr(x, name)(*args, **kwargs)):
            return module
        return optimisers.as_written(original, module, *args, **kwargs)


for _name in ("to", "cpu", "cuda", "float", "double", "half", "bfloat16"):
    _conversion(_name)
pure(private.PARSE_CONVERSION)


@replaces(torch.manual_seed, torch.seed, torch.set_rng_state, torch.get_rng_state)
def _seed(*args: Any) -> Any:
    intrinsics.refuse("the random generator is seeded or saved inside the compiled code")


@replaces(torch.inference_mode.__enter__)
def _enter_inference(context: Any) -> None:
    context.previous = torch.is_grad_enabled(), intrinsics.swap_inference(context.mode)
    private.SET_GRAD_ENABLED(not context.mode)


@replaces(torch.inference_mode.__exit__)
def _exit_inference(context: Any, *error: Any) -> None:
    intrinsics.swap_inference(context.previous[1])
    private.SET_GRAD_ENABLED(context.previous[0])


@replaces(torch.autocast.__init__)
def _autocast(
    context: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> None:
    usable = device_type == "cpu" or (device_type == "cuda" and torch.cuda.is_available())
    context.device, context.fast_dtype = device_type, dtype or torch.get_autocast_dtype(device_type)
    context._cache_enabled = intrinsics.caches_weights() if cache_enabled is None else cache_enabled
    context._enabled = enabled and usable and context.fast_dtype in (torch.bfloat16, torch.float16)


@replaces(torch.autocast.__enter__)
def _enter_autocast(context: Any) -> Any:
    context.previous = intrinsics.get_autocast()
    context.previous_cache = intrinsics.open_weight_cache(context, context._cache_enabled)
    others = [pair for pair in context.previous if pair[0] != context.device]
    intrinsics.set_autocast((*others, (context.device, context.fast_dtype)) if context._enabled else tuple(others))
    return context


@replaces(torch.autocast.__exit__)
def _exit_autocast(context: Any, *error: Any) -> None:
    intrinsics.set_autocast(context.previous)
    intrinsics.close_weight_cache(context, context.previous_cache)


@replaces(
    torch.profiler.record_function.__enter__,
    torch.profiler.record_function.__exit__,
    torch.profiler.record_function.__init__,
)
def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _checker(check: Any, kind: type[Exception]) -> None:
    @replaces(check)
    def checker(condition: Any, message: Any = None) -> None:
        if not condition:
            raise kind(message() if callable(message) else message or "Expected cond to be True, but got False.")


for _check, _kind in private.CHECKS.items():
    _checker(_check, _kind)


@replaces(private.CHECK_IS_SIZE)
def _check_is_size(size: Any, message: Any = None, *, max: Any = None) -> None:
    if size < 0 or (max is not None and size > max):
        raise RuntimeError("Expected cond to be True, but got False.")


def _converted(tensors: Any, dtype: torch.dtype, rank: int) -> list[torch.Tensor]:
    return [y.to(dtype) for x in tensors if (y := intrinsics.of_rank(x, rank)) is not None]


def _others(items: list[Any], classes: tuple[type, ...]) -> list[Any]:
    return [item for item in items if not isinstance(item, classes)]


def without_placeholders(items: list[Any], classes: tuple[type, ...]) -> list[Any]:
    """The same items, in a list whose type no longer allows for these classes."""
    kept = intrinsics.afresh(_others, items, classes)
    intrinsics.require(len(kept) == len(items), "a list that is passed to PyTorch still holds a placeholder")
    return kept


def row_by_row(x: torch.Tensor) -> list[Any]:
    """`tolist`, with a list of its own for each row."""
    return [row.tolist() for row in x]


def from_mixed_numbers(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor` or its like, whose last argument is a list of ints and floats."""
    *others, numbers = args
    ints = [number for number in numbers if isinstance(number, int)]
    if ints and len(ints) == len(numbers):
        return function(*others, ints, **kwargs)
    for number in ints:
        intrinsics.require(abs(number) <= 2**53, "a list of floats holds an int that is no exact float")
    return function(*others, [float(number) for number in numbers], **kwargs)


def join_unlike(join: Any, dtypes: Any, ranks: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`stack` or `cat`, on one path for each dtype and rank that the result may have."""
    if not tensors:
        return join([], *args, **kwargs)
    common, left_out = tensors[0].dtype, 0
    for x in tensors:
        common = torch.promote_types(common, x.dtype)
        left_out += join is not torch.stack and len(ranks) > 1 and x.shape == (0,)
    for dtype in dtypes:
        for rank in ranks if common is dtype else ():
            alike = intrinsics.afresh(_converted, tensors, dtype, rank)
            if alike and len(alike) + (0 if rank == 1 else left_out) == len(tensors):
                if rank == 1 or 1 not in ranks or not left_out:
                    return join(alike, *args, **kwargs)
                empty = torch.cat(intrinsics.afresh(_converted, tensors, dtype, 1))  # It still gets a gradient.
                return join([join(alike, *args, **kwargs), empty], *args, **kwargs)
    raise RuntimeError("Tensors must have the same number of dimensions")


@replaces(torch.cond)
def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


@replaces(torch.while_loop)
def _while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    while cond_fn(*carried_inputs):
        carried_inputs = body_fn(*carried_inputs)
    return carried_inputs


@replaces(private.MAP)
def _map(f: Any, xs: Any, *args: Any) -> Any:
    if not isinstance(xs, torch.Tensor):
        intrinsics.refuse("`map` is given several tensors to walk")
    return torch.stack([f(row, *args) for row in xs])


@replaces(torch.sym_max)
def _sym_max(a: Any, b: Any) -> Any:
    return max(float(a), float(b)) if isinstance(a, float) or isinstance(b, float) else max(a, b)


@replaces(torch.sym_min)
def _sym_min(a: Any, b: Any) -> Any:
    return min(float(a), float(b)) if isinstance(a, float) or isinstance(b, float) else min(a, b)


class Reference:
    """Acts as a `weakref.ref` whose object is alive."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __call__(self) -> Any:
        return self.target
