"""Records all that calls show, as plain data that is cheap to compare, and finds where two records differ."""

from __future__ import annotations

import collections
import contextlib
import gc
import io
import math
import traceback
import warnings
from typing import Any, NamedTuple

import torch
from observe import is_explicit, leaves

import anabranch as ab
from anabranch import faults

_MODULE_TABLES = frozenset(vars(torch.nn.Module()))
_PLAIN = (int, float, bool, str, type(None))


class Fault(NamedTuple):
    kind: str  # "refused" is an honest CaptureError. Any other kind is a defect.
    detail: str


class Record(NamedTuple):
    error: Exception | None
    parts: dict[str, Any]


class _Describer:
    """Turns values into nested tuples, and keeps the tensors and the other mutable objects that it meets."""

    def __init__(self):
        self.tensors, self.objects = [], []

    def __call__(self, value):
        kind = type(value)
        if kind in _PLAIN:
            return kind.__name__, value
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return value.dtype, tuple(value.shape), value.tolist()
        if isinstance(value, tuple):
            return kind.__name__, *map(self, value)
        self.objects.append(value)
        if isinstance(value, (list, collections.deque)):
            return kind.__name__, *map(self, value)
        if isinstance(value, dict):
            return kind.__name__, *map(self, value.items())
        return kind.__name__, self(vars(value)) if hasattr(value, "__dict__") else repr(value)


def _state(target):
    if not isinstance(target, torch.nn.Module):
        return None
    own = {name: value for name, value in vars(target).items() if name not in _MODULE_TABLES and not callable(value)}
    return own, dict(target.named_buffers(recurse=False))


def _after_writes(written, watched):
    """What the watched tensors hold after a write to each of the others, which reveals aliases. It is undone."""
    written = [x for x in written if 0 not in x.stride()]
    before = [x.clone() for x in written]
    for step, x in enumerate(written):
        x.add_(2**step if step < 20 else step)
    found = [[x.tolist() for x in tensors] for tensors in watched]
    for x, old in zip(written, before, strict=True):
        x.copy_(old)
    return found


@contextlib.contextmanager
def _without_collection():
    """The collector would close generators that earlier calls left behind, and those print."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def record(run, arguments, target):
    result, error, printed = None, None, io.StringIO()
    with _without_collection(), contextlib.redirect_stdout(printed), warnings.catch_warnings(record=True) as warned:
        warnings.filterwarnings("always", "own")
        try:
            result = run(*arguments)
        except Exception as raised:
            error = raised
    describe = _Describer()
    parts = {"output": printed.getvalue(), "arguments": describe(arguments), "result": describe(result)}
    parts["warnings"] = [text for warning in warned if (text := str(warning.message)).startswith("own")]
    passed, count = list(describe.tensors), len(describe.objects)
    parts["state"] = describe(_state(target))
    identities = list(map(id, describe.objects))
    firsts = list(map(identities.index, identities))
    parts["identities"], parts["identities of state"] = firsts[:count], firsts[count:]
    parts["aliases"], parts["aliases of state"] = _after_writes(passed, (passed, describe.tensors[len(passed) :]))
    return Record(error, parts)


@torch.no_grad()
def transcript(target, calls):
    """The record of each eager call."""
    return [record(target, arguments, target) for arguments in calls]


def _close(got, want):
    if type(want) is float and type(got) is float:
        return math.isclose(got, want, rel_tol=1e-9, abs_tol=1e-9) or (got != got and want != want)
    if type(want) in (tuple, list) and type(got) is type(want):
        return len(got) == len(want) and all(map(_close, got, want))
    return got == want


def _trace(error):
    return "".join(traceback.format_exception(error)[-4:]) if error else ""


def fault_of(error):
    """What it means that a compiled call, or a capture, raised an error that eager does not."""
    if not isinstance(error, (ab.CaptureError, ab.ExportError)):
        return Fault(f"raised {type(error).__name__}", f"{error}\n{_trace(error)}")
    if "capture failed here" in str(error):
        return Fault("internal error", f"{error}\n{_trace(error.__cause__)}")
    return Fault("refused", str(error))


def reported_fault():
    """The internal error that a call survived, if any. It is forgotten."""
    found = [Fault("internal error", f"{what}: {error!r}\n{_trace(error)}") for what, error in faults.reported.items()]
    faults.reported.clear()
    return found[0] if found else None


def _difference(got, want, skipped):
    if type(got.error).__name__ != type(want.error).__name__:  # A loaded program has stand-ins for the user's classes.
        return fault_of(got.error) if got.error else Fault("lost error", f"eager raises {want.error!r}")
    if want.error and got.error.args != want.error.args and is_own(want.error):
        return Fault("wrong message", f"{got.error!r}, not {want.error!r}")
    for name, wanted in want.parts.items():
        if name not in skipped and got.parts[name] != wanted and not _close(got.parts[name], wanted):
            return Fault(f"wrong {name}", f"\n got  {got.parts[name]!r}\n want {wanted!r}")
    return None


def is_own(error):
    """Whether the program chose the message. The test of an `assert` may fail by itself, with one that it did not."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return is_explicit(error) and type(error).__name__ in ("AssertionError" if line.startswith("assert") else line)


@torch.no_grad()
def replay(run, calls, wanted, target=None):
    """The first difference from a transcript. Without `target`, `run` is a `Program`, whose state is its own."""
    skipped = ("state", "identities of state", "aliases of state") if target is None else ()
    for number, (arguments, want) in enumerate(zip(calls, wanted, strict=False)):
        got = record(run, arguments, target)
        if target is None and number and isinstance(got.error, ab.InputError):
            break  # A program holds the values that capture pinned, and takes no others.
        if fault := reported_fault() or _difference(got, want, skipped):
            return Fault(fault.kind, f"{fault.detail.rstrip()}\nin call {number}")
    return None


def compare(make, backend, reference_calls, calls):
    """The first difference between `make()` and another under `jit`."""
    wanted, target = transcript(make(), reference_calls), make()
    return replay(ab.jit(target, backend=backend), calls, wanted, target)


def _gradients(run, arguments):
    """Of a weighted sum of the results and the arguments."""
    sources = [x.clone().requires_grad_() if torch.is_tensor(x) else x for x in arguments]
    given = [x * 1 for x in sources]
    with contextlib.redirect_stdout(io.StringIO()):
        outputs = [y for y in leaves([run(*given), given]) if torch.is_tensor(y)]
    loss = sum((y * torch.arange(k, k + y.numel()).view(y.shape)).sum() for k, y in enumerate(outputs, 1))
    found = torch.autograd.grad(loss, list(filter(torch.is_tensor, sources)), materialize_grads=True)
    return [gradient.tolist() for gradient in found]


def compare_gradients(make, backend, reference_calls, calls):
    """Each call starts from new state, and those that eager cannot differentiate are left out."""
    target = make()
    compiled = ab.jit(target, backend=backend)
    for number, (theirs, ours) in enumerate(zip(reference_calls, calls, strict=True)):
        try:
            want = _gradients(make(), theirs)
        except Exception:
            continue
        if isinstance(target, torch.nn.Module):
            vars(target).update(_state(make())[0])
            target.tick.__closure__[0].cell_contents = 0
            for buffer, new in zip(target.buffers(), make().buffers(), strict=True):
                buffer.detach_().copy_(new)
        try:
            got = _gradients(compiled, ours)
        except Exception as error:
            return fault_of(error)
        if not _close(got, want):
            return Fault("wrong gradient", f"\n got  {got}\n want {want}\nin call {number}")
    return reported_fault()
