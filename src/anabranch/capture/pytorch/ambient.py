"""State of the thread that a program reads and sets: PyTorch's modes and settings, and context variables."""

from __future__ import annotations

import contextvars
import functools
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import builtin, inspects
from anabranch.capture.interpreter import constants, variables
from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.interpreter.values import CONTENTS, MISSING, Record
from anabranch.capture.plan import site_of
from anabranch.guards import Predicate
from anabranch.ir.explaining import is_in_library
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def begin(m: Machine) -> None:
    """Guard the modes that the call starts in."""
    outside = m.outside

    def guarded(function: Any, label: str) -> Any:
        value = function()
        outside.guards.add(outside.call(function, label=label).path, Predicate.EQUALS, value, label, at_entry=True)
        return value

    autocast = guarded(intrinsics.get_autocast, "autocast") if guarded(private.ANY_AUTOCAST, "autocast") else ()
    has_modes = guarded(private.FUNCTION_MODES, "the default device")
    # Under a tool that must see each operation, no graph serves a call.
    tool = "a tool of PyTorch's"
    for probe in (
        private.DISPATCH_MODES,
        private.TRANSFORMS,
        private.TRACING,
        *[private.active_tool] * bool(has_modes),
    ):
        guarded(probe, tool)
    scope, name = private.FORWARD_MODE
    outside.guards.add(outside.guards.constant(scope).entry(name), Predicate.IS, scope.get(name, MISSING), tool)
    device = guarded(torch.get_default_device, "the default device") if has_modes else "cpu"
    modes = {"grad": guarded(torch.is_grad_enabled, "the grad mode"), "autocast": autocast, "device": str(device)}
    m.heap.fields[id(m.ambient)] = (
        modes
        | {"inference": None, "outer devices": (), "weight cache": None, "NumPy error": ()}
        | {"dtype": guarded(torch.get_default_dtype, "the default dtype")}
    )
    m.plan.tracks_gradients |= modes["grad"]


def end(m: Machine, start: Any) -> None:
    if m.outside.meets_numpy and not {"ignore", "warn"}.issuperset(m.outside.answer(np.geterr).values()):
        raise Refusal("`np.seterr` asks for more than a warning, and a graph does not report NumPy's errors")
    for (owner, key), first in m.heap.changes(start).items():
        if owner == id(m.ambient) and type(key) is not tuple and m.refine(m.heap.get((owner, key))) != first:
            what = f"PyTorch's {key} mode" if isinstance(key, str) else f"the context variable {key.name}"
            raise Refusal(
                f"the call leaves {what} changed", "change it in a `with` block, or outside the compiled code"
            )


def guard_current_devices(m: Machine) -> None:
    """A device without a number, such as "cuda", is whichever is current, and the graph names it with its number."""
    kinds = {x.device.partition(":")[0] for node in m.module.walk() for x in node.results if x.is_tensor}
    for kind in sorted(kinds - {"cpu"}):
        if current := getattr(getattr(torch, kind, None), "current_device", None):
            label = f"the current {kind} device"
            m.outside.guard(m.outside.call(current, label=label), Predicate.EQUALS, current())


@functools.cache
def _mode(*settings: Any) -> torchlib.Mode:
    return torchlib.Mode(*settings)


def mode(m: Machine) -> torchlib.Mode:
    """Inside an operation. Where no gradient is ever taken, nothing needs to be detached."""
    modes = m.heap.fields[id(m.ambient)]
    grad = not m.plan.tracks_gradients or (m.decide(modes["grad"]) and not modes["inference"])
    dtype, autocast = m.concrete(modes["dtype"]), m.concrete(modes["autocast"])
    fuses_attention = m.concrete(modes.get("flash attention")) is not False
    return _mode(grad, dtype, modes["device"], autocast, grad and m.plan.tracks_gradients, fuses_attention)


def track_gradients(m: Machine) -> None:
    if not m.plan.tracks_gradients:
        m.plan.tracks_gradients = True
        raise Restart


@builtin(private.SET_GRAD_ENABLED)
def _set_grad_enabled(m: Machine, enabled: Any) -> None:
    if m.known(enabled) is not False:
        track_gradients(m)
    m.heap.write(m.ambient, "grad", enabled)


@builtin(torch.device.__enter__)
def _enter_device(m: Machine, device: torch.device) -> torch.device:
    m.heap.write(
        m.ambient, "outer devices", (*m.heap.read(m.ambient, "outer devices"), m.heap.read(m.ambient, "device"))
    )
    m.heap.write(m.ambient, "device", str(device))
    return device


@builtin(torch.device.__exit__)
def _exit_device(m: Machine, device: torch.device, *error: Any) -> None:
    *others, last = m.heap.read(m.ambient, "outer devices")
    m.heap.write(m.ambient, "outer devices", tuple(others))
    m.heap.write(m.ambient, "device", last)


