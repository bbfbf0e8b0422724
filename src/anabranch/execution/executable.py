"""The flat call: inputs in, results out, with eager's writes, aliases, strides and gradients."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch import passes
from anabranch.backends.host import Commit, Runner
from anabranch.execution import arrays as numpy_arrays
from anabranch.execution import choice
from anabranch.execution.lowering import lower_for_call
from anabranch.execution.results import Origins, copy_inputs, separate
from anabranch.execution.training import Training
from anabranch.execution.variants import Variants
from anabranch.ir import Module, TensorType, Value, ops, sizes
from anabranch.ir.interface.nested import filled, leaves, mapped
from anabranch.ir.limits import raised_limits
from anabranch.ir.types import dims
from anabranch.passes.memory.flow import refers, tensor_in
from anabranch.passes.memory.origins import MOVED, UNSHARED, without_parted_results
from anabranch.passes.memory.sharing import Sharing
from anabranch.passes.memory.strides.result_orders import sort_axes, unsort_axes
from anabranch.passes.memory.variants import Variant, variant_module

# It takes the inputs and perhaps a `commit`, and checks their types itself. It may give None, having done nothing.
FastPath = Callable[..., "Sequence[Any] | None"]


@functools.cache
def arrays_module(kind: str) -> Any:
    """The operations on "torch" tensors or on "numpy" arrays."""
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


def _may_have_gradient(value: Value) -> bool:
    tensor = tensor_in(value.type)
    return tensor is not None and (tensor.dtype.is_float or tensor.dtype.is_complex)


class Executable:
    """It compiles on the first call, and may be called from several threads."""

    @raised_limits()
    def __init__(self, source: Module, backend: str = "auto", *, arrays: str | None = None) -> None:
        """`arrays` is "torch" or "numpy". Without it, each call goes by its inputs."""
        choice.check_backend(backend)
        source, self._views = without_parted_results(source)
        self.source, self.lowered = source, lower_for_call(source)
        self.backend, self.chosen, self.arrays = backend, "", arrays  # `chosen` is the back end of the last compile.
        lowered, module = self.lowered, self.lowered.module
        self._count = lowered.results
        self._number_lists = {place for place, x in enumerate(module.main.params) if x.is_list and not refers(x)}
        self._inputs = [place for place, param in enumerate(module.main.params) if refers(param)]
        self._is_differentiable = bool(lowered.tracked or lowered.sees_history) or any(
            map(_may_have_gradient, source.main.results)
        )
        tensors = [place for place, result in enumerate(source.main.results) if refers(result)]
        self._row_major = [place for place in tensors if place not in dict(lowered.origins)]
        self._origins = Origins(lowered.origins, len(module.main.results))
        self._commits_early = any(node.op is ops.store for node in module.walk())
        self._irregular: Variants | None = Variants(source, lowered)
        self._training = Training(source, lowered)
        self._variants: dict[Variant, Executable] = {}
        self._runners: dict[Any, Runner] = {}
        self._native: dict[Any, bool] = {}
        self._fast_paths: dict[str, FastPath] = {}

    @functools.cached_property
    def module(self) -> Module:
        """What the back end runs when no gradient is needed."""
        return passes.for_backend(sort_axes(self.lowered.module, self.lowered.orders))

    @functools.cached_property
    def _sharing(self) -> Sharing:
        return Sharing(self.module, self._count)

    @functools.cached_property
    def _on_pytorch(self) -> Executable:
        """For writes that only PyTorch can carry out."""
        return Executable(self.source, "torch", arrays="torch")

    def fast_path(self, kind: str) -> FastPath | None:
        """It exists once there is native code. The caller checks classes, NumPy's dtypes, and that no tool is on."""
        return None if self._views or (kind == "numpy" and self.lowered.written) else self._fast_paths.get(kind)

    @raised_limits()
    def runner(self, arrays: str = "torch", wanted: tuple[bool, ...] | None = None) -> Runner:
        key = wanted or arrays
        if key in self._runners:
            return self._runners[key]
        if wanted:
            runner = self._training.runner(wanted, self._compile)
        else:
            runner, self.chosen = choice.compile_module(self.module, self.backend, arrays)
            self._native[key] = self.chosen == "native"
            needs_python = arrays == "torch" and self._training.makes_leaves
            needs_python |= bool(self._irregular and self._irregular.sized)
            if hasattr(runner, "fast_path") and not needs_python:
                self._fast_paths[arrays] = self._make_fast_path(runner, arrays)
        self._runners[key] = runner
        return runner

    @raised_limits()
    def _compile(self, module: Module) -> Runner:
        runner, self.chosen = choice.compile_module(passes.strip_marks(module), self.backend, "torch")
        return runner

    def _make_fast_path(self, runner: Any, kind: str) -> FastPath:
        """The native runner checks the inputs, and Python takes part only where the results may need work."""
        arrays, main, traced = arrays_module(kind), self.lowered.module.main, self._origins.traced
        run = runner.fast_path(arrays.records_gradients if self._is_differentiable else bool, bool(self.lowered.needed))
        pairs = [(place, number) for place, numbers in self._sharing.passed for number in numbers]
        has_lists = any(main.results[place].is_list for place, *_ in (*pairs, *traced))
        has_lists |= any(main.params[number].is_list for _, number in pairs)

        def call(inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any] | None:
            results, seen = run(inputs, commit and functools.partial(self._commit, arrays, inputs, commit)), [UNSHARED]
            if results is None or has_lists:
                return results and self._finish(kind, results, inputs)
            for _, start, _ in traced:
                if results[start] >= 0 or results[start] in seen:
                    return self._finish(kind, results, inputs)
                seen.append(results[start])
            for place, number in pairs:
                if results[place] is inputs[number]:
                    return self._finish(kind, results, inputs)
            unsort_axes(results, self.lowered.orders, arrays.with_axes)
            for place, start, end in traced:
                if results[start + 1] & MOVED:
                    results[place] = arrays.laid_out(results[place], tuple(results[start + 3 : end]))
            return results[: self._count]

        return call if pairs or traced or self._commits_early else run

    def _kind(self, inputs: Sequence[Any]) -> str:
        for place in self._inputs:
            for x in leaves(inputs[place]):
                return "numpy" if isinstance(x, np.ndarray) else "torch"
        return "torch" if sys.modules.get("torch") else "numpy"

    def __call__(self, inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        kind = self.arrays or self._kind(inputs)
        if kind == "torch":
            arrays_module(kind).other_tools.refuse("a graph")
        elif self.lowered.written:
            for array in leaves([inputs[place] for place in self.lowered.written]):
                numpy_arrays.check_writable(array)
        results: Any = self._fast_paths[kind](inputs, commit) if kind in self._fast_paths else None
        if results is None:
            results = self._call_in_general(kind, inputs, commit)
        for place, view, is_read in self._views:
            result, tensors = results[place], arrays_module("torch")
            results[place] = view(result) if kind == "torch" else tensors.on_array(view, result)
            if is_read and kind == "torch":
                tensors.stands_for(results[place], result)
        return results

    def _call_in_general(self, kind: str, inputs: Sequence[Any], commit: Commit | None) -> Sequence[Any]:
        lowered, arrays = self.lowered, arrays_module(kind)
        if self._irregular and self._irregular.watched and (adapted := self._irregular.adapt(arrays, inputs)):
            return self._call_variant(kind, inputs, commit, *adapted)
        if lowered.written and self.backend in ("auto", "native") and self._writes_negated(arrays, inputs):
            return self._on_pytorch(inputs, commit)
        given = self._with_stand_ins(arrays, inputs) if lowered.needed else inputs
        early = functools.partial(self._commit, arrays, inputs, commit) if self._commits_early and commit else None
        skipped = self._number_lists  # They may be long.
        tensors = [None if place in skipped else x for place, x in enumerate(inputs)] if skipped else inputs
        if self._is_differentiable and (wanted := arrays.needs_gradient(tensors) or self._for_leaves(kind, inputs)):
            runner = self._runners.get(wanted) or self.runner("torch", wanted)
            return self._training.call(runner, self._origins, inputs, given, early, is_variant=not self._irregular)
        runner = self._runners.get(kind) or self.runner(kind)
        return self._finish(kind, list(runner(given, early)), inputs)

    def _for_leaves(self, kind: str, inputs: Sequence[Any]) -> tuple[bool, ...] | None:
        """What a call wants whose inputs need no gradient, but whose own leaves may."""
        records = kind == "torch" and self._training.makes_leaves and arrays_module(kind).can_record()
        return (False,) * max(len(inputs), 1) if records else None

    def _writes_negated(self, arrays: Any, inputs: Sequence[Any]) -> bool:
        return any(map(arrays.is_negated, leaves([inputs[place] for place in self.lowered.written])))

    def _with_stand_ins(self, arrays: Any, inputs: Sequence[Any]) -> list[Any]:
        given, params = list(inputs), self.lowered.module.main.params

        def zeros(type_: TensorType) -> Any:
            """In sizes that keep what the types promise."""
            known = _known_sizes(params, inputs)
            shape = [0 if dim is None else known.get(dim, int(max(sizes.lower(dim), 0))) for dim in type_.shape]
            return arrays.zeros(type_.with_shape(shape))

        for place in self.lowered.needed:
            given[place] = filled(given[place], params[place].type, zeros)
        return given

    def _finish(self, kind: str, results: list[Any], inputs: Sequence[Any]) -> list[Any]:
        """Give the results of a run without gradients the memory that they have in eager."""
        arrays = arrays_module(kind)
        aliases = self._origins.take(results, inputs) if self._origins.traced else None
        if self._native[kind]:  # A result of native code is new and row-major, unless it is an input itself.
            copy_inputs(self._sharing, arrays, results, inputs)
        else:
            for place in self._row_major:
                results[place] = mapped(arrays.contiguous, results[place])
            separate(self._sharing, arrays, results, inputs)
        if aliases:
            unsort_axes(results, self.lowered.orders, arrays.with_axes)
            self._origins.restore(arrays, results, aliases)
        del results[self._count :]
        return results

    def _commit(self, arrays: Any, inputs: Sequence[Any], commit: Commit, stores: dict[int, Any]) -> None:
        results = [stores.get(place) for place in range(len(self.lowered.module.main.results))]
        aliases = self._origins.take(results, inputs)
        results = mapped(arrays.clone, results)
        self._origins.restore(arrays, results, aliases)
        if own := {place: results[place] for place in stores if place < self._count}:
            commit(own)

    def _call_variant(
        self, kind: str, inputs: Sequence[Any], commit: Commit | None, variant: Variant, adapted: list[Any]
    ) -> list[Any]:
        arrays, irregular = arrays_module(kind), self._irregular
        assert irregular is not None
        if variant not in self._variants:
            made = Executable(variant_module(self.source, variant), self.backend, arrays=self.arrays)
            made._irregular = None
            self._variants[variant] = made

        def key(x: Any) -> Any:
            steps = tuple(step for step, size in zip(arrays.strides(x), x.shape, strict=True) if size > 1)
            return arrays.address(x), x.shape, steps, getattr(x, "requires_grad", False)

        def renamed(place: int, value: Any) -> Any:
            """The variant has a view for an argument."""
            is_passed = originals and place in irregular.passed
            return mapped(lambda x: originals.get(key(x), x), value) if is_passed else value

        def forward(stores: dict[int, Any]) -> None:
            assert commit is not None
            commit({place: renamed(place, value) for place, value in stores.items()})

        changed = [inputs[each.place] for each in variant if adapted[each.place] is not inputs[each.place]]
        originals = {key(x): x for x in leaves(changed) if 0 not in x.shape} if self._origins.traced else {}
        results = self._variants[variant](adapted, commit and forward)
        self.chosen = self._variants[variant].chosen
        return list(itertools.starmap(renamed, enumerate(results)))
