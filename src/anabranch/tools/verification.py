"""Compares compiled with eager on the user's own inputs."""

from __future__ import annotations

import contextlib
import io
import random
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from anabranch import settings
from anabranch.capture import capture_call
from anabranch.errors import BackendError, CaptureError
from anabranch.ir import Location
from anabranch.ir.printer import source_line
from anabranch.jit import jit
from anabranch.jit.arguments import normalise
from anabranch.jit.compiled import original
from anabranch.program import Program
from anabranch.tools.comparison import Tolerance
from anabranch.tools.coverage import Coverage
from anabranch.tools.divergence import Comparer, Taps
from anabranch.tools.snapshot import Snapshot, frozen
from anabranch.tools.text import is_internal, plural, short

_SHOWN = 5  # Differences of one call.


@dataclass(frozen=True)
class Difference:
    call: int  # A position in `calls`.
    details: list[str]
    location: Location | None = None  # The first line that computes something else, where that could be found.
    operation: str = ""


@dataclass(repr=False)
class Verification:
    """True when every call agreed. Print it for the report."""

    calls: int = 0
    differences: list[Difference] = field(default_factory=list)
    untaken: list[tuple[Location, str]] = field(default_factory=list)  # Compiled branches that no call checked.
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        calls = plural(self.calls, "call")
        verdict = f"agree on {calls}" if self.ok else f"differ on {len(self.differences)} of {calls}"
        lines = [f"Compiled and eager {verdict}.", *self.notes]
        for found in self.differences:
            lines += ["", f"Call {found.call}:", *(f"  {detail}" for detail in found.details[:_SHOWN])]
            if len(found.details) > _SHOWN:
                lines += [f"  and {len(found.details) - _SHOWN} more"]
            if found.location is not None:
                what = f", in `{found.operation}`" if found.operation else ""
                lines += [f"  The first line that differs is {found.location}{what}:"]
                lines += [f"    {source_line(found.location)}"]
        if self.untaken:
            lines += ["", "Branches that no call took:"]
            lines += [f"  {short(place)}  {source_line(place)}  <- {gap}" for place, gap in self.untaken]
        return "\n".join(lines)


@dataclass
class _Outcome:
    result: Any = None
    error: Exception | None = None
    printed: str = ""
    state: dict[str, Any] = field(default_factory=dict)


@contextlib.contextmanager
def _same_draws() -> Iterator[None]:
    was_fast, settings.fast_random = settings.fast_random, False
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        settings.fast_random = was_fast
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _observe(run: Callable[..., Any], args: tuple[Any, ...], watch: Any = None) -> _Outcome:
    outcome, printed = _Outcome(), io.StringIO()
    with _same_draws(), contextlib.redirect_stdout(printed):
        try:
            with watch or contextlib.nullcontext():
                result = run(*args)
            outcome.result = frozen(result)
        except (CaptureError, BackendError):
            raise
        except Exception as error:
            outcome.error = error
    outcome.printed = printed.getvalue()
    return outcome


def _compare(got: _Outcome, want: _Outcome, tolerance: Tolerance) -> Iterator[str]:
    def ending(outcome: _Outcome) -> str:
        return "returns" if outcome.error is None else f"raises {type(outcome.error).__name__}: {outcome.error}"

    if type(got.error) is not type(want.error):
        yield f"compiled code {ending(got)}, and eager {ending(want)}"
    else:
        yield from tolerance.differences(got.result, want.result, "the result")
    if got.printed != want.printed:
        yield f"compiled code prints {got.printed[:200]!r}, and eager {want.printed[:200]!r}"
    # Paths that only one side has come from aliasing: an object is listed under the first path that reaches it.
    for path in filter(got.state.__contains__, want.state):
        yield from tolerance.differences(got.state[path], want.state[path], f"afterwards, {path}")


def _raised_at(error: Exception | None) -> Location | None:
    frames = traceback.extract_tb(error.__traceback__) if error else []
    own = [Location(frame.filename, frame.lineno or 0, frame.name) for frame in frames]
    return next((place for place in reversed(own) if not is_internal(place.file)), None)


def _locate(target: Any, args: tuple[Any, ...], before: Snapshot, backend: str, tolerance: Tolerance) -> Comparer:
    """Run both again from the state `before`, comparing line by line."""
    before.restore()
    captured = capture_call(target, *normalise(target, args, {}))
    taps = Taps(captured.module)
    with torch.no_grad():
        _observe(Program(taps.run(), captured.signature, captured.outside, backend), args)
    before.restore()
    comparer = Comparer(taps, tolerance)
    _observe(target, args, comparer)
    return comparer


def verify(
    target: Any,
    calls: Iterable[tuple[Any, ...]],
    *,
    backend: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Run each tuple of arguments compiled and eagerly, and compare results, errors, printed text and state.

    The calls follow one another, so state carries over. At the end the target, the arguments and the random
    generators are as they were. The back end is by default that of a compiled target, else "auto".
    """
    calls, tolerance = list(calls), Tolerance(rtol, atol)
    if not calls or not all(isinstance(args, (tuple, list)) for args in calls):
        raise TypeError("verify needs a list of argument tuples, such as [(x,), (y,)], with at least one")
    chosen: str = backend or (target._dispatcher.backend if original(target) is not target else "auto")
    target, report, coverage = original(target), Verification(len(calls)), Coverage()
    compiled, first = jit(target, backend=chosen), Snapshot({"self": target, "calls": calls})
    try:
        for number, args in enumerate(map(tuple, calls)):
            roots = {"self": target, **{f"argument {at}": x for at, x in enumerate(args)}}
            before, captures = Snapshot(roots), getattr(compiled, "captures", 0)
            got = _observe(compiled, args)
            got.state = Snapshot(roots).values
            before.restore()
            if getattr(compiled, "captures", 0) > captures:
                captured = capture_call(target, *normalise(target, args, {}))
                decisions = captured.report.decisions.items()
                coverage.watch(place for place, how in decisions if "graph" in how and not is_internal(place.file))
            want = _observe(target, args, coverage.recording())
            want.state = (after := Snapshot(roots)).values
            if details := list(_compare(got, want, tolerance)):
                found = _locate(target, args, before, chosen, tolerance).found or (_raised_at(want.error), "")
                report.differences.append(Difference(number, details, *found))
                after.restore()
    finally:
        first.restore()
    report.untaken = coverage.untaken()
    return report
