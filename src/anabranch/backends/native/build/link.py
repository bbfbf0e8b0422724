"""From C source to a loaded library: units compile in parallel, and objects and libraries are cached by content."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anabranch import background, faults, forks, processors
from anabranch.backends.native.build import cache, compiler, sources
from anabranch.backends.native.build.compiler import Compiler, NoCompilerError
from anabranch.backends.native.host import lapack, threads
from anabranch.errors import BuildError

__all__ = ["NoCompilerError", "Unit", "build_ahead", "load"]

_LINK_FLAGS = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]


@dataclass(frozen=True)
class Unit:
    """One C file. It includes the runtime's headers by name."""

    source: str
    flags: tuple[str, ...] = ("-O2",)
    is_baseline: bool = False  # The baseline tier gives up a little speed to be built sooner.
    calls: tuple[str, ...] = ()  # The runtime's .c files whose functions it uses.


@dataclass(frozen=True)
class _Library:
    key: str
    units: dict[str, Unit]  # By the key of the object.
    shared: tuple[str, ...]  # The runtime's files, for a library that all programs link against.


_loaded: dict[str, ctypes.CDLL] = {}
_shared: dict[str, ctypes.CDLL] = {}
_lock = forks.lock()
_under_way: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # A lock for each object in work.
_may_build_ahead = True  # Until a program is being built.
_has_built_ahead = False
_failures_ahead: list[Exception] = []  # The next build reports them, unless it fails too.


def build_ahead(products: bool) -> None:
    """Capture keeps one core busy. Let another put the usual parts of the runtime into the cache meanwhile."""
    global _has_built_ahead
    if _may_build_ahead and not _has_built_ahead and processors.available() > 1 and (place := cache.folder()):
        _has_built_ahead = True
        _headers_key(True)  # This reads the files. After each, the thread would have to wait for the GIL.
        with contextlib.suppress(RuntimeError):  # No thread can be started.
            threading.Thread(target=_build_ahead, args=[products, place], name="anabranch build").start()


def _build_ahead(products: bool, place: Path) -> None:
    try:
        cc = compiler.find()
        for names in [sources.CORE, *[["matmul_f32.c"]] * products]:  # What may not be needed comes last.
            ((key, unit),) = _library(cc, [_runtime_unit(*names)]).units.items()
            if not (_may_build_ahead and threading.main_thread().is_alive()):
                return
            if cache.get(key) is None:
                with cache.work_folder(place) as work:
                    _compile(cc, key, unit, work)
    except (NoCompilerError, OSError):  # No compiler, or no room in the cache: a program's own build deals with those.
        pass
    except Exception as error:
        _failures_ahead.append(error)


def load(units: Sequence[Unit], beside: Sequence[str] = (), ahead: Sequence[Unit] = ()) -> ctypes.CDLL:
    """Build the units, with every .c file of the runtime that they need, and load them.

    The process-wide files `beside` are built at the same time, and the cache gets the objects of the program `ahead`.
    The same units give the same library, which is never unloaded. Raises `NoCompilerError` or `BuildError`.
    """
    cc = compiler.find()
    libraries = _libraries(cc, units, beside)
    if libraries[-1].key not in _loaded:
        _install(cc, libraries, _libraries(cc, ahead) if ahead and cache.folder() else [])
    if "lapack.c" in _needed(units):
        lapack.configure(_shared["lapack.c"])
    return _loaded[libraries[-1].key]


def _needed(units: Sequence[Unit]) -> list[str]:
    return sources.libraries(name for unit in units for name in unit.calls)


def _libraries(cc: Compiler, units: Sequence[Unit], beside: Sequence[str] = ()) -> list[_Library]:
    """Those that a program needs and the process lacks, and last its own."""
    own = [_runtime_unit(name) for name in _needed(units) if name not in sources.PROCESS_WIDE]
    return [*_absent(cc, [*_needed(units), *beside]), _library(cc, [*own, *units])]


def load_shared(name: str) -> ctypes.CDLL:
    """The one copy of a process-wide file of the runtime, such as "thread_pool.c"."""
    if name not in _shared:
        cc = compiler.find()
        _install(cc, _absent(cc, sources.libraries([name])))
    return _shared[name]


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _headers_key(with_python: bool) -> str:
    files = sources.runtime_files()
    return hashlib.sha256("".join(files[name] for name in sources.headers(with_python)).encode()).hexdigest()


def _library(cc: Compiler, units: Sequence[Unit], shared: tuple[str, ...] = ()) -> _Library:
    keyed = {_key(cc.identity, unit, _headers_key("python.c" in unit.calls)): unit for unit in units}
    return _Library(_key(_LINK_FLAGS, *keyed), keyed, shared)