def _autocast_dtype(m: Machine, device_type: str = "cuda") -> Any:
    return dict(m.concrete(m.heap.read(m.ambient, "autocast"))).get(device_type)


@builtin(torch.is_grad_enabled)
def _is_grad_enabled(m: Machine) -> Any:
    is_enabled, module = m.heap.read(m.ambient, "grad"), m.frame.globals.get("__name__", "")
    if m.reentrant and is_enabled is not False and module.partition(".")[0] not in ("torch", "anabranch"):
        cause = "a reentrant `checkpoint` runs this without gradients, and then again with them"
        raise Refusal(cause, "pass `use_reentrant=False`")
    return is_enabled


builtin(torch.get_default_dtype)(lambda m: m.heap.read(m.ambient, "dtype"))
builtin(torch.get_default_device)(lambda m: torch.device(m.heap.read(m.ambient, "device")))
builtin(torch.set_default_dtype)(lambda m, dtype: m.heap.write(m.ambient, "dtype", dtype))
builtin(intrinsics.get_autocast)(lambda m: m.heap.read(m.ambient, "autocast"))
builtin(intrinsics.set_autocast)(lambda m, state: m.heap.write(m.ambient, "autocast", state))
builtin(torch.is_autocast_enabled)(lambda m, *device: _autocast_dtype(m, *device) is not None)
builtin(torch.get_autocast_dtype)(lambda m, device: _autocast_dtype(m, device) or torch.get_autocast_dtype(device))
builtin(intrinsics.capturing)(lambda m: True)

for _function, _answer in private.ANSWERS.items():
    builtin(_function)(lambda m, *args, _answer=_answer, **kwargs: _answer)
for _function in (
    torch.compiler.is_compiling,
    torch.compiler.is_exporting,
    torch.jit.is_tracing,
):
    builtin(_function)(lambda m: False)

# Facts about the machine and the build.
inspects(torch.cuda.is_available, torch.cuda.device_count, torch.backends.mps.is_available, torch.xpu.is_available)
inspects(torch.accelerator.is_available, torch.accelerator.current_accelerator)
inspects(torch.promote_types, torch.can_cast, torch.amp.is_autocast_available)
inspects(torch.cuda.is_current_stream_capturing, torch.xpu.is_current_stream_capturing)


def setting(m: Machine, function: Any, /, *args: Any) -> Any:
    """The answer of a function that reports a setting. The guards ask it again at every call."""
    given = constants.known(m, args, "the arguments")
    return m.outside.adopt(function(*given), m.outside.call(function, *given, label=f"{function.__name__}()"))


for _function in (torch.get_num_threads, torch.is_anomaly_enabled, torch.cuda.current_device):
    builtin(_function)(lambda m, *args, _function=_function: setting(m, _function, *args))


def _model_attention_switch(key: str, get: Any, set_: Any) -> None:
    """The slot is empty while the switch stands as it does outside."""

    @builtin(get)
    def is_allowed(m: Machine) -> Any:
        return variables.present(m, m.heap.read(m.ambient, key), lambda: setting(m, get))

    @builtin(set_)
    def allow(m: Machine, flag: Any) -> None:
        flag = m.decide(m.concrete(flag))
        m.heap.write(m.ambient, key, MISSING if flag is setting(m, get) else flag)


for _name, _functions in private.ATTENTION_SWITCHES.items():
    _model_attention_switch(f"{_name} attention", *_functions)


@builtin(intrinsics.refuse)
def _refuse(m: Machine, cause: str) -> None:
    raise Refusal(cause)


@builtin(
    *(getattr(type(make()), name) for make in (threading.Lock, threading.RLock) for name in ("__enter__", "acquire"))
)
def _lock(m: Machine, *args: Any, **kwargs: Any) -> None:
    m.plan.locks_at = site_of(m.location) if is_in_library(m.location) else None
    raise Refusal("a lock is taken", "if this code only sets something up, call it once eagerly before it is compiled")


class Token(Record):
    """Part: what the context variable had been set to in this call."""

    stands_for = contextvars.Token


@builtin(contextvars.ContextVar.get)
def _get(m: Machine, variable: Any, default: Any = MISSING) -> Any:
    def before() -> Any:
        if default is not MISSING and variable not in contextvars.copy_context():
            m.heap.read(variable, CONTENTS)
            return default
        return variables.present(m, m.heap.read(variable, CONTENTS), lambda: m.throw(LookupError, variable))

    return variables.present(m, m.heap.read(m.ambient, variable), before)


@builtin(contextvars.ContextVar.set)
def _set(m: Machine, variable: Any, value: Any) -> Token:
    token = Token(m.heap.read(m.ambient, variable))
    m.heap.write(m.ambient, variable, value)
    return token


@builtin(contextvars.ContextVar.reset)
def _reset(m: Machine, variable: Any, token: Any) -> None:
    m.heap.write(m.ambient, variable, m.concrete(token).parts[0])
