"""From C source to a loaded library: units compile in parallel, and objects and libraries are cached by content."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anabranch.backends.native import cache, compiler, sources, team
from anabranch.backends.native.compiler import Compiler, NoCompilerError
from anabranch.errors import BackendError, Error

__all__ = ["NoCompilerError", "Unit", "build_ahead", "load"]

_LINK_FLAGS = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]


@dataclass(frozen=True)
class Unit:
    """One C file. It includes the runtime's headers by name."""

    source: str
    flags: tuple[str, ...] = ("-O2",)
    is_hasty: bool = False  # It gives up a little speed to be built sooner.


@dataclass(frozen=True)
class _Library:
    key: str
    units: dict[str, Unit]  # By the key of the object.
    shared: tuple[str, ...]  # The runtime's files, for a library that all programs link against.


_loaded: dict[str, ctypes.CDLL] = {}
_shared: dict[str, ctypes.CDLL] = {}
_lock = threading.RLock()
_is_ahead = threading.Event()
_is_needed = threading.Event()  # A program is being built, so nothing more is built ahead.
_under_way: dict[str, threading.Event] = {}  # The objects that are being built ahead, by key.


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _under_way.clear()


os.register_at_fork(after_in_child=_after_fork)


def build_ahead(products: bool) -> None:
    """Capture keeps one core busy. Let another put the usual parts of the runtime into the cache meanwhile."""
    if not (_is_ahead.is_set() or _is_needed.is_set()) and team.cores() > 1 and cache.folder() is not None:
        _is_ahead.set()
        with contextlib.suppress(RuntimeError):  # No thread can be started.
            threading.Thread(target=_build_ahead, args=[products], name="anabranch build").start()


def _build_ahead(products: bool) -> None:
    with contextlib.suppress(Error, OSError):  # Whoever needs the part will meet the fault again, and report it.
        cc = compiler.find()
        for name in ["matmul_f32.c"] * products + list(sources.core()):
            ((key, unit),) = _library(cc, [_runtime_unit(name)]).units.items()
            with _lock:
                if _is_needed.is_set() or not threading.main_thread().is_alive():
                    return
                _under_way[key] = done = threading.Event()
            try:
                if cache.get(key) is None:
                    with tempfile.TemporaryDirectory(prefix=cache.WORK_PREFIX, dir=cache.folder()) as work:
                        _compile(cc, key, unit, Path(work).absolute())
            finally:
                done.set()


def load(units: Sequence[Unit], beside: Sequence[str] = ()) -> ctypes.CDLL:
    """Build the units, with every .c file of the runtime whose functions they use, and load them.

    The process-wide files `beside` are built at the same time. The same units give the same library, which is never
    unloaded. Raises `NoCompilerError` or another `BackendError`.
    """
    cc = compiler.find()
    needed = sources.libraries(unit.source for unit in units)
    own = [_runtime_unit(name) for name in needed if not sources.is_process_wide(name)]
    program = _library(cc, [*own, *units])
    if program.key not in _loaded:
        _install(cc, [*_absent(cc, [*needed, *beside]), program])
    return _loaded[program.key]


def load_shared(name: str) -> ctypes.CDLL:
    """The one copy of a process-wide file of the runtime, such as "team.c"."""
    if name not in _shared:
        cc = compiler.find()
        _install(cc, _absent(cc, sources.libraries([sources.runtime_files()[name]])))
    return _shared[name]


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _library(cc: Compiler, units: Sequence[Unit], shared: tuple[str, ...] = ()) -> _Library:
    files = sources.runtime_files()
    keyed = {_key(cc.identity, unit, [files[name] for name in sources.headers(unit.source)]): unit for unit in units}
    return _Library(_key(_LINK_FLAGS, *keyed), keyed, shared)


def _runtime_unit(name: str) -> Unit:
    return Unit(sources.runtime_files()[name], is_hasty=name in (*sources.core(), "matmul_f32.c"))


def _absent(cc: Compiler, names: Sequence[str]) -> list[_Library]:
    """The libraries that are still to be loaded for the process-wide ones among these files."""
    wanted = [name for name in names if sources.is_process_wide(name) and name not in _shared]
    groups = dict.fromkeys(sources.core() if name in sources.core() else (name,) for name in wanted)
    return [_library(cc, list(map(_runtime_unit, group)), group) for group in groups]


def _install(cc: Compiler, libraries: list[_Library]) -> None:
    """Load private copies, which nothing can evict or damage. A place that is full or forbids code is passed over."""
    with _lock:
        _is_needed.set()
    faults = []
    for place in dict.fromkeys([cache.folder(), None]):
        try:
            with tempfile.TemporaryDirectory(prefix=cache.WORK_PREFIX, dir=place, ignore_cleanup_errors=True) as name:
                work = Path(name).absolute()
                _build(cc, libraries, work)
                for library in libraries:
                    _open(library, work / f"{library.key}.so")
            return
        except OSError as error:
            faults.append(str(error))
    raise BackendError(f"compiled code could not be written and loaded: {'; '.join(faults)}")


def _open(library: _Library, path: Path) -> None:
    with _lock:
        if not library.shared:
            _loaded.setdefault(library.key, ctypes.CDLL(str(path)))
        elif library.shared[0] not in _shared:
            handle = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
            if "team.c" in library.shared:
                team.configure(handle)
            _shared.update(dict.fromkeys(library.shared, handle))


def _fetch(key: str, path: Path) -> bool:
    contents = cache.get(key)
    if contents is not None:
        path.write_bytes(contents)
    return contents is not None


def _build(cc: Compiler, libraries: list[_Library], work: Path) -> None:
    """Leave each library in the folder."""
    unlinked = [library for library in libraries if not _fetch(library.key, work / f"{library.key}.so")]
    if not unlinked:
        return
    # The program's own units take longest, so they start first.
    units = {key: unit for library in reversed(unlinked) for key, unit in library.units.items()}
    early = {key: _under_way[key] for key in units if key in _under_way}

    def compile_unless_cached(key: str) -> None:
        if key in early:
            early[key].wait()
        if not _fetch(key, work / f"{key}.o"):
            _compile(cc, key, units[key], work)

    def link(library: _Library) -> None:
        _make(cc, ["-shared", *(f"{key}.o" for key in library.units), *_LINK_FLAGS, "-lm"], f"{library.key}.so", work)

    _on_all_cores(compile_unless_cached, sorted(units, key=early.__contains__))
    _on_all_cores(link, unlinked)
    cache.trim()


def _compile(cc: Compiler, key: str, unit: Unit, work: Path) -> None:
    (work / f"{key}.c").write_text(unit.source, encoding="utf-8")
    flags = unit.flags + cc.haste * unit.is_hasty
    _make(cc, ["-c", f"{key}.c", "-I", str(sources.RUNTIME), *flags], f"{key}.o", work)


def _make(cc: Compiler, arguments: list[str], name: str, work: Path) -> None:
    cc.run([*arguments, "-o", name], work)
    cache.put(Path(name).stem, (work / name).read_bytes())


def _on_all_cores(job: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Plain threads, because a pool refuses work at exit."""
    waiting = iter(items)
    faults: list[Exception] = []

    def serve() -> None:
        for item in waiting:
            try:
                if not faults:
                    job(item)
            except Exception as error:
                faults.append(error)

    helpers = [threading.Thread(target=serve) for _ in range(min(len(items), team.cores()) - 1)]
    for helper in helpers:
        helper.start()
    serve()
    for helper in helpers:
        helper.join()
    if faults:
        raise faults[0]
