"""One capture, from a target and example arguments to a module: attempts are made until the plan stops changing."""

from __future__ import annotations

import ast
import dataclasses
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anabranch import faults
from anabranch.capture.arrays import held
from anabranch.capture.builtins import copying, json_text, logs, objects, tuples  # noqa: F401
from anabranch.capture.flow import dropping, pinning, recursion
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.machine import Machine
from anabranch.capture.interpreter.signals import Exhausted, Failure, Refusal, Restart, TooMuchWork
from anabranch.capture.interpreter.values import DEAD, Frame
from anabranch.capture.plan import NumPy, Plan, Report
from anabranch.capture.python import calls as python_calls
from anabranch.capture.python import draws, reach
from anabranch.capture.pytorch import (  # noqa: F401
    ambient,
    autograd,
    hooks,
    inference,
    leaves,
    modules,
    optimisers,
    printing,
    reshaping,
    tensors,
    unrecorded,
    versions,
    weight_cache,
)
from anabranch.capture.syntax import source
from anabranch.capture.syntax.code import Code
from anabranch.capture.training import backward, checkpoints, late_reads  # noqa: F401
from anabranch.capture.training import ending as training
from anabranch.capture.training.records import Ending, LateRead
from anabranch.capture.world import patterns
from anabranch.capture.world.outputs import Outputs, is_structure, structures
from anabranch.capture.world.outside import Source, Spec
from anabranch.capture.world.state import State
from anabranch.errors import CaptureError
from anabranch.guards import Guards, Path, Predicate
from anabranch.ir import Module, Region
from anabranch.ir.interface import patterns as p
from anabranch.ir.interface.signature import Parameter, Signature
from anabranch.ir.limits import in_a_large_frame, raised_limits

MAX_ATTEMPTS = 64
_TOP = Code(ast.parse("def call(): pass").body[0], "<anabranch>")  # type: ignore[arg-type]


@dataclass
class Captured:
    module: Module
    signature: Signature
    outside: list[Any]  # The present values of the inputs that follow the arguments.
    report: Report
    axis_names: dict[tuple[int, int], str]
    guards: Guards  # Their result is the inputs, and the outside objects that a call writes or returns.
    state: list[State]  # The owner of each is among the outside objects, at the same position.
    calls_python: bool
    inference: inference.Results
    ending: Ending | None
    late_reads: tuple[LateRead, ...]


