"""Runs a compiled program so that PyTorch's autograd can differentiate it. `tape` makes the nodes."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from anabranch import autodiff, passes
from anabranch.autodiff.history import History
from anabranch.autodiff.opaque import collecting_sparse, decode, encode, owning, paired
from anabranch.backends.host import Commit, Runner
from anabranch.backends.torch import aliases, other_tools, tensors
from anabranch.backends.torch.arguments import Arguments
from anabranch.backends.torch.histories import drop_histories, give_history
from anabranch.backends.torch.tape import Output, Slot, Tap
from anabranch.errors import CaptureError, Error
from anabranch.ir import Location, Module, ops
from anabranch.ir.interface.nested import all_leaves, map_all
from anabranch.passes.memory.strides.result_orders import Orders, sort_axes, unsort_axes
from anabranch.torchlib import private

Compile = Callable[[Module], Runner]
Record = Callable[[list[Any], Arguments], None]  # It takes the results as the caller is to get them.
_MOST_PATHS = 1024
_checks: ContextVar[Sequence[Callable[[], None]]] = ContextVar("checks", default=())


@contextlib.contextmanager
def checks_before_backward() -> Iterator[list[Callable[[], None]]]:
    """Whatever is put in the list, now or later, is called before each backward pass of a run in this block."""
    token = _checks.set(checks := list[Callable[[], None]]())
    try:
        yield checks
    finally:
        _checks.reset(token)


def differentiable(
    module: Module,
    wanted: Sequence[bool],
    compile: Compile,
    *,
    relates: bool = True,
    overwritten: Mapping[int, Location | None] | None = None,
    orders: Orders | None = None,
) -> Differentiable:
    """A runner whose results carry gradients to the `wanted` inputs.

    `relates` is that of `autodiff.trace_history`, and `overwritten` what the function of that name has found.
    """
    if autodiff.Flow(module, wanted).values:
        return _Recorded(module, wanted, compile, relates, overwritten or {}, orders or {})
    return _Unrecorded(compile(module))


class Differentiable(abc.ABC):
    @abc.abstractmethod
    def start(self, arguments: Sequence[Any], commit: Commit | None) -> tuple[list[Any], Record]:
        """Dense results that share memory with nothing and have no history yet, and what gives them one."""

    def __call__(self, inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        computed, record = self.start(inputs, commit)
        record(results := map_all(lambda x: x, computed), Arguments([]))
        return results


class _Unrecorded(Differentiable):
    """No result depends on an input that needs a gradient."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def start(self, arguments: Sequence[Any], commit: Commit | None) -> tuple[list[Any], Record]:
        results = map_all(_fresh, list(self.runner(arguments, commit)))
        return results, lambda results, call: drop_histories(call.written)


def _fresh(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.detach() if value.requires_grad else value).clone(memory_format=torch.contiguous_format)


def _apart_from(results: list[Any], inputs: list[Any]) -> list[Any]:
    """For results of native code, each of which has memory of its own unless it is one of the inputs."""
    taken = set(map(id, all_leaves(inputs)))
    if taken.isdisjoint(map(id, all_leaves(results))):
        return results
    return map_all(lambda x: _fresh(x) if id(x) in taken else x, results)


