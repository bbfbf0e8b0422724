"""One capture, from a target and example arguments to a module: attempts are made until the plan stops changing."""

from __future__ import annotations

import ast
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anabranch import faults
from anabranch.capture import calls, dropping, patterns, recursion, source
from anabranch.capture.boundary import State
from anabranch.capture.code import Code
from anabranch.capture.machine import Machine
from anabranch.capture.models import ambient, autograd, modules, objects, python_calls, tensors  # noqa: F401
from anabranch.capture.outside import Guards, Source, Spec
from anabranch.capture.plan import Plan, Report
from anabranch.capture.signals import Failure, Refusal, Restart
from anabranch.capture.values import DEAD, Frame
from anabranch.errors import CaptureError
from anabranch.ir import Module, Region, Value
from anabranch.ir import patterns as p
from anabranch.ir.room import room
from anabranch.ir.signature import Carry, Parameter, Signature, Update

MAX_ATTEMPTS = 64
_TOP = Code(ast.parse("def call(): pass").body[0], "<anabranch>")  # type: ignore[arg-type]


@dataclass
class Captured:
    module: Module
    signature: Signature
    outside: list[Any]  # The present values of the inputs that follow the arguments.
    report: Report
    axis_names: dict[tuple[int, int], str]
    guards: Guards
    reasons: list[tuple[str, str]]
    state: list[State]  # The owner of each is among the outside objects, at the same position.
    calls_python: bool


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


def _is_structure(value: Any) -> bool:
    return isinstance(value, patterns.CONTAINERS) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


