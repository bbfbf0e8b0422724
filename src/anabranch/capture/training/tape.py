"""Replays a graph as PyTorch's autograd would record it, on all paths at once.

Each tensor gets a `Trace`. Its sets are ints with a bit for each *source* (an input, or a leaf that the program made),
or for each run of an operation that saves tensors. A view has the trace of its base, which a tracked write changes.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from anabranch.capture.training.saved import Saved, is_unseen_write
from anabranch.ir import Location, Module, Node, Region, Value, ops
from anabranch.ir.derivatives import is_differentiable, is_leaf_mark, is_linear, saved, sources
from anabranch.torchlib.fallback import Operator

REQUIRES_GRAD = 1  # The bit that all sources have which require grad.
_ALL = -1
_PASSES_WITH_WRITES = 3  # Over a loop, so that a write meets what the two iterations before it have saved.
_CALLS = (ops.call, ops.checkpoint, ops.batch_call)
_SPARSE_AT = {F.embedding: 6, torch.embedding: 4, F.embedding_bag: 7, torch.embedding_bag: 5}  # Places of `sparse`.


class Flaw(NamedTuple):
    """Why a backward pass cannot go through a tensor."""

    kind: str  # "freed", "overwritten" or "sparse".
    location: Location | None


class Trace(NamedTuple):
    may: int = 0  # The sources that some path leads back to.
    must: int = 0  # Those that every path does.
    each: int = 0  # Those that every path leads to from every item, if this is a list.
    runs: int = 0
    flaw: Flaw | None = None

    def either(self, other: Trace) -> Trace:
        must, each = self.must & other.must, self.each & other.each
        return Trace(self.may | other.may, must, each, self.runs | other.runs, self.flaw or other.flaw)

    def both(self, other: Trace) -> Trace:
        must = self.must | other.must
        return Trace(self.may | other.may, must, must, self.runs | other.runs, self.flaw or other.flaw)

    @property
    def is_spent(self) -> bool:
        """Whether eager's backward pass from here may fail."""
        return self.flaw is not None and self.flaw.kind != "sparse"


_NONE = Trace()
_UNREACHED = Trace(must=_ALL, each=_ALL)


def _has_sparse_gradient(operator: Any) -> bool:
    if not isinstance(operator, Operator):
        return False
    args, kwargs = operator.arguments
    given = args[_SPARSE_AT.get(operator.function, len(args)) :][:1]
    return any(flag is True for flag in (*given, kwargs.get("sparse"), kwargs.get("sparse_grad")))


def _of_list(node: Node, given: list[Trace]) -> Trace:
    items = [trace for trace, x in zip(given, node.operands, strict=True) if not x.is_scalar]
    whole = functools.reduce(Trace.both, items, _NONE)
    each = functools.reduce(int.__and__, (trace.each for trace in items), _ALL)
    if node.op in (ops.list_stack, ops.list_cat):  # These fail without an item.
        return whole._replace(must=whole.must | each, each=whole.must | each)
    if node.op in (ops.list_get, ops.list_set, ops.list_delete, ops.list_slice):
        return whole._replace(must=each if node.op is ops.list_get else 0, each=each)
    return whole._replace(each=each)