def _runtime_unit(*names: str) -> Unit:
    is_baseline = names[0] in (*sources.CORE, "matmul_f32.c") or names[0].startswith("conv_")
    source = "".join(f'#line 1 "{name}"\n{sources.runtime_files()[name]}' for name in names)
    # Every first call waits for these, and they run no slower for it.
    level = "-O1" if names[0] in (*sources.CORE, "lapack.c") else "-O2"
    return Unit(source, (level,), is_baseline, tuple(sources.libraries(names)))


def _absent(cc: Compiler, names: Sequence[str]) -> list[_Library]:
    """The libraries that are still to be loaded for the process-wide ones among these files."""
    wanted = [name for name in names if name in sources.PROCESS_WIDE and name not in _shared]
    groups = dict.fromkeys(sources.CORE if name in sources.CORE else (name,) for name in wanted)
    return [_library(cc, [_runtime_unit(*group)], group) for group in groups]


def _install(cc: Compiler, libraries: list[_Library], ahead: Sequence[_Library] = ()) -> None:
    """Load private copies, which nothing can evict or damage. A place that is full or forbids code is passed over."""
    global _may_build_ahead
    _may_build_ahead = False
    causes = []
    for place in dict.fromkeys([cache.folder(), None]):
        try:
            with background.using_files(), cache.work_folder(place) as work:
                _build(cc, libraries, ahead, work)
                for library in libraries:
                    _open(library, work / f"{library.key}.so")
            break
        except OSError as error:
            causes.append(str(error))
    else:
        raise BuildError(f"compiled code could not be written and loaded: {'; '.join(causes)}")
    if _failures_ahead:
        faults.report("a build in the background failed, and had to be repeated", _failures_ahead.pop())


def _open(library: _Library, path: Path) -> None:
    with _lock:
        if not library.shared:
            _loaded.setdefault(library.key, ctypes.CDLL(str(path)))
        elif library.shared[0] not in _shared:
            handle = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
            if "thread_pool.c" in library.shared:
                threads.configure(handle)
            _shared.update(dict.fromkeys(library.shared, handle))


def _fetch(key: str, path: Path) -> bool:
    contents = cache.get(key)
    if contents is not None:
        path.write_bytes(contents)
    return contents is not None


def _build(cc: Compiler, libraries: list[_Library], ahead: Sequence[_Library], work: Path) -> None:
    """Leave each library in the folder. Those `ahead` are compiled by cores that would be idle, and not linked."""
    unlinked = [library for library in libraries if not _fetch(library.key, work / f"{library.key}.so")]
    if not unlinked:
        return
    # The program's own units take longest, so they start first.
    needed = {key: unit for library in reversed(unlinked) for key, unit in library.units.items()}
    units = needed | {key: unit for library in reversed(ahead) for key, unit in library.units.items()}

    def compile(key: str) -> None:
        with contextlib.suppress(*() if key in needed else [BuildError]):  # Its own build will report that.
            _compile(cc, key, units[key], work)

    def link(library: _Library) -> None:
        _make(cc, ["-shared", *(f"{key}.o" for key in library.units), *_LINK_FLAGS, "-lm"], f"{library.key}.so", work)

    _on_all_cores(compile, sorted(units, key=_under_way.__contains__))
    _on_all_cores(link, unlinked)
    cache.trim()


def _compile(cc: Compiler, key: str, unit: Unit, work: Path) -> None:
    """Leave an object in the folder. If another thread is compiling it, wait and take that from the cache."""
    with _under_way.setdefault(key, forks.lock()):
        if not _fetch(key, work / f"{key}.o"):
            (work / f"{key}.c").write_text(unit.source, encoding="utf-8")
            flags = unit.flags + cc.baseline_flags * unit.is_baseline
            _make(cc, ["-c", f"{key}.c", *sources.INCLUDE_FLAGS, *flags], f"{key}.o", work)


def _make(cc: Compiler, arguments: list[str], name: str, work: Path) -> None:
    cc.run([*arguments, "-o", name], work)
    cache.put(Path(name).stem, (work / name).read_bytes())


def _on_all_cores(job: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Plain threads, because a pool refuses work at exit. A build in the background takes only one core."""
    waiting = iter(items)
    failures: list[Exception] = []

    def serve() -> None:
        for item in waiting:
            try:
                if not failures:
                    job(item)
            except Exception as error:
                failures.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):  # No further thread can be started, so fewer do the work.
        for _ in range(0 if background.is_current() else min(len(items), processors.available()) - 1):
            helper = threading.Thread(target=serve)
            helper.start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
