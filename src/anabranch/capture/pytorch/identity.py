"""The identity of tensors: `is`, `id`, and tensors as keys of dicts and members of sets.

Whether two inputs are one tensor is guarded. Any other two values are taken for two tensors, and once the graph is
whole it is checked that no branch, loop, list or call can make them one.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import is_tensor
from anabranch.capture.world.outside import Input, Spec
from anabranch.guards import Predicate
from anabranch.ir import BOOL, Location, Module, Node, Region, Value, as_value, ops, structure

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_PICKED, _ASK_FIRST = "whether this tensor {} is known only at run time", "ask before it is picked"


class Address(int):
    """`id(tensor)`. While it only meets other addresses, the graph serves any tensors that are alike or apart as these
    are. Any other use of the number makes the graph depend on this very tensor."""

    identities: Identities
    tensor: Value

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        if type(other) is Address:
            self.identities.look_up(self, [other])
            return self.tensor is other.tensor
        found = self.identities.m.heap.objects.get(other) if type(other) is int else None
        is_of_an_object = found is not None and not isinstance(found, torch.Tensor)
        return isinstance(other, (int, float)) and not is_of_an_object and int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def _using_the_number(name: str) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        for operand in operands:
            if type(operand) is Address:
                operand.identities.fix(operand.tensor)
        return getattr(int, name)(*operands)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Address, _method, _using_the_number(_method))
for _name in ("int", "float", "neg", "lt", "le", "gt", "ge", "repr", "format"):
    setattr(Address, f"__{_name}__", _using_the_number(f"__{_name}__"))


def tensors_in(key: Any) -> list[Value]:
    """The tensors on whose identity a key depends."""
    if isinstance(key, tuple):
        return [tensor for part in key for tensor in tensors_in(part)]
    return [key.tensor] if type(key) is Address else [key] if is_tensor(key) else []


def passes_on(node: Node) -> bool:
    """Whether a result of the node may be a tensor that was made elsewhere."""
    is_list = node.op.name.startswith("list_") and node.op not in (ops.list_stack, ops.list_cat)
    return is_list or node.op in (ops.if_, ops.loop) or "callee" in node.attrs


def is_new_object(x: Value) -> bool:
    """Whether it is surely no older tensor under another name, as the result of `contiguous` may be."""
    permuted = x.made_by(ops.permute)
    is_reformatted = (permuted.operands[0] if permuted else x).made_by(ops.contiguous)
    return x.node is not None and not passes_on(x.node) and not is_reformatted


class Flows:
    """Which values a value may be, or, for lists, hold."""

    def __init__(self, module: Module, through_views: bool = False) -> None:
        self.sources: dict[Value, list[Value]] = collections.defaultdict(list)
        for node in module.walk():
            if through_views and node.op.view:
                self.sources[node.results[0]].append(node.operands[0])
            for end, start in self._pairs(module, node) if passes_on(node) else ():
                self.sources[end].append(start)

    @staticmethod
    def _pairs(module: Module, node: Node) -> list[tuple[Value, Value]]:
        if node.op is ops.if_:
            return [pair for region in node.regions for pair in zip(node.results, region.results, strict=True)]
        if node.op is ops.loop:
            body = node.regions[0]
            sides = [(ends, starts) for ends in (node.results, body.params) for starts in (node.operands, body.results)]
            return [pair for ends, starts in sides for pair in zip(ends, starts[1:], strict=True)]
        pairs = [(result, operand) for result in node.results for operand in node.operands]
        if node.attrs.get("callee") in module.functions:
            pairs += zip(module.functions[node.attrs["callee"]].params, node.operands, strict=False)
        return pairs

    def origins(self, value: Value) -> set[Value]:
        found, pending = {value}, [value]
        while pending:
            new = {start for start in self.sources[pending.pop()] if not start.is_scalar} - found
            found |= new
            pending += new
        return found


def written_values(module: Module) -> set[Value]:
    """The values whose memory a write in place may reach."""
    flows = Flows(module, through_views=True)
    return {x for node in module.walk() if node.op is ops.write for x in flows.origins(node.operands[0])}


def _picked_from(value: Value) -> set[Value]:
    """The tensors that branches and loops may have handed on as this one."""
    found, pending = set[Value](), [value]
    for each in pending:
        if node := each.made_by(ops.if_, ops.loop):
            flows = Flows(Module({"main": Region(nodes=[node])}))
            new = flows.origins(each).intersection(node.inputs()) - found
            found |= new
            pending += new
    return found


class _Tracker:
    """Makes branches and loops pass on a bool beside a tensor, which says whether that is the `wanted` one."""

    def __init__(self, identities: Identities, wanted: Value) -> None:
        self.identities, self.wanted = identities, wanted
        self.flags: dict[Value, Any] = {}
        self.loops: dict[Value, Node] = {}  # By parameter.

    def flag(self, value: Value) -> Any:
        if value not in self.flags:
            node = self.loops.get(value) or value.made_by(ops.if_, ops.loop)
            if node is None or value is self.wanted:
                self.flags[value] = not structure.is_undefined(value) and self.identities.identical(self.wanted, value)
            elif node.op is ops.if_:
                place, self.flags[value] = node.results.index(value), self._new_result(node)
                at = len(node.results) - 1
                for side in node.regions:
                    side.results.append(self.flags[value])  # It holds the place meanwhile.
                for side in node.regions:
                    side.results[at] = self._inside(side, self.flag(side.results[place]))
            else:
                self._carry(node, (node.results if value.node else node.regions[0].params).index(value))
        return self.flags[value]

    def _carry(self, loop: Node, place: int) -> None:
        (body,) = loop.regions
        self.loops.update(dict.fromkeys(body.params, loop))
        result, param, at = self._new_result(loop), Value(BOOL), len(loop.operands)
        self.flags.update({loop.results[place]: result, body.params[place]: param})
        body.params.append(param)
        loop.operands.append(param)  # These hold the places meanwhile.
        body.results.append(param)
        loop.operands[at] = self._inside(self.identities.m.boundary.prologue, self.flag(loop.operands[place + 1]))
        body.results[at] = self._inside(body, self.flag(body.results[place + 1]))

    @staticmethod
    def _new_result(node: Node) -> Value:
        node.results.append(Value(BOOL, node))
        return node.results[-1]

    def _inside(self, region: Region, flag: Any) -> Value:
        with self.identities.m.inside(region, closed=True):
            return as_value(flag)


@functools.cache
def _is_special(attribute: str | None) -> Callable[[Any], bool]:
    def test(x: Any) -> bool:
        if type(x) is list:
            return any(map(test, x))
        return isinstance(x, torch.nn.Parameter) if attribute is None else attribute in getattr(x, "__dict__", ())

    return test


class Identities:
    def __init__(self, m: Machine) -> None:
        self.m = m
        self.renamed: dict[Value, Value] = {}  # The first value of a tensor that has had new ones since.
        self._joined: dict[Value, Value] = {}  # The same for results of branches, once it has been asked for.
        self.retired: list[Any] = []  # Where tensors became others in place: see `reshaping`.
        self._answers: dict[tuple[Value, Value], bool] = {}  # What `is` gave for two inputs.
        self._keys: dict[int, Input] = {}  # The inputs that have been hashed, by the id of the example.
        self._assumed: list[tuple[Value, Value, Location | None]] = []  # Taken for two tensors.
        self._plain: list[tuple[Value, str | None, Location | None]] = []

    def _input(self, value: Any) -> Input | None:
        return self.m.outside.by_value.get(value) if is_tensor(value) else None

    def first_name(self, value: Value) -> Value:
        """The value that a tensor had before `requires_grad_`, `.data =` and their like, on whichever path."""
        if not self.renamed or value in self.renamed or not (branch := value.made_by(ops.if_)):
            return self.renamed.get(value, value)
        if value not in self._joined:
            sides = {self.first_name(side.results[branch.results.index(value)]) for side in branch.regions}
            self._joined[value] = sides.pop() if len(sides) == 1 else value
        return self._joined[value]

    def identical(self, a: Value, b: Value) -> bool:
        """`a is b`, for two values."""
        a, b = self.first_name(a), self.first_name(b)
        first, second = self._input(a), self._input(b)
        if a is b:
            return True
        if first is None or second is None:
            self._assumed.append((a, b, self.m.location))
            return False
        same = self._answers[a, b] = first.example is second.example and type(first.example) is not Spec
        problem = f"is {'no longer' if same else 'now'} {second.source.label}"
        self.m.outside.guard(first.source, Predicate.IS if same else Predicate.IS_NOT, second.source.path, problem)
        return same

    def identical_at_run_time(self, a: Value, b: Value) -> Any:
        """The same as a bool of the graph, where a branch or a loop that has ended picked one of the two."""
        a, b = self.first_name(a), self.first_name(b)
        for picked, other in ((a, b), (b, a)):
            if other in _picked_from(picked):
                return _Tracker(self, other).flag(picked)
        return self.identical(a, b)

    def as_given(self, value: Value) -> Value:
        """The input itself, if this is a later value of one."""
        return first if is_tensor(value) and self._input(first := self.first_name(value)) else value

    def certainly_same(self, a: Any, b: Any) -> bool:
        return a is b or bool(self._input(a) and self._input(b) and self.identical(a, b))

    def may_be_same(self, a: Value, b: Value) -> bool:
        return a is not b and (self._may_be_another(a) or self._may_be_another(b))

    def canonical(self, key: Any) -> Any:
        """The key with one value for each tensor, so that Python's own hashing gives eager's answers."""
        if type(key) is tuple:
            return tuple(map(self.canonical, key))
        if (given := self._input(key)) is None or not isinstance(given.example, torch.Tensor):
            return key
        first = self._keys.setdefault(id(given.example), given)
        self.identical(given.value, first.value)
        return first.value

    def as_entered(self, key: Any, among: Iterable[Any]) -> Any:
        """The key that is among these, if its tensors had other values when that was entered."""

        def named(part: Any) -> Any:
            if type(part) is tuple:
                return tuple(map(named, part))
            return self.first_name(part) if is_tensor(part) else part

        return {named(other): other for other in among}.get(named(key), key) if self.renamed else key

    def look_up(self, key: Any, among: Iterable[Any]) -> None:
        """Hears that a key is looked for among others. `deepcopy` may take one tensor for two without harm."""
        is_address = type(key[0] if type(key) is tuple and len(key) == 1 else key) is Address
        if not (wanted := tensors_in(key)) or (is_address and self.m.frame.code.is_internal):
            return
        for other in (tensor for each in among for tensor in tensors_in(each)):
            for tensor in wanted:
                if tensor is not other and any(self._may_be_another(x) for x in (tensor, other)):
                    self._assumed.append((tensor, other, self.m.location))

    def _may_be_another(self, value: Value) -> bool:
        return passes_on(value.node) if value.node else self._input(value) is None

    def assume_plain(self, x: Value, attribute: str | None) -> None:
        """What is not known to be an input is taken to lack this attribute or, for None, to be no `Parameter`."""
        if self._may_be_another(x := self.first_name(x)):
            self._plain.append((x, attribute, self.m.location))

    def require_no_parameter(self, x: Value) -> None:
        """The same for None, but where a branch or a loop that has ended picked one, only that run is refused."""
        x = self.first_name(x)
        for source in sorted({x, *_picked_from(x)}, key=lambda value: value.name or ""):
            if (given := self._input(source)) and isinstance(given.example, torch.nn.Parameter):
                is_other = ops.apply("not", _Tracker(self, source).flag(x))
                self.m.require(is_other, _PICKED.format("is a `Parameter`"), _ASK_FIRST)
            elif not source.made_by(ops.if_, ops.loop):
                self.assume_plain(source, None)

    def _check_plain(self, flows: Flows) -> None:
        outside = self.m.outside
        for x, attribute, location in self._plain:
            test = _is_special(attribute)
            for given in filter(None, map(outside.by_value.get, flows.origins(x))):
                if test(given.example):
                    self.m.location = location
                    what = "is a `Parameter`" if attribute is None else f"has the attribute `{attribute}`"
                    raise Refusal(_PICKED.format(what), _ASK_FIRST)
                source = given.source.step(given.source.path.apply(test))
                outside.guard(source, Predicate.IS, False, "has another type or other attributes")

    def address(self, tensor: Value) -> Address:
        tensor = self.canonical(self.first_name(tensor))
        given = self._input(tensor)
        made = Address(id(given.example if given and isinstance(given.example, torch.Tensor) else tensor))
        made.identities, made.tensor = self, tensor
        self.m.heap.objects.setdefault(id(tensor), tensor)  # So that no later object has the same number.
        return made

    def fix(self, tensor: Value) -> Any:
        """The real tensor behind an input, which every call must then have."""
        given = self._input(tensor)
        if (
            given is None
            or not isinstance(given.example, torch.Tensor)
            or (self.m.plan.portable and given.source.argument)
        ):
            raise Refusal("the `id` of a tensor is not known before the graph runs", "compare tensors with `is`")
        source = given.source.step(given.source.path.apply(id))
        self.m.outside.guard(source, Predicate.EQUALS, id(given.example), "is another tensor")
        return given.example

    def real_key(self, key: Any) -> Any:
        """A key as an outside dict has it. A tensor that the program computed is in none, and stays as it is."""
        if type(key) is tuple:
            return tuple(map(self.real_key, key)) if tensors_in(key) else key
        if not (found := tensors_in(key)) or isinstance(key, tuple):
            return key
        if is_tensor(key):
            key = found[0] = self.as_given(key)
        if self._may_be_another(found[0]):
            raise Refusal("which tensor this key of an outside dict is, is known only at run time", "use another key")
        return key if self._input(found[0]) is None else int(key) if type(key) is Address else self.fix(key)

    def adopt_key(self, key: Any) -> Any:
        """The inverse of `real_key`."""
        if type(key) is tuple:
            return tuple(map(self.adopt_key, key))
        if not isinstance(key, torch.Tensor):
            return key
        return self.canonical(self.m.outside.adopt(key, self.m.outside.constant(key, f"the key at {id(key):#x}")))

    def check(self) -> None:
        """Once the graph is whole."""
        m = self.m
        m.outside.guard_apart([x.source for x in self._keys.values()], "or a tensor beside it is now tied to another")
        if not (self._plain or self._assumed):
            return
        flows = Flows(m.module)
        self._check_plain(flows)
        for a, b, location in list(self._assumed):
            if self._may_meet(flows.origins(a), flows.origins(b)):
                m.location = location
                raise Refusal(
                    "whether these two tensors are one object is known only at run time", "keep a flag instead of `is`"
                )

    def among(self, inputs: list[Value]) -> tuple[tuple[int, int, bool], ...]:
        """For a `Program`, which has no guards: the pairs of these inputs whose identity the graph depends on."""
        places = {value: place for place, value in enumerate(inputs)}
        apart = itertools.combinations((given.value for given in self._keys.values() if given.value in places), 2)
        answers = (self._answers | dict.fromkeys(apart, False)).items()
        return tuple((places[a], places[b], same) for (a, b), same in answers if a in places and b in places)

    def _may_meet(self, first: set[Value], second: set[Value]) -> bool:
        if any(value.is_tensor for value in first & second):
            return True
        given = [[x for x in side if x in self.m.outside.by_value] for side in (first, second)]
        return any(a.is_list or b.is_list or self.identical(a, b) for a in given[0] for b in given[1])
