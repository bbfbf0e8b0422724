"""Calling compiled code, and compiling it again for the sizes that keep coming."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from anabranch import faults, forks, settings
from anabranch.backends import timeline
from anabranch.backends.host import Commit, targets_of
from anabranch.backends.native.build import link
from anabranch.backends.native.host import loader
from anabranch.backends.native.host.loader import Version
from anabranch.errors import InputError
from anabranch.ir import Module, sizes
from anabranch.ir.types import map_dims
from anabranch.passes import specialisation

CALLS_BEFORE_SPECIALISING = 4
MOST_VERSIONS = 8
_SMALL_MODULE = 1000  # Nodes.
_MANY_INPUTS = (
    100  # Of open sizes. Python checks each at every call of the general code, which then takes milliseconds.
)
_MOST_SIZES = 256
_limits: object = None  # What `set_num_threads` and PyTorch allowed when the thread pool was last sized.
_USUAL: list[Any] = [((object, None),)]  # The conditions for `attempt`, which fail until the pool is sized.


def compile_module(module: Module, arrays: str = "torch") -> Runner:
    """Compile a pure module without gradient marks. Its runner makes "torch" tensors or "numpy" arrays."""
    if arrays not in ("torch", "numpy"):
        raise ValueError(f'arrays are "torch" or "numpy", not {arrays!r}')
    return Runner(loader.with_eager_draws(module) if arrays == "torch" else module, arrays)


class Runner:
    """The general code serves all sizes. Sizes that come again and again get a version of their own.

    The first such version of a small module is cheap, so it comes after a few calls. Any other waits until its sizes
    have taken as long to run as a version takes to build, so compiling never costs much more than running.
    Where sizes keep changing, one version knows just those that do not, which may be none. So the first general code
    never stays in heavy use, and is built as a baseline tier, with less optimisation.
    """

    def __init__(self, module: Module, arrays: str) -> None:
        self.module, self.arrays = module, arrays
        params = enumerate(module.main.params)
        self._open = [at for at, p in params if p.is_tensor and not all(isinstance(size, int) for size in p.type.shape)]
        began = time.perf_counter()
        general = Version(module, arrays, baseline=bool(self._open))
        self.schedule = general.schedule
        self._general: tuple[Any, ...] = (general.pair,)
        self._build_time = time.perf_counter() - began
        self._run, self._functions = loader.entry(), loader.array_functions(arrays)
        self._versions = [general]
        self._special: tuple[Any, ...] = ()
        self._modules: dict[Module, set[int]] = {}  # Of those versions, with the inputs whose sizes they took.
        self._general_modules: dict[Module, set[int]] = {module: set()}
        self._timed: dict[Module, Version] = {}
        self._heat: dict[Any, list[float]] = {}
        self._steady: dict[tuple[int, int], int] | None = None  # By input and axis: sizes that have never changed.
        self._general_heat = [0, 0.0]
        self._is_general_final = False
        self._lock = forks.lock()
        self._specialises_early = len(self._open) > _MANY_INPUTS or sum(1 for _ in module.walk()) < _SMALL_MODULE
        self._ints = specialisation.ints_that_are_sizes(module)
        self._parts: list[Any] = [
            () if self._open or self._ints else self._general,
            self._functions,
            None,
            _USUAL,
            False,
        ]

    def __call__(
        self, inputs: Sequence[Any], commit: Commit | None = None, first_held: int = sys.maxsize
    ) -> Sequence[Any]:
        if (settings.chosen_threads, settings.library_thread_limit()) != _limits:
            _resize_thread_pool()
        if timeline.spans is not None:
            return self._profile(inputs, commit, first_held, timeline.spans)
        results = self._run_first(self._special, inputs, commit, first_held) if self._special else None
        return self._run_general(inputs, commit, first_held) if results is None else results

    def _run_first(
        self, versions: Any, inputs: Sequence[Any], commit: Commit | None, first_held: int, profile: int | None = None
    ) -> Any:
        """The results of the first version whose sizes fit, or None."""
        return self._run(versions, self._functions, first_held, profile, inputs, commit, targets_of(inputs, commit))

    def attempt(self, records_gradients: Callable[[], bool], defined: bool) -> Callable[..., list[Any] | None]:
        """A call that passes through no Python, for inputs of the right classes.

        It gives None, having done nothing, unless the inputs fit, are row-major, overlap none that is written, need no
        gradient, and have code that is final. With `defined`, none of them may be None either.
        """
        self._parts[2], self._parts[4] = records_gradients, defined
        return loader.entry(self._parts)

    def hold(self, first: int) -> Any:
        """A runner whose lists from this result on stay native, as handles that any native runner takes as inputs."""
        return functools.partial(self, first_held=first)

    @property
    def versions(self) -> int:
        """How many specialised versions there are."""
        return len(self._special)

    def specialise(self, inputs: Sequence[Any], with_ints: bool = True, steady_only: bool = False) -> None:
        """Compile a version for the sizes of these inputs, and for the ints among them that become sizes."""
        began = time.perf_counter()
        types = [param.type for param in self.module.main.params]
        seen: dict[Any, int] = {}
        taken = {place for place in self._open if inputs[place] is not None}
        for place in taken:
            pairs = enumerate(zip(types[place].shape, inputs[place].shape, strict=True))
            seen.update(pair for axis, pair in pairs if not steady_only or (place, axis) in (self._steady or ()))
        ints = [place for place in self._ints if with_ints and inputs[place] is not None and inputs[place] >= 0]
        seen.update((types[place].value, inputs[place]) for place in ints)
        taken.update(ints)
        # Lists whose types speak of the same sizes learn them too.
        types = [map_dims(type_, lambda dim: seen.get(dim, sizes.substitute(dim, seen))) for type_ in types]
        module = specialisation.specialise(self.module, types)
        self._versions.append(version := Version(module, self.arrays, taken, self._versions))
        if steady_only:  # Its calls still count towards versions for all their sizes.
            self._general = version.pair, *self._general
            self._general_modules = {module: taken, **self._general_modules}
        else:
            self._parts[0] = self._special = *self._special, version.pair
            self._modules[module] = taken
        self._build_time = max(self._build_time, time.perf_counter() - began)

    def _run_general(self, inputs: Sequence[Any], commit: Commit | None, first_held: int) -> Sequence[Any]:
        shapes = tuple(getattr(inputs[place], "shape", None) for place in self._open)
        ints = tuple(inputs[place] for place in self._ints)
        began = time.perf_counter()
        results = self._run_first(self._general, inputs, commit, first_held)
        if results is None:
            raise InputError("the sizes of the inputs are not those that this program was compiled for")
        seconds, has_room = time.perf_counter() - began, len(self._special) < MOST_VERSIONS
        if (shapes or ints) and has_room and self._is_hot((shapes, ints), seconds, CALLS_BEFORE_SPECIALISING):
            self._try_to_specialise(inputs, True)
        elif shapes and ints and has_room and self._is_hot(shapes, seconds, 4 * CALLS_BEFORE_SPECIALISING):
            self._try_to_specialise(inputs, False)
        elif shapes and not self._is_general_final and self._is_partly_hot(shapes, seconds):
            self._try_to_specialise(inputs, False, True)
            self._is_general_final = True
        return results

    def _is_partly_hot(self, shapes: Sequence[Any], seconds: float) -> bool:
        places = zip(self._open, shapes, strict=False)
        now = {(place, axis): size for place, shape in places for axis, size in enumerate(shape or ())}
        self._steady = steady = now if self._steady is None else dict(self._steady.items() & now.items())
        heat = self._general_heat = [self._general_heat[0] + 1, self._general_heat[1] + seconds]
        return len(steady) < len(now) and heat[0] >= 4 * CALLS_BEFORE_SPECIALISING and heat[1] > self._build_time

    def _is_hot(self, key: Any, seconds: float, calls: int) -> bool:
        if len(self._heat) > _MOST_SIZES:
            self._heat.clear()
        heat = self._heat.setdefault(key, [0, 0.0])
        heat[:] = heat[0] + 1, heat[1] + seconds
        return heat[0] >= calls and ((self._specialises_early and not self._special) or heat[1] > self._build_time)

    def _try_to_specialise(self, inputs: Sequence[Any], with_ints: bool, steady_only: bool = False) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self.specialise(inputs, with_ints, steady_only)
            except Exception as error:
                self._open = self._ints = []
                faults.report("a program could not be specialised for its sizes, so it keeps its general code", error)
            finally:
                self._heat.clear()
                self._lock.release()

    def _profile(
        self, inputs: Sequence[Any], commit: Commit | None, first_held: int, spans: list[timeline.Span]
    ) -> Any:
        """Run the timed form of the version that would have run."""
        for module, taken in (self._modules | self._general_modules).items():
            if module not in self._timed:
                self._timed[module] = Version(module, self.arrays, taken, self._versions, timed=True)
            with self._timed[module].recording(spans) as profile:
                results = self._run_first((self._timed[module].pair,), inputs, commit, first_held, profile)
            if results is not None:
                return results
        return self._run_general(inputs, commit, first_held)


def _resize_thread_pool() -> None:
    global _limits
    chosen, limit = settings.chosen_threads, settings.library_thread_limit()
    link.load_shared("thread_pool.c").ab_set_threads(settings.get_num_threads())
    _limits = chosen, limit
    ask_limit = getattr(sys.modules.get("torch"), "get_num_threads", settings.library_thread_limit)
    _USUAL[0] = (vars(settings), "chosen_threads", chosen), (vars(timeline), "spans", None), (ask_limit, limit)