class Tape:
    """With `listener` it also finds flaws. That hears of the outputs of each `backward()`, and of any flawed gradient.

    `backward` has the nodes that stand for a `backward()`, and says for each whether it frees what was saved.
    """

    def __init__(
        self,
        module: Module,
        inputs: Mapping[Value, bool],
        backward: Mapping[Node, bool] | None = None,
        listener: Callable[[Node, Trace], None] | None = None,
    ) -> None:
        self.module, self.inputs, self.backward, self.listener = module, inputs, backward or {}, listener
        self.traces: dict[Value, Trace] = {}
        self.bits: dict[Value, int] = {}
        self.behind: dict[Value, Trace] = {}  # For each leaf, the tensor that it was made of.
        self.written: dict[Value, Node] = {}  # The sources that a tracked write changes.
        self._leaves: dict[Value, Value] = {}  # The leaf that each of those tensors has become.
        self._picks: dict[Value, set[Value]] = defaultdict(set)  # Between what a branch or loop gives and is given.
        self._saved = Saved()
        self._transformed = 0  # The runs that only a transform has recorded.
        self._log: list[tuple[Value, Trace]] = []  # What `_revise` has replaced.
        self._runs, self._open = itertools.count(), list[str]()
        for x, requires_grad in inputs.items():
            self.traces[x] = self._source(x, requires_grad)

    def _source(self, x: Value, requires_grad: bool) -> Trace:
        bits = self.bits.setdefault(x, 2 << len(self.bits)) | requires_grad * REQUIRES_GRAD
        return Trace(bits, bits, bits)

    def sources_in(self, bits: int) -> list[Value]:
        return [x for x, bit in self.bits.items() if bit & bits]

    def _holder(self, x: Value) -> Value:
        while x not in self._leaves and x.node and x.node.op.view and x.node.op not in (ops.detach, ops.watch):
            x = x.node.operands[0]
        return self._leaves.get(x, x)

    def __getitem__(self, x: Value) -> Trace:
        return self.traces.get(self._holder(x), _NONE)

    def __contains__(self, x: object) -> bool:
        return isinstance(x, Value) and bool(self[x].may & REQUIRES_GRAD or self[x].runs)

    def of_all(self, values: Iterable[Value]) -> Trace:
        found = functools.reduce(Trace.both, map(self.__getitem__, values), _NONE)
        return found._replace(must=found.must & found.may)

    def bind(self, values: Sequence[Value], traces: Iterable[Trace]) -> None:
        for value, trace in zip(values, traces, strict=False):
            if trace is not _NONE and is_differentiable(value.type):
                self.traces[value] = trace
            else:
                self.traces.pop(value, None)

    def _revise(self, holder: Value, trace: Trace) -> None:
        self._log.append((holder, self.traces.get(holder, _NONE)))
        self.traces[holder] = trace

    def _take_back(self, start: int) -> dict[Value, Trace]:
        """Undo the revisions since then, and give what they had come to."""
        revised = {holder: self.traces.get(holder, _NONE) for holder, _ in self._log[start:]}
        self.traces.update(reversed(self._log[start:]))
        del self._log[start:]
        return revised

    def _meet(self, first: dict[Value, Trace], second: dict[Value, Trace]) -> None:
        for holder in first | second:
            before = self.traces.get(holder, _NONE)
            self._revise(holder, first.get(holder, before).either(second.get(holder, before)))

    def _note_picks(self, results: Sequence[Value], given: Sequence[Value]) -> None:
        for result, x in zip(results, given, strict=False):
            if result.is_tensor:
                self._picks[result].add(self._holder(x))
                self._picks[self._holder(x)].add(result)

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op is ops.if_:
                self._branch(node)
            elif node.op is ops.loop:
                self._loop(node)
            elif node.op in _CALLS:
                self._call(node)
            elif node.op is ops.write:
                self._write(node)
            elif is_leaf_mark(node):
                self._leaf(node.operands[0], node.result)
            elif node.op is ops.watch:
                self.bind(node.results, [self._variable(self[node.operands[0]])])
            elif node.op is ops.undefined:
                self.bind(node.results, [_UNREACHED])
            elif node.op is ops.detach:
                self.traces.pop(node.result, None)
            elif not node.op.view:
                if self.listener:
                    self._saved.define(node)
                if any(is_differentiable(y.type) for y in node.results):
                    self._operation(node)

    def _variable(self, trace: Trace) -> Trace:
        """A transform such as `torch.func.grad` records what follows from its variable, though it requires no grad."""
        if not self.listener or trace.may & REQUIRES_GRAD:
            return trace
        self._transformed |= (run := 1 << next(self._runs))
        return trace._replace(runs=trace.runs | run)

    def _side(self, region: Region) -> tuple[list[Trace], dict[Value, Trace]]:
        start = len(self._log)
        self.run(region.nodes)
        return [self[y] for y in region.results], self._take_back(start)

    def _branch(self, node: Node) -> None:
        (first, first_revised), (second, second_revised) = map(self._side, node.regions)
        self._meet(first_revised, second_revised)
        self.bind(node.results, map(Trace.either, first, second))
        self._saved.bind(node.results, *(self._saved.row(region.results) for region in node.regions))
        for region in node.regions:
            self._note_picks(node.results, region.results)

    def _loop(self, node: Node) -> None:
        (body,), initial = node.regions, [self[x] for x in node.operands[1:]]
        carried, start, before = initial, len(self._log), None
        for values in (body.params, node.results):
            self._note_picks(values, node.operands[1:])
            self._note_picks(values, body.results[1:])
        ends, exits, older = [_UNREACHED] * len(initial), None, dict[Value, Trace]()
        storages = [self._saved.row(node.operands[1:])]  # Of what is carried, after each pass.
        least = _PASSES_WITH_WRITES if self.listener and any(map(is_unseen_write, body.walk())) else 0
        while (summary := [x._replace(runs=0) for x in (*carried, *older.values())]) != before or len(
            storages
        ) <= least:
            before = summary
            self.bind(body.params, carried)
            self._saved.bind(body.params, storages[-1])
            (_, *last), revised = self._side(body)
            storages.append(self._saved.row(body.results[1:]))
            ends, exits = list(map(Trace.either, ends, last)), exits or revised
            carried = list(map(Trace.either, carried, last))
            self._meet(revised, {})
            older = {holder: self.traces[holder] for holder, _ in self._log[start:]}
        runs_once = node.operands[0].constant is True
        for holder, trace in exits.items() if runs_once and exits else ():
            self._revise(holder, self.traces[holder]._replace(must=trace.must, each=trace.each))
        self.bind(node.results, ends if runs_once else carried)
        self._saved.bind(node.results, *storages)

    def _call(self, node: Node) -> None:
        name, given = node.attrs["callee"], [self[x] for x in node.operands]
        function = self.module.functions[name]
        if name in self._open or not function.results:  # The paths that end the recursion decide what is certain.
            whole = functools.reduce(Trace.either, given, _UNREACHED)
            return self.bind(node.results, itertools.repeat(whole._replace(must=_ALL, each=_ALL)))
        self._open.append(name)
        self.bind(function.params, given)
        self._note_picks(function.params, node.operands)
        self._saved.bind(function.params, self._saved.row(node.operands))
        self.run(function.nodes)
        self._open.pop()
        self._saved.bind(node.results, self._saved.row(function.results))
        self.bind(node.results, [self[y] for y in function.results])

    def _leaf(self, x: Value, leaf: Value) -> None:
        self._leaves.pop(x, None)
        if x in self.inputs:
            return self.bind([leaf], [self[x]])
        self.behind[leaf] = self[x].either(self.behind.get(leaf, _UNREACHED))
        self.bind([leaf], [self[x].both(self._source(leaf, True))])
        self._leaves[x] = leaf
        return None

    def _write(self, node: Node) -> None:
        target, value = node.operands[:2]
        if self.listener and is_unseen_write(node):
            self._spoil(self._saved.overwrite(node), Flaw("overwritten", node.location))
        if not node.attrs["tracked"] or not is_differentiable(target.type):
            return None
        holder, new = self._holder(target), self[value]
        if holder in self.bits and holder in self:
            self.written.setdefault(holder, node)
        self._revise(holder, new if target is holder else self[holder].both(new))
        aliases = {holder}
        while new.may and (more := {x for alias in aliases for x in self._picks.get(alias, ())} - aliases):
            aliases |= more
        for alias in aliases - {holder}:
            self._revise(alias, self[alias].either(self[alias].both(new)))
        return None

    def _spoil(self, runs: int, flaw: Flaw) -> None:
        for holder, trace in list(self.traces.items()) if runs else ():
            if trace.runs & runs and not trace.is_spent:
                self._revise(holder, trace._replace(flaw=flaw))

    def _operation(self, node: Node) -> None:
        if node.op.name.startswith("list_"):
            return self.bind(node.results, [_of_list(node, [self[x] for x in node.operands])])
        found = self.of_all(x for x in sources(node) if not x.is_scalar)
        found = found._replace(each=found.must)
        if node.op is ops.custom_gradient and node.attrs.get("flags"):  # Its `backward` may give None.
            found = found._replace(must=found.must & REQUIRES_GRAD, each=found.must & REQUIRES_GRAD)
        if node.op is ops.gradient:
            found = found._replace(must=0, each=0, runs=found.runs & ~self._transformed)
        if self.listener and node.op is ops.gradient and node not in self.backward:
            count = node.attrs["outputs"]
            outputs, inputs = self.of_all(node.operands[:count]), self.of_all(node.operands[2 * count :])
            if outputs.is_spent and outputs.runs & ~inputs.runs & self._saved.overwritten:  # It stops at its inputs.
                self.listener(node, outputs)
        if self.listener and node in self.backward:
            outputs = self.of_all(node.operands[: node.attrs["outputs"]])
            self.listener(node, outputs)
            self._spoil((outputs.runs & ~self._transformed) * self.backward[node], Flaw("freed", node.location))
        elif self.listener and (found.may & REQUIRES_GRAD or found.runs) and not is_linear(node):
            run = 1 << next(self._runs)
            self._transformed |= 0 if found.may & REQUIRES_GRAD else run
            self._saved.save(node, run, saved(node, self))
            is_sparse = node.op is ops.opaque and _has_sparse_gradient(node.attrs["function"])
            flaw = found.flaw or (Flaw("sparse", node.location) if is_sparse else None)
            found = found._replace(runs=found.runs | run, flaw=flaw)
        return self.bind(node.results, itertools.repeat(found if found.may or found.runs else _NONE))