def _parameters(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[inspect.Parameter]:
    """A parameter for each argument that is passed."""
    kinds = inspect.Parameter
    try:
        declared = list(source.signature_of(target).parameters.values())
    except (TypeError, ValueError):
        declared = []
    leading = [x for x in declared if x.kind in (kinds.POSITIONAL_ONLY, kinds.POSITIONAL_OR_KEYWORD)]
    rest = next((x.name for x in declared if x.kind is kinds.VAR_POSITIONAL), "args")
    extra = [kinds(f"{rest}_{place}", kinds.POSITIONAL_OR_KEYWORD) for place in range(len(args) - len(leading))]
    named, given = {x.name: x for x in declared}, [*leading[: len(args)], *extra]
    for name in kwargs:
        in_turn = (
            len(given) < len(leading)
            and leading[len(given)].name == name
            and given[-1:] == leading[len(given) - 1 : len(given)]
        )
        known = named.get(name) or kinds(name if name.isidentifier() else "keyword", kinds.KEYWORD_ONLY)
        given.append(known if in_turn else known.replace(kind=kinds.KEYWORD_ONLY))
    return given


class _Attempt:
    def __init__(self, m: Machine, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.m, self.target, self.args, self.kwargs = m, target, args, kwargs
        self.main = m.module.functions["main"] = Region()
        self.outputs = Outputs(m)

    def run(self) -> Captured | None:
        m = self.m
        m.frame = m.heap.add(Frame(_TOP, {}))
        with m.inside(self.main):
            ambient.begin(m)
            given, parameters = self.arguments()
            count, start = len(m.outside.inputs), m.heap.now()
            function = m.outside.adopt(self.target, m.outside.constant(self.target, _name(self.target)))
            named = dict(zip(self.kwargs, given[len(self.args) :], strict=True))
            outcome = m.unhandled(
                dropping.run_program(m, lambda: calls.call(m, function, given[: len(self.args)], named))
            )
            value = None if outcome is DEAD else m.resume(outcome)
            if outcome is not DEAD:
                ambient.end(m, start)
                hooks.require_removed(m, "the call ends")
            for slot, (owner, _) in list(m.plan.state.items()):
                m.heap.peek(owner, slot[1])
                self.outputs.results += m.boundary.leaves(slot) or []
            m.boundary.note_restored()
            if m.boundary.widened:
                return None
            if m.plan.portable:
                places = [s for x, v in zip(parameters, given, strict=True) for s in structures(x.name, (), v)]
                aliases, updates = self.outputs.share_with_arguments(value, places)
            else:
                aliases, updates, places = (), (), []
                self.outputs.share_with_state(value)
            result = self.outputs.pattern(value)
            flags = leaves.flags_of_arguments(m, self.outputs.results)
        partial = tuple(self.outputs.partial_updates(places))
        return self.finish(
            Signature(parameters, count, result, updates, self.outputs.carries(), partial, aliases, (), flags)
        )

    def arguments(self) -> tuple[list[Any], tuple[Parameter, ...]]:
        m, outside = self.m, self.m.outside
        args, kwargs, problem = outside.guards.args, outside.guards.kwargs, "has other arguments"
        outside.guard(Source(args.apply(len), "the call"), Predicate.EQUALS, len(self.args), problem)
        if self.kwargs:
            outside.guard(Source(kwargs.apply(tuple), "the call"), Predicate.EQUALS, tuple(self.kwargs), problem)
        else:
            outside.guard(Source(kwargs, "the call"), Predicate.EMPTY, problem=problem)
        paths = [*map(args.item, range(len(self.args))), *map(kwargs.item, self.kwargs)]
        values, parameters = [], []
        declared = _parameters(self.target, self.args, self.kwargs)
        for path, example, parameter in zip(paths, [*self.args, *self.kwargs.values()], declared, strict=True):
            values.append(outside.adopt(example, Source(path, parameter.name, argument=True)))
            pattern: p.Pattern = p.Const(None)
            if m.plan.portable:
                pattern, row = patterns.of_value(m, values[-1], lambda x: outside.is_argument(x) and is_structure(x))
                places = {found.value: place for place, found in enumerate(outside.inputs)}
                pattern = patterns.substitute(pattern, [p.Leaf(places[x]) if x in places else p.Const(0) for x in row])
            has_default = parameter.default is not parameter.empty
            parameters.append(
                Parameter(
                    parameter.name,
                    parameter.kind.name,
                    pattern,
                    has_default,
                    parameter.default if has_default else None,
                )
            )
        return values, tuple(parameters)

    def finish(self, signature: Signature) -> Captured:
        m, outside, main = self.m, self.m.outside, self.main
        logs.finish(m)
        reach.require_texts_without_state(m)
        printing.finish(m)
        weight_cache.finish(m)
        main.params = [found.value for found in outside.inputs]
        main.nodes[:0], main.results = m.boundary.prologue.nodes, self.outputs.results
        recursion.close_functions(m.module)
        m.identities.check()
        reshaping.check(m)
        versions.check(m)
        draws.check(m)
        held.require_constants_unchanged(m)
        copying.require_inputs_apart(m)
        if m.calls_python:
            python_calls.finish(m)
        unrecorded.finish(m)
        read_late = late_reads.finish(m, self.outputs.objects)
        ending = training.finish(m, self.outputs)
        signature = dataclasses.replace(signature, identical=m.identities.among(main.params[: signature.arguments]))
        modes = inference.results(m)
        if m.plan.portable:
            kinds = tuple((place, kind) for place, kind in enumerate(modes.kinds) if kind is not None)
            signature = dataclasses.replace(signature, inference=kinds)
        m.boundary.guard_identities()
        ambient.guard_current_devices(m)
        inputs = Path.tuple_of([found.source.path for found in outside.inputs])
        outside.guards.result = Path.tuple_of([inputs, self.outputs.fetched()])
        specs = [
            (place, found.example) for place, found in enumerate(outside.inputs) if isinstance(found.example, Spec)
        ]
        return Captured(
            m.module,
            signature,
            [found.example for found in outside.inputs[signature.arguments :]],
            m.report,
            {(place, axis): size for place, spec in specs for axis, size in enumerate(spec.shape) if type(size) is str},
            outside.guards,
            list(m.boundary.state.values()),
            m.calls_python,
            modes,
            ending,
            read_late,
        )


def _name(target: Any) -> str:
    return (
        "self"
        if isinstance(target, torch.nn.Module) or inspect.ismethod(target)
        else getattr(target, "__name__", "target")
    )


def capture_call(target: Any, args: Sequence[Any], kwargs: dict[str, Any], plan: Plan | None = None) -> Captured:
    """Capture `target(*args, **kwargs)`. Nothing outside is changed, and nothing is printed."""
    with raised_limits(collects=True):  # The interpreter's garbage holds the caller's tensors.
        return in_a_large_frame(_attempts, target, args, kwargs, plan or Plan(portable=True))


def _attempts(target: Any, args: Sequence[Any], kwargs: dict[str, Any], plan: Plan) -> Captured:
    refusals, failures, plan.shared_data = list[Refusal](), list[Failure](), ""
    for _ in range(MAX_ATTEMPTS):
        with Machine(plan) as m:
            assert isinstance(m, Machine)
            m.failures = failures
            try:
                if captured := _attempt(m, target, args, kwargs):
                    return captured
            except Refusal as refusal:
                refusals.append(refusal)
                if not _relax(m, plan):
                    first = [*failures, *refusals][0]
                    raise _with_note(first.error(not plan.portable), plan) from first.__cause__
    raise CaptureError(
        "the structure of the program's state keeps growing\nhint: keep what grows in a list of tensors or numbers"
    )


def _with_note(error: CaptureError, plan: Plan) -> CaptureError:
    if plan.shared_data:
        error.add_note(
            f"`{plan.shared_data}.data` is assigned, and that tensor is not row-major or shares its memory with "
            "another, such as an item of a `state_dict()`. Write to it with `copy_`, or `clone` the other."
        )
    return error


def _attempt(m: Machine, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Captured | None:
    """None if the plan has changed, and another attempt is needed."""
    try:
        return _Attempt(m, target, args, kwargs).run()
    except Restart:
        return None
    except Exhausted as exhausted:
        raise TooMuchWork(exhausted.message) from None
    except Exception as error:
        m.fail(error)
    finally:
        if m.failures:
            faults.report("capture failed here with an error of its own", m.failures[0].exception)


def _relax(m: Machine, plan: Plan) -> bool:
    """After a refusal, make more of the program known at capture time. False if nothing is left to try."""
    lists = [found for found in m.outside.inputs if found.value.is_list and found.source.argument]
    if plan.sets_data and not plan.overwrites_data:
        plan.overwrites_data = True
    elif lists and not plan.static_lists:
        plan.static_lists = True
        plan.pins += [(None, f"len({found.source.label})", "the program needs the length") for found in lists]
    elif plan.allows_open_tuples and m.growing_tuples - plan.open_tuples:
        plan.open_tuples |= m.growing_tuples
    elif m.rolled and not plan.unroll:
        plan.unroll = True
    elif m.grows_strings and not plan.spells_strings:
        plan.spells_strings = True
    elif plan.open_tuples:
        plan.open_tuples, plan.allows_open_tuples = set(), False
    elif plan.pooled:
        plan.pooled, plan.allows_pools = {}, False
    elif plan.tables:
        plan.tables, plan.allows_tables, plan.spells_strings = set(), False, False
    elif sum(pinning.mark_inputs(m, number, "the program needs its text") for number in m.spelt):
        pass
    elif m.wants_constants and not plan.portable and pinning.mark_all(m):
        plan.unroll = False
    elif plan.bounds:
        plan.bounds, plan.allows_bounds = {}, False
    elif m.may_fix_results and not plan.fixes_results:
        plan.fixes_results, plan.unroll, plan.pinned, plan.pins = True, False, set(), []  # Those have not helped.
    else:
        return m.outside.meets_numpy and _relax_numpy(plan)
    return True


def _relax_numpy(plan: Plan) -> bool:
    plan.failed_numpy.add(plan.numpy)
    left = [way for way in NumPy if way not in plan.failed_numpy]
    plan.numpy = left[0] if left else plan.numpy
    return bool(left)
