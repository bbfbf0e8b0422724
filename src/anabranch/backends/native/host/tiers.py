"""Calling compiled code, and compiling it again for the sizes that keep coming."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from anabranch import background, forks, processors, settings
from anabranch.backends import timeline
from anabranch.backends.host import Commit, targets_of
from anabranch.backends.native.build import link
from anabranch.backends.native.host import loader
from anabranch.backends.native.host.loader import Translation, Version
from anabranch.errors import InputError
from anabranch.ir import Module, ops, sizes
from anabranch.ir.types import dims
from anabranch.passes import specialisation
from anabranch.passes.fixed_sizes import fixed_sizes

CALLS_BEFORE_SPECIALISING = 4
MOST_VERSIONS = 8
_SMALL_MODULE = 1000  # Nodes.
_MANY_INPUTS = 100  # Of open sizes. Python checks each at every call of the general code, which takes milliseconds.
_SHORT_CALL = 1e-3  # Seconds.
_SHORT_FIRST_CALL = 25e-3  # Threads that slept during the build can take half of this to reach their cores.
_LEAST_SHARE = 0.1  # Of a call's time, that a version is taken to shorten.
_SAMPLING = 32  # As in python.c: of so many calls that the fast path gives to general code, one is left to be counted.
_MOST_SIZES = 256
_FAILURE = "a program could not be specialised for its sizes, so it keeps its general code"
Sizes = dict[tuple[int, int | None], sizes.Dim]  # By input and axis. An int has no axis.
_limits: object = None  # What `set_num_threads` and PyTorch allowed when the thread pool was last sized.
_USUAL: list[Any] = [((object, None),)]  # The conditions for `fast_path`, which fail until the pool is sized.


def compile_module(module: Module, arrays: str = "torch") -> Runner:
    """Compile a pure module without gradient marks. Its runner makes "torch" tensors or "numpy" arrays."""
    if arrays not in ("torch", "numpy"):
        raise ValueError(f'arrays are "torch" or "numpy", not {arrays!r}')
    return Runner(loader.with_eager_draws(module) if arrays == "torch" else module, arrays)


class Runner:
    """The general code serves all sizes. Sizes that come again and again get a version of their own.

    The first such version of a small module with short calls comes after a few calls. Any other waits until its sizes
    have taken as long to run as a version takes to build, so compiling never costs much more than running. Time in
    large products and convolutions does not count, as no version shortens it.
    Where sizes keep changing, one version knows just those that do not, which may be none. So the first general code
    never stays in heavy use, and is built as a baseline tier, with less optimisation.

    Control flow over small tensors gains most from known sizes, and thousands of calls would pass before a version came
    from the background. So its first call builds one for its own sizes before it returns.
    """

    def __init__(self, module: Module, arrays: str) -> None:
        self.module, self.arrays = module, arrays
        params = enumerate(module.main.params)
        self._open = [at for at, p in params if p.is_tensor and not all(isinstance(size, int) for size in p.type.shape)]
        self._versions: list[Version] = []
        self._build_time = 0.0
        self._lock = forks.lock()
        used = [node.op for node in module.walk()]
        is_small = len(used) < _SMALL_MODULE  # Specialising a larger one would hold up its first call.
        has_control_flow = not {ops.if_, ops.loop, ops.call}.isdisjoint(used)
        self._fixed: Sizes = {**fixed_sizes(module)} if is_small else {}
        first = self._translate(self._fixed, baseline=bool(self._open))
        self.schedule, self._tunable_share = first.generated.schedule, max(first.generated.tunable_share, _LEAST_SHARE)
        # A build in the background takes a core, which large products would miss more than they gain.
        self._builds_aside = settings.builds_in_background()
        is_tunable = self._tunable_share > 0.5 or not self._builds_aside
        self._specialises_first_call = is_small and has_control_flow and is_tunable and self._builds_aside
        self._ints = specialisation.ints_that_are_sizes(module)
        self._likely: tuple[Sizes, Translation] | None = None  # The version that the first call is expected to ask for.
        self._job: background.Job | None = None
        if self._specialises_first_call:
            self._job = background.Job(self._translate_for_hints, _FAILURE)
            background.do_now(self._job)
            self._specialises_first_call = not self._job.has_failed
        pair = self._load(first, self._likely[1].units if self._likely else ())
        self._general: tuple[Any, ...] = (pair,)  # The versions that leave sizes open, best first.
        self._special: tuple[Any, ...] = ()
        self._run, self._functions = loader.entry(), loader.array_functions(arrays)
        self._timed: dict[Version, Version] = {}
        self._heat: dict[Any, list[float]] = {}  # Calls and seconds, by the sizes that a version would know.
        self._latest: Any = None  # The shapes and ints of the last call of general code.
        self._steady: Sizes | None = None  # Those that have never changed, as far as the shapes have been compared.
        self._new_shapes: list[tuple[Any, ...]] = []  # To compare them at each call would slow down small steps.
        self._steady_heat: list[float] | None = [0, 0.0]  # None once there is a version for them.
        self._specialises_early = len(self._open) > _MANY_INPUTS or (is_small and is_tunable)
        final = () if self._open or self._ints else self._general
        self._parts: list[Any] = [final, self._functions, None, _USUAL, False, final]

    def __call__(
        self, inputs: Sequence[Any], commit: Commit | None = None, first_held: int = sys.maxsize
    ) -> Sequence[Any]:
        if (settings.chosen_threads, settings.library_thread_limit(), background.is_building) != _limits:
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

    def fast_path(self, records_gradients: Callable[[], bool], defined: bool) -> Callable[..., list[Any] | None]:
        """A call that passes through no Python, for inputs of the right classes.

        It gives None, having done nothing, unless the inputs fit, are row-major, overlap none that is written, need no
        gradient, and have code that is final. With `defined`, none of them may be None either.
        """
        self._parts[2], self._parts[4] = records_gradients, defined
        return loader.entry(self._parts)

    def hold(self, first: int) -> Any:
        """A runner whose results from this one on stay in native memory. Lists are handles for native runners."""
        return functools.partial(self, first_held=first)

    @property
    def versions(self) -> int:
        """How many specialised versions there are."""
        return len(self._special)

    def specialise(self, inputs: Sequence[Any]) -> None:
        """Compile a version now for the sizes of these inputs, and for the ints among them that become sizes."""
        self._add_special(self._sizes(*self._key(inputs)))

    def _key(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return (*[getattr(inputs[at], "shape", None) for at in self._open],), (*[inputs[at] for at in self._ints],)

    def _sizes(self, shapes: Sequence[Any], ints: Sequence[Any] = ()) -> Sizes:
        found: Sizes = {(at, None): n for at, n in zip(self._ints, ints, strict=False) if n is not None and n >= 0}
        for at, shape in zip(self._open, shapes, strict=True):
            found.update(((at, axis), size) for axis, size in enumerate(shape or ()))
        return found

    def _dims(self, known: Sizes) -> dict[Any, Any]:
        params = self.module.main.params
        return {dims(params[at].type)[axis or 0]: size for (at, axis), size in known.items()}

    def _translate(self, known: Sizes, baseline: bool = False) -> Translation:
        module = specialisation.for_sizes(self.module, self._dims(known)) if known else self.module
        return Translation(module, {at for at, _ in known}, baseline=baseline)

    def _translate_for_hints(self) -> None:
        """The first call usually has the sizes of the capture. Both of its versions then share the compiler's cores."""
        hints: Any = [[dim and sizes.hint(dim) for dim in dims(param.type)] for param in self.module.main.params]
        shapes, ints = [hints[at] for at in self._open], [hints[at][0] for at in self._ints]
        if (shapes or ints) and all(None not in row for row in (*shapes, ints)):
            known = self._sizes(shapes, ints)
            self._likely = known, self._translate(known)

    def _load(self, translation: Translation, ahead: Sequence[link.Unit] = ()) -> Any:
        began = time.perf_counter()
        version = Version(translation, self.arrays, self._versions, ahead)
        self._versions = [*self._versions, version]
        if not background.is_current():  # There it gives way to others, which may take any time.
            self._build_time = max(self._build_time, translation.seconds + time.perf_counter() - began)
        return version.pair

    def _add_special(self, known: Sizes) -> None:
        likely, self._likely = self._likely, None
        pair = self._load(likely[1] if likely and likely[0] == known else self._translate(known))
        self._special = *self._special, pair
        self._update_fast_path()

    def _update_fast_path(self) -> None:
        """It takes general code too, once that is as good as it will get."""
        self._parts[0] = self._special
        self._parts[5] = (*self._special, *(self._general[:1] if self._steady_heat is None else ()))

    def _add_steady(self, known: Sizes) -> None:
        """Its calls still count towards versions for all their sizes."""
        pair = self._load(self._translate(self._fixed | known))
        with self._lock:
            self._general = pair, *self._general
            self._steady_heat = None if known == self._steady else self._steady_heat
            self._update_fast_path()

    def _run_general(self, inputs: Sequence[Any], commit: Commit | None, first_held: int) -> Sequence[Any]:
        if background.failures:
            background.report_failures()
        key, began = self._key(inputs), time.perf_counter()
        results = self._run_first(self._general, inputs, commit, first_held)
        if results is None and not any(version.module is self.module for version in self._versions):
            pair = self._load(self._translate({}, baseline=True))  # As a rule this call fails, and that code says how.
            with self._lock:
                self._general, self._fixed = (*self._general, pair), {}
                self._steady_heat = [0, 0.0]
            return self._run_general(inputs, commit, first_held)
        if results is None:
            raise InputError("the sizes of the inputs are not those that this program was compiled for")
        if any(key) and self._lock.acquire(blocking=False):
            try:
                self._count(*key, time.perf_counter() - began)
            finally:
                self._lock.release()
        return results

    def _count(self, shapes: tuple[Any, ...], ints: tuple[Any, ...], seconds: float) -> None:
        if self._latest is None:
            with forks.no_fork:
                background.warming.add(self)
            background.collect_if_due()
            self._specialises_first_call &= seconds < _SHORT_FIRST_CALL
            if self._specialises_first_call:
                self._job = background.Job(functools.partial(self._add_special, self._sizes(shapes, ints)), _FAILURE)
                background.do_now(self._job)
        if len(self._heat) > _MOST_SIZES:
            self._heat.clear()
            self._compare_shapes()
        self._latest = shapes, ints
        is_sampled = self._parts[2] is not None and len(self._parts[5]) > len(self._special)
        spent = seconds * self._tunable_share * (_SAMPLING if is_sampled else 1)
        own, alike = self._heat.setdefault(self._latest, [0, 0.0]), self._heat.setdefault((shapes, ()), [0, 0.0])
        if not alike[0]:
            self._new_shapes.append(shapes)
        for heat in own, alike is not own and alike, self._steady_heat:
            if heat:
                heat[:] = heat[0] + 1, heat[1] + spent
        from_first_call = 1 if self._specialises_first_call else 0  # That version does not use up the early one.
        is_short = seconds < _SHORT_CALL or not self._builds_aside
        is_early = is_short and self._specialises_early and len(self._special) <= from_first_call
        is_due = self._steady_heat is None or max(alike[1], self._steady_heat[1]) > self._build_time
        if is_due or (is_early and alike[0] >= CALLS_BEFORE_SPECIALISING):
            self._ask(CALLS_BEFORE_SPECIALISING, 4 * CALLS_BEFORE_SPECIALISING, self._build_time, is_early)

    def _compare_shapes(self) -> None:
        while self._new_shapes:
            now = self._sizes(self._new_shapes.pop())
            steady = now if self._steady is None else dict(self._steady.items() & now.items())
            if steady != self._steady:
                self._steady, self._steady_heat = steady, self._steady_heat or [0, 0.0]

    def promote(self) -> None:
        with self._lock:
            calls = 2 if len(self._heat) <= 2 else CALLS_BEFORE_SPECIALISING  # Two are enough if all were alike.
            self._ask(calls, calls, 0.0, True)

    def _ask(self, calls: int, calls_for_some: int, seconds: float, is_early: bool) -> None:
        """Have a version built for all or some of the latest sizes, if they have come so often and run for so long."""
        if self._job and (self._job.has_failed or self._job.is_pending):
            return
        self._compare_shapes()
        shapes, ints = self._latest
        heat, has_changed = self._steady_heat, len(self._steady or ()) < sum(len(shape or ()) for shape in shapes)
        choices = [((shapes, ints), calls), ((shapes, ()), calls_for_some)][: 1 + bool(shapes)]
        for key, least in choices if len(self._special) < MOST_VERSIONS else ():
            count, spent = self._heat.get(key, (0, 0.0))
            if count >= least and (is_early or spent > seconds):
                return self._submit(self._add_special, self._sizes(*key))
        if heat and has_changed and heat[0] >= calls_for_some and heat[1] > seconds:
            self._submit(self._add_steady, self._steady or {})

    def _submit(self, add: Callable[[Sizes], None], known: Sizes) -> None:
        def work() -> None:
            add(known)
            self._heat = {}

        for dim, size in self._dims(self._sizes(*self._latest)).items():
            sizes.set_hint(dim, size)
        self._job = background.Job(work, _FAILURE)
        background.submit(self._job)

    def _profile(
        self, inputs: Sequence[Any], commit: Commit | None, first_held: int, spans: list[timeline.Span]
    ) -> Any:
        """Run the timed form of the version that would have run."""
        for pair in (*self._special, *self._general):
            version = next(version for version in self._versions if version.pair is pair)
            if version not in self._timed:
                timed = Translation(version.module, version.defined, timed=True)
                self._timed[version] = Version(timed, self.arrays, self._versions)
            with self._timed[version].recording(spans) as profile:
                results = self._run_first((self._timed[version].pair,), inputs, commit, first_held, profile)
            if results is not None:
                return results
        return self._run_general(inputs, commit, first_held)


def _resize_thread_pool() -> None:
    """A build gets a core of its own. A thread that shared one with it would hold up the others at each kernel."""
    global _limits
    chosen, limit, is_building = settings.chosen_threads, settings.library_thread_limit(), background.is_building
    _limits = chosen, limit, is_building
    count = settings.get_num_threads()
    link.load_shared("thread_pool.c").ab_set_threads(count - (is_building and count == processors.available()))
    ask_limit = getattr(sys.modules.get("torch"), "get_num_threads", settings.library_thread_limit)
    _USUAL[0] = (
        (vars(settings), "chosen_threads", chosen),
        (vars(background), "is_building", is_building),
        (vars(timeline), "spans", None),
        (ask_limit, limit),
    )