def _without_graph(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and not value.is_leaf else value


def _requires_grad(value: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in all_leaves(value))


def _items(slot: Slot, value: Any, columns: Sequence[Any]) -> Iterator[tuple[Slot, Tensor, tuple[int, ...]]]:
    """Each tensor of a result, with its row."""
    if type(value) is list:
        for at, (item, *row) in enumerate(zip(value, *columns, strict=True)):
            yield from _items((*slot, at), item, row)
    elif value is not None:
        yield slot, value, tuple(columns)


def _get(values: list[Any], slot: Slot) -> Any:
    return functools.reduce(operator.getitem, slot, values)


def _put(values: list[Any], slot: Slot, value: Any) -> None:
    _get(values, slot[:-1])[slot[-1]] = value


def _in_grad_mode(mode: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    before = torch.is_grad_enabled()
    private.SET_GRAD_ENABLED(mode)
    try:
        return function(*arguments)
    finally:
        private.SET_GRAD_ENABLED(before)


class _Edges:
    """Numbers the tensors of the inputs that get a gradient. A set of them is an int with a bit for each."""

    def __init__(self, program: _Recorded, inputs: Sequence[Any]) -> None:
        self.program, self.inputs = program, inputs
        self.tensors = all_leaves([inputs[place] for place in program.parts.inputs])

    @functools.cached_property
    def starts(self) -> dict[int, list[int]]:
        """For each input, the number of each item's first tensor, and then the number after its last."""
        found, end = {}, 0
        for place in self.program.parts.inputs:
            items = self.inputs[place] if type(self.inputs[place]) is list else [self.inputs[place]]
            found[place] = list(itertools.accumulate((len(all_leaves(item)) for item in items), initial=end))
            end = found[place][-1]
        return found

    @functools.cached_property
    def tracked(self) -> int:
        return sum(1 << at for at, x in enumerate(self.tensors) if x is not None and x.requires_grad)

    def passed_on(self, place: int, item: int) -> Tensor:
        given = self.inputs[place]
        return given[item] if type(given) is list else given

    def of(self, inputs: dict[int, range | None]) -> int:
        found = 0
        for place, items in inputs.items():
            starts = self.starts[place]
            first, end = (starts[0], starts[-1]) if items is None else (starts[items.start], starts[items.stop])
            found |= (1 << end) - (1 << first)
        return found & self.tracked


class _Recorded(Differentiable):
    def __init__(
        self,
        module: Module,
        wanted: Sequence[bool],
        compile: Compile,
        relates: bool,
        overwritten: Mapping[int, Location | None],
        orders: Orders,
    ) -> None:
        self.compile, self.results = compile, len(module.main.results)
        self.overwritten, self.orders = overwritten, orders
        self.traced = traced = autodiff.trace_history(module, wanted, relates)
        self.module = passes.optimise(traced.module)
        self.wanted = wanted[: len(module.main.params)]
        self.parts = parts = autodiff.split(self.module, self.wanted, len(traced.probes))
        forward: Any = compile(sort_axes(parts.forward, orders))
        self.first_residual = parts.results + parts.logs
        residuals = parts.forward.main.results[self.first_residual :]
        self.is_tensor = [value.is_tensor for value in residuals]
        self.frees = not all(value.is_scalar for value in residuals)
        # Native code hands its residuals over without a copy. Lists stay native, so the backward pass must be too.
        self.is_native = hasattr(forward, "hold")
        self.holds = any(x.is_list for x in residuals) and self.is_native and hasattr(self.backward, "hold")
        can_hold = self.holds or (self.is_native and not any(x.is_list for x in residuals))
        self.forward: Runner = forward.hold(self.first_residual) if can_hold else forward
        used = {node.op for node in self.module.walk()}
        self.calls_python = ops.opaque in used
        self.has_custom = ops.custom_gradient in used  # Such a backward function may give a constant or a saved tensor.
        self.flat_inputs = not any(parts.inputs.values())
        self.lists = [place for place, param in enumerate(module.main.params) if param.is_list]
        self.pullbacks: dict[tuple[bool, ...], Runner] = {}
        self.read = functools.lru_cache(1024)(traced.columns.read)
        self.known_edges: dict[tuple[int, ...], int] = {}  # By words of a history, where no input is a list.

    @functools.cached_property
    def backward(self) -> Runner:
        return self.compile(self.parts.backward)

    @functools.cached_property
    def pullback(self) -> Module:
        return autodiff.pullback(self.module, self.wanted, len(self.traced.probes))

    def start(self, arguments: Sequence[Any], commit: Commit | None) -> tuple[list[Any], Record]:
        inputs = list(arguments)
        for place in self.lists:  # The caller's lists may change before the backward pass.
            inputs[place] = map_all(lambda item: item, inputs[place] or [])
        results, found, run = _in_grad_mode(False, self.run_forward, inputs, commit)
        return results, functools.partial(_in_grad_mode, True, self.record, results, _Edges(self, inputs), found, run)

    def run_forward(self, inputs: list[Any], commit: Commit | None) -> tuple[list[Any], Sequence[Any], _Run]:
        # What the run saves must not keep an earlier graph alive.
        given, graphs = [*inputs, *([] for _ in self.traced.probes)], []  # type: ignore[var-annotated]
        for place in self.parts.inputs:
            if isinstance(x := given[place], list) or not (x is None or x.is_leaf):
                given[place] = map_all(_without_graph, x)
        if self.calls_python:
            with owning(graphs):
                found = self.forward(given, commit)
        else:
            found = self.forward(given, commit)
        # The caller may change a result in place without harm to a residual.
        results = list(found[: self.results])
        results = _apart_from(results, given) if self.is_native else map_all(_fresh, results)
        unsort_axes(results, self.orders, tensors.with_axes)
        return results, found, _Run(self, given, found, results, graphs)

    def record(
        self, computed: list[Any], edges: _Edges, found: Sequence[Any], run: _Run, results: list[Any], call: Arguments
    ) -> None:
        outputs: list[Output] = []
        by_number: dict[int, Output] = {}
        repeats: list[tuple[Slot, Output]] = []
        # `DistributedDataParallel` waits for a gradient, be it None, for each parameter.
        every_path, width = private.awaits_all_gradients(), self.traced.columns.width
        for start, (place, possible) in zip(itertools.count(self.results, width), self.traced.results.items()):
            for slot, tensor, row in _items((place,), computed[place], found[start : start + width]):
                history, is_exact, shown = self.read(row), place not in self.traced.in_heaps, _get(results, slot)
                if shown is None:
                    continue
                if history.passed is not None and not any(shown is x for x in call.written):
                    if not shown.requires_grad:  # Its gradient needs no backward program.
                        give_history(shown, edges.passed_on(*history.passed))
                elif is_exact and history.site is not None and history.number in by_number:
                    repeats.append((slot, by_number[history.number]))
                elif (inputs := self.edges_of(row, history, edges)) or history.has_leaf:
                    is_leaf = is_exact and not inputs and history.starts_here
                    inputs |= edges.of(dict.fromkeys(possible)) if every_path and not is_leaf else 0
                    outputs.append(Output(slot, tensor, shown, history, inputs, is_leaf, is_exact))
                    if is_exact and history.site is not None:
                        by_number[history.number] = outputs[-1]
        aliases.record(run, outputs, edges.tensors, call)
        for slot, first in repeats:
            _put(results, slot, first.tensor)

    def edges_of(self, row: tuple[int, ...], history: History, edges: _Edges) -> int:
        if not self.flat_inputs:
            return edges.of(history.inputs)
        words = row[: self.traced.columns.words]
        found = self.known_edges.get(words)
        if found is None:
            if len(self.known_edges) > _MOST_PATHS:
                self.known_edges.clear()
            found = self.known_edges[words] = edges.of(history.inputs)
        return found


class _Run:
    """What one call leaves for its backward pass: see `tape.Run`."""

    def __init__(
        self, program: _Recorded, inputs: list[Any], found: Sequence[Any], results: list[Any], graphs: list[Any]
    ) -> None:
        parts, residuals = program.parts, found[program.first_residual :]
        self.program, self.inputs, self.frees = program, inputs, program.frees
        self.graphs = graphs  # Of the opaque calls that have effects.
        self.taps, self.logs = found[parts.results - 1], found[parts.results : program.first_residual]
        self.residuals = list(itertools.compress(residuals, program.is_tensor))
        self.others = [None if tensor else x for x, tensor in zip(residuals, program.is_tensor, strict=True)]
        self.outlines = {place: map_all(lambda _: None, results[place]) for place in parts.outputs}
        self.versions = self.current_versions()
        # The inputs that native lists may point into, with their addresses.
        self.borrowed = [(x, x.data_ptr()) for x in self.tensors(parts.shared)] if program.holds else ()
        self.checks = _checks.get()
        self.watching: dict[int, list[Tensor]] = {}

    def tensors(self, places: Sequence[int]) -> list[Tensor]:
        return [x for x in all_leaves([self.inputs[place] for place in places]) if isinstance(x, Tensor)]

    def watched(self, slot: Slot) -> list[Tensor]:
        if slot[0] not in self.watching:
            self.watching[slot[0]] = self.tensors(self.program.parts.read.get(slot[0], ()))
        return self.watching[slot[0]]

    def current_versions(self) -> list[int]:
        return private.versions([x for x in all_leaves(self.inputs) if isinstance(x, Tensor)])

    def pull(
        self,
        residuals: Sequence[Tensor],
        seeds: dict[Slot, Tensor],
        replaced: dict[Tap, Tensor] | None,
        originals: dict[int | Tap, Tensor],
    ) -> tuple[list[Tensor | None], Any]:
        program, parts = self.program, self.program.parts
        self.verify(seeds)
        adjoints = self.adjoints(seeds, replaced)
        sparse: dict[int, list[Tensor]] = defaultdict(list)
        found: Sequence[Any]
        given: list[Any] = []
        if adjoints is None:
            nothing = [value for depth in parts.inputs.values() for value in encode(None, depth)]
            found = nothing + encode([None] * self.taps, 1) * len(program.traced.probes)
        elif torch.is_grad_enabled():
            found = self.run_with_graph(adjoints, originals)
        else:
            rest = iter(residuals)
            given = [next(rest) if tensor else x for x, tensor in zip(self.others, program.is_tensor, strict=True)]
            given += adjoints
            if program.calls_python:
                with collecting_sparse(sparse):
                    found = program.backward(given)
            else:
                found = program.backward(given)
        end = len(found) - 3 * len(program.traced.probes)
        gradients = self.decoded(found[:end])
        if given and hasattr(program.backward, "hold"):
            gradients = _apart_from(gradients, given)
        elif not torch.is_grad_enabled():
            others = [*seeds.values(), *(replaced or {}).values()]
            gradients = map_all(_fresh, gradients) if program.has_custom else _unshared(gradients, others)
        for place, terms in sparse.items():
            edge = _Edges(program, self.inputs).starts[place][0]
            gradients[edge] = functools.reduce(torch.add, [x for x in (gradients[edge], *terms) if x is not None])
        return gradients, [decode(found[at : at + 3]) for at in range(end, len(found), 3)]

    def verify(self, seeds: dict[Slot, Tensor]) -> None:
        """Refuse a backward pass that would not give eager's gradients."""
        other_tools.refuse("the backward pass of a compiled call")
        if any(map(private.is_batched_gradient, seeds.values())):
            raise Error(
                "a compiled call takes no batch of gradients\nhint: leave out `is_grads_batched` or `vectorize`"
            )
        if any(x.data_ptr() != address for x, address in self.borrowed):
            raise RuntimeError("the memory of a tensor needed for gradient computation was replaced after the call")
        for check in self.checks:
            check()
        for place in self.program.overwritten.keys() & (slot[0] for slot in seeds):
            raise CaptureError(
                f"{self.program.overwritten[place]}: a tensor needed for gradient computation is modified in place "
                "here, through `.data` or without gradients\n"
                "hint: use a `.clone()` of it, or change it before its use"
            )

    def adjoints(self, seeds: dict[Slot, Tensor], replaced: dict[Tap, Tensor] | None) -> list[Any] | None:
        """What the backward program takes after the residuals. None if it has nothing to start from."""
        given: dict[int, Any] = {}
        for slot, gradient in seeds.items():
            if slot[0] in self.outlines:
                if slot[0] not in given:
                    given[slot[0]] = map_all(lambda _: None, self.outlines[slot[0]])
                _put(given, slot, _plain(gradient))  # type: ignore[arg-type]
        found = [x for place, depth in self.program.parts.outputs.items() for x in encode(given.get(place), depth)]
        probes = [None if replaced is None else [None] * self.taps for _ in self.program.traced.probes]
        for tap, gradient in (replaced or {}).items():
            _put(probes, tap, _plain(gradient).reshape(-1))
        return found + [x for each in probes for x in encode(each, 1)] if given else None

    def decoded(self, found: Sequence[Any]) -> list[Tensor | None]:
        if self.program.flat_inputs:
            return [g if live else None for g, live in zip(found[::2], found[1::2], strict=True)]
        rest = iter(found)
        return [
            gradient
            for place, depth in self.program.parts.inputs.items()
            for _, gradient in paired(self.inputs[place], decode([next(rest) for _ in range(depth + 2)]))
        ]

    def run_with_graph(self, adjoints: list[Any], originals: dict[int | Tap, Tensor]) -> list[Any]:
        """For `create_graph=True`. The residuals have no history, so this starts again from the inputs."""
        program, inputs, edge = self.program, list(self.inputs), itertools.count()
        if self.versions != self.current_versions():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "with create_graph=True, a compiled call needs all of its inputs as they were"
            )
        for place in program.parts.inputs:
            inputs[place] = map_all(lambda x: originals.get(next(edge), x), inputs[place])
        for probe, type_ in enumerate(program.traced.probes):
            item: Any = type_.item
            absent = torch.empty(0, dtype=getattr(torch, item.dtype.name), device=item.device)
            inputs[len(program.wanted) + probe] = [
                originals.get((probe, at), absent).flatten() for at in range(self.taps)
            ]
        values = [*inputs, *self.logs, *adjoints]
        wanted = tuple(map(_requires_grad, values))
        if wanted not in program.pullbacks:
            program.pullbacks[wanted] = differentiable(program.pullback, wanted, program.compile, relates=False)
        return list(program.pullbacks[wanted](values))


def _plain(gradient: Tensor) -> Tensor:
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def _unshared(gradients: list[Any], others: Sequence[Any]) -> list[Any]:
    """Autograd adds in place to a gradient that it believes to own, so none may overlap another tensor."""
    spans = []
    for place, tensor in enumerate([*gradients, *others]):
        if tensor is not None and tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            start = storage.data_ptr()
            spans.append((start, start + storage.nbytes(), place))
    spans.sort()
    reach = 0
    for at, (start, end, place) in enumerate(spans):
        if place < len(gradients) and (start < reach or (at + 1 < len(spans) and spans[at + 1][0] < end)):
            gradients[place] = gradients[place].clone()
        reach = max(reach, end)
    return gradients
