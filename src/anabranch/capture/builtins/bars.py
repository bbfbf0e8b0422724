"""`tqdm`: the program gets a stand-in, and the graph sends what is done with it to a real bar while it runs.

A `Program` may run where there is no `tqdm`, and so shows no bars.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from anabranch.capture import intrinsics
from anabranch.capture.builtins import messages
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.flow import iteration
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import Record, Unknown
from anabranch.capture.world import patterns
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_MESSAGES = """update close refresh reset clear display unpause
    set_description set_description_str set_postfix set_postfix_str""".split()
_COUNT = ("bars",)  # The key, among the ambient state, for how many bars the call has opened.
_UNKNOWN = Unknown("this attribute of a progress bar changes while the graph runs")


def new_handle() -> int:
    raise RuntimeError("`new_handle` has a meaning only under capture")


def send(handle: Any, action: str, *args: Any, **options: Any) -> None:
    raise RuntimeError("`send` has a meaning only under capture")


def follow(iterable: Any, handle: Any) -> Any:
    """An iterator that moves the bar."""
    raise RuntimeError("`follow` has a meaning only under capture")


def _pulled(iterator: Any, handle: Any) -> Iterator[Any]:
    for item in iterator:
        yield item
        send(handle, "update")
    send(handle, "close")


def _with_stream_names(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value.name if isinstance(value, messages.Stream) else value for key, value in options.items()}


class Bar:
    def __init__(self, cls: type, /, iterable: Any = None, *args: Any, **options: Any) -> None:
        count = len(iterable) if hasattr(iterable, "__len__") else None
        total = args[1] if len(args) > 1 else options.get("total")
        vars(self).update(handle=new_handle(), cls=cls, iterable=iterable, total=count if total is None else total)
        if iterable is None:
            vars(self)["n"] = options.get("initial", 0)
        send(self.handle, "open", cls, count, *args, **_with_stream_names(options))

    def __getattr__(self, name: str) -> Any:
        if name not in _MESSAGES:
            intrinsics.refuse(f"`{name}` of a progress bar is read, and the bar exists only while the graph runs")
        return functools.partial(send, self.handle, name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        send(self.handle, "set", name, value)

    def __iter__(self) -> Any:
        return follow(self.iterable, self.handle)

    def __len__(self) -> Any:
        return len(self.iterable) if hasattr(self.iterable, "__len__") else self.total

    def __bool__(self) -> bool:
        return bool(self.iterable) if self.total is None else self.total > 0

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        if kind is None:  # Otherwise it ends with the call, and failures need no watching for its sake.
            self.close()

    def update(self, n: Any = 1) -> None:
        send(self.handle, "update", n)
        if "n" in vars(self):
            vars(self)["n"] += n

    def reset(self, total: Any = None) -> None:
        send(self.handle, "reset", total)
        vars(self).update(total=self.total if total is None else total, **({"n": 0} if "n" in vars(self) else {}))

    def write(self, *args: Any, **options: Any) -> None:
        self.cls.write(*args, **options)


class SilentBar(Bar):
    """With `disable=True`, a bar does not count."""

    def update(self, n: Any = 1) -> None:
        pass


def _open(cls: type, /, *args: Any, **options: Any) -> Bar:
    return (SilentBar if options.get("disable") else Bar)(cls, *args, **options)


def _write(cls: type, s: Any, file: Any = None, end: str = "\n", nolock: bool = False) -> None:
    send(cls, "write", s, **_with_stream_names({"file": file, "end": end}))


def _print(cls: type, s: Any, file: Any = None, end: str = "\n", nolock: bool = False) -> None:
    print(s, file=file, end=end)


def _iterate_outside(bar: Any) -> Any:
    return _pulled(bar.iterable, bar)


def stand_in(m: Machine, function: Any) -> Callable[..., Any] | None:
    """What to call in place of a class of bars, or of a method of a bar from outside the call."""
    base = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    if base is None:
        return None
    if isinstance(function, type):
        return (
            (lambda *args, **kwargs: calls.call(m, _open, (function, *args), kwargs))
            if base in function.__mro__
            else None
        )
    home = getattr(function, "__globals__", {}).get("__name__", "")  # A wrapper copies `__module__`.
    if not str(getattr(function, "__module__", "")).startswith("tqdm.") or home.startswith("anabranch."):
        return None
    name = function.__name__
    if name in _MESSAGES:
        return lambda bar, *args, **options: m.operation(lambda: _send(m, bar, name, *args, **options))
    other = {"write": _print if m.plan.portable else _write, "__iter__": _iterate_outside}.get(name)
    return other and (lambda *args, **kwargs: calls.call(m, other, args, kwargs))


@builtin(new_handle)
def _new_handle(m: Machine) -> Any:
    count = m.heap.fields[id(m.ambient)].setdefault(_COUNT, 0)
    m.heap.put((id(m.ambient), _COUNT), count + 1)
    return count


def _forget(m: Machine, bar: Any) -> None:
    """What the program would read of an outside bar is no longer what the call began with."""
    m.heap.objects[id(bar)] = bar
    fields = m.heap.fields.setdefault(id(bar), {})
    if any(fields.setdefault(name, _UNKNOWN) is not _UNKNOWN for name in ("n", "desc", "postfix")):
        raise Refusal("a progress bar is both read and changed", "count the steps in a variable")


@builtin(send)
def _send(m: Machine, handle: Any, action: str, /, *args: Any, **options: Any) -> None:
    if hasattr(type(handle := m.concrete(handle)), "update"):
        _forget(m, handle)
    if not m.plan.portable:
        message = handle, action, args, calls.call(m, dict, (), options)
        pattern, row = patterns.of_value(m, message)
        ops.emit(*row, channel="bar", message=pattern)
        m.report.shows_bars = True
        m.work += 1


@builtin(follow)
def _follow(m: Machine, iterable: Any, handle: Any) -> Any:
    source, iterator = iteration.private_source(m, iterable)
    if source is None or type(source) is iteration.Pulled:
        return calls.call(m, _pulled, (iterator, handle))
    return iteration.over(m, iteration.Shown(source, handle))


def reach(m: Machine, source: Any, position: Any) -> None:
    _send(m, source.parts[1], "reach", position)


def handles_in(m: Machine, source: Any) -> list[Any]:
    """Of the bars that follow a cursor's source."""
    source = m.refine(source)
    inner = [handle for part in source.parts for handle in handles_in(m, part)] if isinstance(source, Record) else []
    return [source.parts[1], *inner] if type(source) is iteration.Shown else inner


def close(m: Machine, handles: list[Any]) -> None:
    for handle in handles:
        calls.call(m, send, (handle, "close"))