class _Attempt:
    def __init__(self, m: Machine, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.m, self.target, self.args, self.kwargs = m, target, args, kwargs
        self.main = m.module.functions["main"] = Region()
        self.objects: list[Any] = [state.owner for state in m.boundary.state.values()]
        self.results: list[Value] = []

    def run(self) -> Captured | None:
        m = self.m
        m.frame = m.heap.add(Frame(_TOP, {}))
        with m.inside(self.main):
            ambient.begin(m)
            given, parameters = self.arguments()
            count, start = len(m.outside.inputs), m.heap.now()
            function = m.outside.adopt(self.target, Source(m.outside.constant(self.target), _name(self.target)))
            named = dict(zip(self.kwargs, given[len(self.args) :], strict=True))
            outcome = m.unhandled(m.run(lambda: calls.call(m, function, given[: len(self.args)], named)))
            value = None if outcome is DEAD else m.resume(outcome)
            if outcome is not DEAD:
                ambient.end(m, start)
                dropping.require_none_lost(m)
            for slot, (owner, _) in list(m.plan.state.items()):
                m.heap.read(owner, slot[1])
                self.results += m.boundary.leaves(slot) or []
            if m.boundary.widened:
                return None
            result = self.pattern(value)
            updates = [u for x, v in zip(parameters, given, strict=True) for u in self.updates(x.name, (), v)]
        return self.finish(Signature(parameters, count, result, tuple(updates), self.carries()))

    def arguments(self) -> tuple[list[Any], tuple[Parameter, ...]]:
        m, outside = self.m, self.m.outside
        keys = f"tuple(kwargs) == {outside.constant(tuple(self.kwargs))}" if self.kwargs else "not kwargs"
        outside.guard(f"len(args) == {len(self.args)} and {keys}", "the call", "has other arguments")
        codes = [f"args[{place}]" for place in range(len(self.args))] + [
            f"kwargs[{outside.constant(k)}]" for k in self.kwargs
        ]
        values, parameters = [], []
        declared = _parameters(self.target, self.args, self.kwargs)
        for code, example, parameter in zip(codes, [*self.args, *self.kwargs.values()], declared, strict=True):
            values.append(outside.adopt(example, Source(code, parameter.name, argument=True)))
            pattern: p.Pattern = p.Const(None)
            if m.plan.portable:
                pattern, leaves = patterns.of_value(
                    m, values[-1], lambda x: outside.is_argument(x) and _is_structure(x)
                )
                places = {found.value: place for place, found in enumerate(outside.inputs)}
                pattern = patterns.substitute(
                    pattern, [p.Leaf(places[x]) if x in places else p.Const(0) for x in leaves]
                )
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

    def pattern(self, value: Any) -> p.Pattern:
        """A pattern over the results, to which it adds. Under `jit`, outside objects follow the results in the row."""
        m = self.m

        def outside_object(found: Any) -> p.Pattern:
            if m.plan.portable or m.outside.is_fixed(found):
                return p.Const(found)
            self.objects.append(found)
            return p.Const(Fetched(len(self.objects) - 1))

        pattern, leaves = patterns.of_value(
            m, value, None if m.plan.portable else m.heap.is_fresh, others=outside_object
        )
        places = {result: place for place, result in reversed(list(enumerate(self.results)))}
        for leaf in leaves:
            if leaf not in places:
                places[leaf] = len(self.results)
                self.results.append(leaf)
        return patterns.substitute(pattern, [p.Leaf(places[leaf]) for leaf in leaves])

    def updates(self, name: str, path: tuple[Any, ...], value: Any) -> Iterator[Update]:
        m = self.m
        if not m.plan.portable:
            return
        if m.boundary.is_changed(value) and _is_structure(value):
            yield Update(name, path, self.pattern(value))
        elif isinstance(value, (tuple, list, dict)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self.updates(name, (*path, ("item", key)), item)
        elif _is_structure(value) and hasattr(value, "__dict__"):
            for key, item in vars(value).items():
                yield from self.updates(name, (*path, ("attribute", key)), item)

    def carries(self) -> tuple[Carry, ...]:
        m = self.m
        places = {found.value: place for place, found in enumerate(m.outside.inputs)}
        for state in m.boundary.state.values():
            if m.plan.portable and m.outside.is_argument(state.owner) and not _is_structure(state.owner):
                raise Refusal(
                    f"the program changes `{m.outside.source(state.owner).label}`, which is no list, dict or dataclass",
                    "use `ab.jit`, or return the new value",
                )
        pairs = (zip(state.inputs or (), state.results, strict=False) for state in m.boundary.state.values())
        return tuple(Carry(places[value], result) for pair in pairs for value, result in pair)

    def finish(self, signature: Signature) -> Captured:
        m, outside, main = self.m, self.m.outside, self.main
        main.params = [found.value for found in outside.inputs]
        main.nodes[:0], main.results = m.boundary.prologue.nodes, self.results
        recursion.close_functions(m.module)
        tensors.check_identities(m, m.module)
        for state in m.boundary.state.values():
            for other, _, _ in list(outside.sources.values()):
                if other is not state.owner:
                    outside.tell_apart(state.owner, other)
        inputs = "".join(f"{found.source.code}, " for found in outside.inputs)
        fetched = "".join(f"{outside.source(found).code}, " for found in self.objects)
        specs = [
            (place, found.example) for place, found in enumerate(outside.inputs) if isinstance(found.example, Spec)
        ]
        return Captured(
            m.module,
            signature,
            [found.example for found in outside.inputs[signature.arguments :]],
            m.report,
            {(place, axis): size for place, spec in specs for axis, size in enumerate(spec.shape) if type(size) is str},
            outside.compile(f"({inputs}), ({fetched})"),
            outside.reasons,
            list(m.boundary.state.values()),
            m.calls_python,
        )


@dataclass(frozen=True)
class Fetched:
    """In a `Const` of a result: the outside object at this position of what `enter` gives."""

    position: int


def _name(target: Any) -> str:
    return (
        "self"
        if isinstance(target, torch.nn.Module) or inspect.ismethod(target)
        else getattr(target, "__name__", "target")
    )


def capture_call(target: Any, args: Sequence[Any], kwargs: dict[str, Any], plan: Plan | None = None) -> Captured:
    """Capture `target(*args, **kwargs)`. Nothing outside is changed, and nothing is printed."""
    plan, refusals, failures = plan or Plan(portable=True), list[Refusal](), list[Failure]()
    with room():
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
                        raise first.error() from first.__cause__
    raise CaptureError(
        "the structure of the program's state keeps growing\nhint: keep what grows in a list of tensors or numbers"
    )


def _attempt(m: Machine, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Captured | None:
    """None if the plan has changed, and another attempt is needed."""
    try:
        return _Attempt(m, target, args, kwargs).run()
    except Restart:
        return None
    except Exception as error:
        m.fail(error)
    finally:
        if m.failures:
            faults.report("capture failed here with an error of its own", m.failures[0].exception)


def _relax(m: Machine, plan: Plan) -> bool:
    """After a refusal, make more of the program known at capture time. False if nothing is left to try."""
    lists = [found for found in m.outside.inputs if found.value.is_list and found.source.argument]
    if lists and not plan.static_lists:
        plan.static_lists = True
        plan.pins += [(None, f"len({found.source.label})", "the program needs the length") for found in lists]
    elif m.grows_tuples and not plan.open_tuples:
        plan.open_tuples = True
    elif m.rolled and not plan.unroll:
        plan.unroll = True
    else:
        return False
    return True
