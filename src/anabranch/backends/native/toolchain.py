"""From C source to a loaded library: units compile in parallel, and objects and libraries are cached by content."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from anabranch.backends.native import cache, compiler, sources, team
from anabranch.backends.native.compiler import Compiler, NoCompilerError
from anabranch.errors import BackendError

__all__ = ["NoCompilerError", "Unit", "load"]

_LINK_FLAGS = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]


@dataclass(frozen=True)
class Unit:
    """One C file. It includes the runtime's headers by name."""

    source: str
    flags: tuple[str, ...] = ("-O2",)


@dataclass(frozen=True)
class _Library:
    key: str
    units: dict[str, Unit]  # By the key of the object.
    shared: str | None  # The runtime file, for a library that all programs link against.


_loaded: dict[str, ctypes.CDLL] = {}
_shared: dict[str, ctypes.CDLL] = {}
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


def load(units: Sequence[Unit]) -> ctypes.CDLL:
    """Build the units, with every .c file of the runtime whose functions they use, and load them.

    The same units give the same library, which is never unloaded. Raises `NoCompilerError` or another `BackendError`.
    """
    cc = compiler.find()
    needed = sources.libraries(unit.source for unit in units)
    own = [Unit(sources.runtime_files()[name]) for name in needed if not sources.is_process_wide(name)]
    program = _library(cc, [*own, *units], None)
    if program.key not in _loaded:
        absent = [name for name in needed if sources.is_process_wide(name) and name not in _shared]
        _install(cc, [*(_shared_library(cc, name) for name in absent), program])
    return _loaded[program.key]


def load_shared(name: str) -> ctypes.CDLL:
    """The one copy of a process-wide file of the runtime, such as "team.c"."""
    if name not in _shared:
        cc = compiler.find()
        _install(cc, [_shared_library(cc, other) for other in sources.libraries([sources.runtime_files()[name]])])
    return _shared[name]


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _library(cc: Compiler, units: Sequence[Unit], shared: str | None) -> _Library:
    files = sources.runtime_files()
    keyed = {_key(cc.identity, unit, [files[name] for name in sources.headers(unit.source)]): unit for unit in units}
    return _Library(_key(_LINK_FLAGS, *keyed), keyed, shared)


def _shared_library(cc: Compiler, name: str) -> _Library:
    return _library(cc, [Unit(sources.runtime_files()[name])], name)


def _install(cc: Compiler, libraries: list[_Library]) -> None:
    """Load private copies, which nothing can evict or damage. A place that is full or forbids code is passed over."""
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
        if library.shared is None:
            _loaded.setdefault(library.key, ctypes.CDLL(str(path)))
        elif library.shared not in _shared:
            handle = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
            if library.shared == "team.c":
                team.configure(handle)
            _shared[library.shared] = handle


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
    commands = {}
    for key, unit in units.items():
        if not _fetch(key, work / f"{key}.o"):
            (work / f"{key}.c").write_text(unit.source, encoding="utf-8")
            commands[f"{key}.o"] = ["-c", f"{key}.c", "-I", str(sources.RUNTIME), *unit.flags]
    _run_all(cc, commands, work)
    links = {f"{one.key}.so": ["-shared", *(f"{key}.o" for key in one.units), *_LINK_FLAGS, "-lm"] for one in unlinked}
    _run_all(cc, links, work)
    cache.trim()


def _run_all(cc: Compiler, commands: dict[str, list[str]], work: Path) -> None:
    """Make and cache the files that are the keys, on all cores. Plain threads, because a pool refuses work at exit."""
    waiting = iter(commands.items())
    faults: list[Exception] = []

    def serve() -> None:
        for name, arguments in waiting:
            try:
                if not faults:
                    cc.run([*arguments, "-o", name], work)
                    cache.put(Path(name).stem, (work / name).read_bytes())
            except Exception as error:
                faults.append(error)

    helpers = [threading.Thread(target=serve) for _ in range(min(len(commands), team.cores()) - 1)]
    for helper in helpers:
        helper.start()
    serve()
    for helper in helpers:
        helper.join()
    if faults:
        raise faults[0]
