"""The flat call: inputs in, results out, with eager's writes, aliases and gradients."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch import passes
from anabranch.backends.host import Commit, Runner
from anabranch.errors import InputError
from anabranch.execution import arrays as numpy_arrays
from anabranch.execution import choice, overlap
from anabranch.execution.lowering import Lowered, lower
from anabranch.execution.results import Origins, Sharing, mapped, tensors, unshare
from anabranch.ir import ListType, Module, TensorType, Value, ops, sizes
from anabranch.ir.room import room
from anabranch.ir.types import dims
from anabranch.passes.memory.flow import refers

Call = Callable[[Sequence[Any]], Any]
Attempt = Callable[[Sequence[Any]], "Sequence[Any] | None"]


@functools.cache
def _arrays(kind: str) -> Any:
    if kind == "numpy":
        return numpy_arrays
    from anabranch.backends.torch import tensors

    return tensors


def _known_sizes(params: Sequence[Value], inputs: Sequence[Any]) -> dict[Any, int]:
    """What the defined inputs make of the symbols in their types."""
    known: dict[Any, int] = {}
    for param, value in zip(params, inputs, strict=True):
        if value is not None and not param.is_list:
            known.update(zip(dims(param.type), value.shape if param.is_tensor else [value], strict=False))
    return known


def _filled(arrays: Any, value: Any, type_: Any, known: Callable[[], dict[Any, int]]) -> Any:
    """The input with an empty list or zeros for what is undefined, in sizes that keep what the types promise."""
    if isinstance(type_, ListType):
        return [_filled(arrays, item, type_.item, known) for item in value or ()]
    if value is not None or not isinstance(type_, TensorType):
        return value
    found = known()
    shape = [0 if dim is None else found.get(dim, int(max(sizes.lower(dim), 0))) for dim in type_.shape]
    return arrays.zeros(type_.with_shape(shape))


def _unless_given(arrays: Any, result: Any, inputs: list[Any]) -> Any:
    """The result, with a copy in place of each tensor that is one of the inputs."""
    given = set(map(id, tensors(inputs) if list in map(type, inputs) else inputs))
    if type(result) is list:
        return mapped(lambda x: arrays.clone(x) if id(x) in given else x, result)
    return arrays.clone(result) if id(result) in given else result


class Executable:
    """It compiles on the first call, and may be called from several threads.

    Given a `Lowered` in place of the captured module, it refuses the arguments that need the module lowered anew:
    those that overlap a written one, and strided ones whose layout matters.
    """

    @room()
    def __init__(self, source: Module | Lowered, backend: str = "auto", *, arrays: str | None = None) -> None:
        """`arrays` is "torch" or "numpy". Without it, each call goes by its inputs."""
        choice.check_backend(backend)
        self.source = source if isinstance(source, Module) else None
        self.lowered = lowered = lower(source, origins=True) if isinstance(source, Module) else source
        self.backend, self.chosen, self.arrays = backend, "", arrays  # `chosen` is the back end of the last compile.
        module, self._count = lowered.module, lowered.results
        self._first_final = len(module.main.results) - len(lowered.written)
        self._inputs = [place for place, param in enumerate(module.main.params) if refers(param)]
        self._holds = [refers(result) for result in module.main.results]
        sharing = Sharing(module)
        self._tensors = [place for place in sharing.reached if place < self._count]
        self._constants = sharing.constant
        self._suspects = sharing.suspects([place for place in self._tensors if place not in sharing.constant])
        self._shared = sorted({number for place in self._suspects for number in sharing.inputs[place]})
        self._finals = list(enumerate(lowered.written, self._first_final))
        self._stale = [place for place, _ in self._finals if sharing.inputs[place].intersection(lowered.written)]
        self._origins = Origins(module, lowered.origins, self._first_final) if lowered.origins else None
        self._offers = any(node.op is ops.store for node in module.walk())
        # Python code that runs midway sees the writes so far, while the graph may still need what they replace.
        self._interrupted = any(node.op is ops.opaque and node.attrs["effect"] for node in module.walk())
        self._runners: dict[Any, Runner] = {}
        self._native: dict[Any, bool] = {}
        self._passed = [(place, sharing.inputs[place]) for place in self._tensors if sharing.inputs[place]]
        self._lean: dict[str, Call] = {}
        # Quicker still, on tensors whose types it checks itself. It may give None instead, having done nothing.
        self.attempt: Attempt | None = None
        self._variants: dict[tuple[overlap.Pooled, ...], Executable] = {}

    @functools.cached_property
    def module(self) -> Module:
        """What the back end runs when no gradient is needed."""
        return choice.for_backend(self.lowered.module)

    @room()
    def runner(self, arrays: str = "torch", wanted: tuple[bool, ...] | None = None) -> Runner:
        key = wanted or arrays
        if key not in self._runners:
            if wanted:
                from anabranch.backends.torch.autograd import differentiable

                self._runners[key] = differentiable(self.lowered.module, wanted, self._compile, self.lowered.written)
            else:
                runner, chosen = choice.compile_module(self.module, self.backend, arrays)
                self._runners[key], self._native[key], self.chosen = runner, chosen == "native", chosen
                if chosen == "native":
                    self._add_lean_calls(runner, arrays)
        return self._runners[key]

    def _add_lean_calls(self, runner: Any, kind: str) -> None:
        """For a native module that leaves nothing to do around a run, unless a result turns out to be an alias."""
        lowered, main = self.lowered, self.lowered.module.main
        pairs = [(place, number) for place, numbers in self._passed for number in numbers]
        lists = [main.results[place].is_list or main.params[number].is_list for place, number in pairs]
        lists += [main.results[place].is_list for place, _ in lowered.origins]
        if lowered.written or lowered.row_major or lowered.needed or self._offers or any(lists):
            return
        needs_gradient, starts = _arrays(kind).needs_gradient, [start for _, start in lowered.origins]

        def looking(run: Attempt) -> Attempt:
            def call(inputs: Sequence[Any]) -> Sequence[Any] | None:
                row, seen = run(inputs), []
                if row is None:
                    return None
                for start in starts:
                    if row[start] >= 0 or row[start] in seen:
                        return self._finish(kind, list(row), inputs, False)
                    seen.append(row[start])
                for place, number in pairs:
                    if row[place] is inputs[number]:
                        return self._finish(kind, list(row), inputs, False)
                return row[: self._count]

            return call if pairs or starts else run

        run = looking(runner.__call__)
        self._lean[kind] = lambda inputs: self._call(kind, inputs, None) if needs_gradient(inputs) else run(inputs)
        if kind == "torch":
            self.attempt = looking(runner.attempt())

    def shortest(self, kind: str) -> Call:
        """The quickest way known so far to make any call without `commit` on this kind of array."""
        return self._lean.get(kind, self.__call__)

    @room()
    def _compile(self, module: Module) -> Runner:
        runner, self.chosen = choice.compile_module(passes.optimise(passes.strip_marks(module)), self.backend, "torch")
        return runner

    def _kind(self, inputs: Sequence[Any]) -> str:
        for place in self._inputs:
            x = inputs[place]
            if (x := next(tensors(x), None) if type(x) is list else x) is not None:
                return "numpy" if isinstance(x, np.ndarray) else "torch"
        return "torch" if sys.modules.get("torch") else "numpy"

    def __call__(self, inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        kind = self.arrays or self._kind(inputs)
        return self._lean[kind](inputs) if kind in self._lean else self._call(kind, inputs, commit)

    def _call(self, kind: str, inputs: Sequence[Any], commit: Commit | None) -> Sequence[Any]:
        lowered, arrays = self.lowered, _arrays(kind)
        if lowered.written or lowered.row_major:
            places, written = self._irregular(arrays, inputs)
            if places:
                return self._call_pooled(arrays, kind, inputs, commit, places, written)
            for place in lowered.certain:
                arrays.check_writable(inputs[place], place in lowered.tracked)
        wanted = arrays.needs_gradient(inputs)
        runner = self._runners.get(wanted or kind) or self.runner(kind, wanted)
        given = self._prepared(arrays, inputs) if lowered.needed or self._interrupted else inputs
        row = list(runner(given, functools.partial(self._commit, arrays, inputs, commit) if self._offers else None))
        return self._finish(kind, row, inputs, bool(wanted))

    def _finish(self, kind: str, row: list[Any], inputs: Sequence[Any], wanted: bool) -> list[Any]:
        lowered, arrays = self.lowered, _arrays(kind)
        aliases = self._origins.take(arrays, row, inputs) if self._origins else None
        if wanted:  # The differentiable runner makes copies itself.
            for place in self._tensors:
                row[place] = mapped(arrays.contiguous, row[place])
        elif self._native.get(kind):  # A result of native code is new and contiguous, unless it is an input itself.
            for place, numbers in self._passed:
                if row[place] is not None:
                    row[place] = _unless_given(arrays, row[place], [inputs[number] for number in numbers])
        else:
            self._separate(arrays, row, inputs)
        if self._stale and not wanted:
            stale = [at for at in self._stale if row[at] is not inputs[lowered.written[at - self._first_final]]]
            unshare(arrays, row, stale, [x for place in lowered.written for x in tensors(inputs[place])])
        for place, number in self._finals:
            self._write(arrays, number, inputs[number], row[place], number in lowered.tracked)
        if self._origins and aliases:
            self._origins.restore(arrays, row, aliases)
        del row[self._count :]
        return row

    def _separate(self, arrays: Any, row: list[Any], inputs: Sequence[Any]) -> None:
        for place in self._tensors:
            change, value = arrays.clone if place in self._constants else arrays.contiguous, row[place]
            row[place] = change(value) if isinstance(value, arrays.Tensor) else mapped(change, value)
        if self._suspects and (self._shared or len(self._suspects) > 1 or type(row[self._suspects[0]]) is list):
            unshare(arrays, row, self._suspects, [x for place in self._shared for x in tensors(inputs[place])])

    def _write(self, arrays: Any, number: int, old: Any, new: Any, tracked: bool) -> None:
        if type(old) is list:
            for pair in zip(old, new, strict=True):
                self._write(arrays, number, *pair, tracked)
        elif old is not None and new is not old:
            arrays.write(old, new, tracked, number in self.lowered.certain)

    def _commit(self, arrays: Any, inputs: Sequence[Any], commit: Commit | None, stores: dict[int, Any]) -> None:
        row = [stores.get(place) for place in range(len(self._holds))]
        aliases = self._origins.take(arrays, row, inputs) if self._origins else None
        row = [mapped(arrays.clone, value) if holds else value for value, holds in zip(row, self._holds, strict=True)]
        for place, number in self._finals:
            if place in stores:
                self._write(arrays, number, inputs[number], row[place], False)
        if self._origins and aliases:
            self._origins.restore(arrays, row, aliases)
        own = {place: row[place] for place in stores if place < self._count}
        if commit is not None and own:
            commit(own)

    def _prepared(self, arrays: Any, inputs: Sequence[Any]) -> list[Any]:
        given, params = list(inputs), self.lowered.module.main.params
        if self._interrupted and not arrays.needs_gradient(inputs):
            for place in self.lowered.written:
                given[place] = mapped(arrays.clone, given[place])
        for place in self.lowered.needed:
            given[place] = _filled(arrays, given[place], params[place].type, lambda: _known_sizes(params, inputs))
        return given

    def _irregular(self, arrays: Any, inputs: Sequence[Any]) -> tuple[set[int], set[int]]:
        """The inputs that the module's assumptions fail for, and those of them whose memory may be written."""
        lowered, final = self.lowered, self.source is None
        strided = {place for place in lowered.row_major if not all(map(arrays.is_contiguous, tensors(inputs[place])))}
        clashing = overlap.clashing(arrays, inputs, self._inputs, lowered.written, exactly=final)
        if not final:
            return clashing | strided, clashing | strided.intersection(lowered.written)
        if clashing or (strided and arrays is not numpy_arrays):
            params = lowered.module.main.params
            names = ", ".join(params[place].name or str(place) for place in sorted(clashing or strided))
            problem = "overlap in memory while one is written" if clashing else "must be contiguous for this program"
            raise InputError(f"the inputs {names} {problem}: pass copies")
        return set(), set()

    def _call_pooled(
        self, arrays: Any, kind: str, inputs: Sequence[Any], commit: Commit | None, places: set[int], written: set[int]
    ) -> list[Any]:
        assert self.source is not None
        variant, pooled = overlap.pool_inputs(arrays, self.source, inputs, places, written)
        if variant not in self._variants:
            self._variants[variant] = Executable(overlap.pooled_module(self.source, variant), self.backend, arrays=kind)

        def key(x: Any) -> Any:
            steps = tuple(step for step, size in zip(arrays.strides(x), x.shape, strict=True) if size > 1)
            return arrays.address(x), x.shape, steps, getattr(x, "requires_grad", False)

        originals = {key(x): x for place in places for x in tensors(inputs[place]) if 0 not in x.shape}

        def renamed(place: int, value: Any) -> Any:
            """A view of the pool that is the whole of an argument is that argument."""
            return mapped(lambda x: originals.get(key(x), x), value) if self._holds[place] else value

        def forward(stores: dict[int, Any]) -> None:
            if commit is not None:
                commit({place: renamed(place, value) for place, value in stores.items()})

        return [renamed(*result) for result in enumerate(self._variants[variant](pooled, forward))]
