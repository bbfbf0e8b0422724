"""What the program reads from outside itself. Each read becomes a line of a function that checks and repeats it."""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.plan import InputKey, Plan
from anabranch.capture.signals import Refusal
from anabranch.capture.values import CONTENTS, ITEMS, KEYS, MISSING, Items, Method, Order, class_of, put_together
from anabranch.ir import ScalarType, Type, Value, matching, sizes
from anabranch.ir.types import instantiate

MAX_GUARDED_ITEMS = 10_000
_CONTAINERS = (list, dict, set, collections.deque, collections.OrderedDict)
_BY_VALUE = (int, float, str, bytes, complex, range, frozenset, torch.device, np.generic)
_FUNCTION_SLOTS = ("__code__", "__defaults__", "__kwdefaults__", "__name__")
_BY_IDENTITY = (type, types.ModuleType, enum.Enum, types.BuiltinFunctionType, torch.dtype)


@dataclass(frozen=True)
class Spec:
    """Stands for a tensor argument. In `shape` an int is fixed, a string is a named size, and None is free."""

    shape: tuple[int | str | None, ...]
    dtype: torch.dtype = torch.float32
    name: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        for size in self.shape:
            if not (size is None or type(size) is str or (type(size) is int and size >= 0)):
                raise ValueError(f"a size in a Spec is a non-negative int, a name or None, not {size!r}")
        if not isinstance(self.dtype, torch.dtype):
            raise TypeError(f"the dtype of a Spec is a torch.dtype, not {self.dtype!r}")


class Source(NamedTuple):
    code: str  # An expression of the generated function.
    label: str  # How the user would write it.
    argument: bool = False

    def step(self, code: str, label: str) -> Source:
        return Source(code.format(self.code), self.label + label, self.argument)


class Input(NamedTuple):
    value: Value
    source: Source
    example: Any


class Guards(NamedTuple):
    """`enter(args, kwargs)` gives the number of a failed guard, or the inputs and the outside objects of this call.

    Its third argument, `midway`, is for a look during a run, when the modes of PyTorch are the executor's.
    """

    enter: Callable[..., Any]
    lines: list[str]  # Its body.
    names: dict[str, Any]


def dict_base(owner: Any) -> Any:
    return collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict


def read_slot(owner: Any, key: Any) -> Any:
    """The real value of a slot, or MISSING, without running any code of the owner's class."""
    if type(key) is tuple:
        return dict.get(owner, key[0], MISSING)
    if key is ITEMS:
        return list(next(base for base in _CONTAINERS if isinstance(owner, base)).__iter__(owner))
    if key is KEYS:
        return tuple(dict_base(owner).keys(owner))
    if isinstance(owner, type):
        return vars(owner).get(key, MISSING)
    try:
        if key is CONTENTS:
            return owner.cell_contents if isinstance(owner, types.CellType) else owner.get()
        slot = builtin_slot(type(owner), key)
        return slot.__get__(owner) if slot else object.__getattribute__(owner, "__dict__").get(key, MISSING)
    except (AttributeError, ValueError, LookupError):
        return MISSING


def write_slot(owner: Any, key: Any, value: Any) -> None:
    if key is ITEMS:
        base: Any = next(base for base in _CONTAINERS if isinstance(owner, base))
        base.clear(owner)
        (base.update if base is set else base.extend)(owner, value)
    elif value is MISSING and read_slot(owner, key) is MISSING:
        return
    elif type(key) is tuple:
        base = dict_base(owner)
        base.__delitem__(owner, *key) if value is MISSING else base.__setitem__(owner, *key, value)
    else:
        base, name = type if isinstance(owner, type) else object, "cell_contents" if key is CONTENTS else key
        base.__delattr__(owner, name) if value is MISSING else base.__setattr__(owner, name, value)


def builtin_slot(cls: type, name: str) -> Any:
    """The descriptor, if instances keep this attribute outside their `__dict__`."""
    found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    return found if isinstance(found, (types.MemberDescriptorType, types.GetSetDescriptorType)) else None


class Outside:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.lines: list[str] = []
        self.reasons: list[tuple[str, str]] = []  # For each guard: the label, and what a failure means.
        self.names: dict[str, Any] = {"MISSING": MISSING, "read": read_slot, "same": matching.same}
        self.sources: dict[int, tuple[Any, Source, bool]] = {}  # With whether the object itself is guarded.
        self.inputs: list[Input] = []
        self.by_value: dict[Value, Input] = {}
        self.pinnable: dict[Any, InputKey] = {}  # By symbol or, for floats and lists, by value.
        self.examples: dict[Any, Any] = {}
        self._tensors: dict[int, Input] = {}
        self._named_sizes: dict[str, Any] = {}
        self.buffers: set[int] = set()  # The ids of tensors that a module has registered.
        self._tests: set[str] = set()
        self._constants: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        """The generated function's name for an object. The user's values never become its text."""
        if id(value) not in self._constants:
            self.names[self._constants.setdefault(id(value), f"k{len(self._constants)}")] = value
        return self._constants[id(value)]

    def fetch(self, source: Source) -> Source:
        if source.code.isidentifier():
            return source
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {source.code}")
        return source._replace(code=name)

    def guard(self, test: str, label: str, problem: str = "changed") -> None:
        if test not in self._tests:
            self._tests.add(test)
            self.lines.append(f"if not ({test}): return {len(self.reasons)}")
            self.reasons.append((label, problem))

    def source(self, owner: Any, label: str | None = None) -> Source:
        if id(owner) not in self.sources:
            if label is None:
                label = owner.__name__ if isinstance(owner, (type, types.FunctionType)) else type(owner).__name__
            self.sources[id(owner)] = owner, Source(self.constant(owner), label), True
        return self.sources[id(owner)][1]

    def is_argument(self, value: Any) -> bool:
        return id(value) in self.sources and self.sources[id(value)][1].argument

    def is_fixed(self, value: Any) -> bool:
        """Whether every call sees this very object."""
        return id(value) not in self.sources or self.sources[id(value)][2]

    def identify(self, value: Any) -> None:
        """The program depends on which object this is."""
        if not self.is_fixed(value):
            source = self.source(value)
            self.guard(f"{source.code} is {self.constant(value)}", source.label, "is another object")

    def tell_apart(self, first: Any, second: Any) -> None:
        if type(first) is type(second) and not (self.is_fixed(first) and self.is_fixed(second)):
            a, b = self.source(first), self.source(second)
            self.guard(f"{a.code} is not {b.code}", a.label, f"is now the same object as {b.label}")

    def slot_source(self, owner: Any, key: Any) -> Source:
        source, name = self.source(owner), self.constant(key[0] if type(key) is tuple else key)
        if type(key) is tuple:
            getter = "{}.get(" if type(owner) in _CONTAINERS else "dict.get({}, "
            if source.label.endswith(("._parameters", "._buffers", "._modules")):
                return source._replace(label=source.label.rpartition(".")[0]).step(
                    f"{getter}{name}, MISSING)", f".{key[0]}"
                )
            return source.step(f"{getter}{name}, MISSING)", f"[{key[0]!r}]" if source.label else str(key[0]))
        if (key is KEYS and type(owner) is dict) or (key is ITEMS and type(owner) in (list, set)):
            return source.step("tuple({})" if key is KEYS else "list({})", "")
        if type(key) is not str:
            return source.step(f"read({{}}, {name})", "")
        if isinstance(owner, types.FunctionType) and key in _FUNCTION_SLOTS:
            return source.step(f"{{}}.{key}", f".{key}")
        if isinstance(owner, type) or (type(owner).__dictoffset__ and not builtin_slot(type(owner), key)):
            return self.namespace(owner).step(f"{{}}.get({name}, MISSING)", f".{key}")
        return source.step(f"read({{}}, {name})", f".{key}")

    def namespace(self, owner: Any) -> Source:
        source = self.source(owner)
        name = f"d_{source.code}"
        if name not in self._tests:
            self._tests.add(name)
            if isinstance(owner, type):
                self.names[name] = vars(owner)
            elif isinstance(type(owner).__getattribute__, types.FunctionType):
                self.lines.append(f"{name} = object.__getattribute__({source.code}, '__dict__')")
            else:
                self.lines.append(f"{name} = {source.code}.__dict__")
        return source._replace(code=name)

    def load(self, owner: Any, key: Any) -> Any:
        value, source = read_slot(owner, key), self.slot_source(owner, key)
        if key is KEYS:
            self.guard(f"{source.code} == {self.constant(value)}", source.label, "has other keys")
            return Order(value)
        if key is ITEMS:
            return Items(*self._items(value, self.fetch(source)))
        return self.adopt(value, source)

    def _items(self, items: Any, source: Source) -> list[Any]:
        if len(items) > 8 and not source.argument and all(type(x) in (int, float, str) and x == x for x in items):
            kinds = self.constant(list(map(type, items)))
            test = f"{source.code} == {self.constant(items)} and list(map(type, {source.code})) == {kinds}"
            self.guard(test, source.label)
            return list(items)
        if len(items) > MAX_GUARDED_ITEMS:
            raise Refusal(f"`{source.label}` has more than {MAX_GUARDED_ITEMS} items", "keep them in one tensor")
        self.guard(f"len({source.code}) == {len(items)}", source.label, "has another length")
        return [self.adopt(item, source.step(f"{{}}[{place}]", f"[{place}]")) for place, item in enumerate(items)]

    def add_input(self, type_: Type, source: Source, example: Any) -> Value:
        name = example.name if type(example) is Spec else None
        value = Value(instantiate(type_), name=name or source.label)
        self.inputs.append(self.by_value.setdefault(value, Input(value, source, example)))
        return value

    def adopt(self, value: Any, source: Source) -> Any:
        """The interpreter's value for what `source` gives now, guarded so that it holds for later calls."""
        cls, label = type(value), source.label
        if value is None or value is MISSING or cls is bool or isinstance(value, _BY_IDENTITY):
            self.guard(f"{source.code} is {self.constant(value)}", label)
            return value
        source = self.fetch(source)
        name = source.code
        if isinstance(value, (torch.Tensor, Spec)):
            return self._tensor(value, source)
        by_contents = isinstance(value, (tuple, slice, types.MethodType, types.FunctionType, np.ndarray, *_BY_VALUE))
        if not (by_contents or source.argument or cls in _CONTAINERS) or (
            cls is types.FunctionType and not source.argument
        ):
            self.guard(f"{name} is {self.constant(value)}", label, "is another object")
            self.source(value, label)
            return value
        self.guard(f"type({name}) is {self.constant(cls)}", label, "has another type")
        if cls in (int, float) and self._is_variable(value, source):
            made = self.add_input(ScalarType(cls), source, value)
            key = made.type.value if cls is int else made
            self.pinnable[key], self.examples[key] = (label, None), value
            return made
        if isinstance(value, _BY_VALUE):
            plain = cls in (int, str) or (cls is float and value != 0 and value == value)
            test = f"{name} == {self.constant(value)}" if plain else f"same({name}, {self.constant(value)})"
            self.guard(test, label, "has another value")
            return value
        if isinstance(value, np.ndarray):
            held = self.constant((value.dtype, value.shape, value.tobytes()))
            self.guard(f"({name}.dtype, {name}.shape, {name}.tobytes()) == {held}", label, "has other contents")
            return value
        if isinstance(value, tuple):
            return put_together(class_of(value), self._items(value, source))
        if cls in (slice, types.MethodType):
            parts = ("start", "stop", "step") if cls is slice else ("__func__", "__self__")
            found = [self.adopt(getattr(value, part), source.step(f"{{}}.{part}", "")) for part in parts]
            return slice(*found) if cls is slice else Method(*found)
        return self._object(value, source)

    def _is_variable(self, value: Any, source: Source) -> bool:
        fits = type(value) is float or -(2**63) <= value < 2**63
        return (
            fits
            and (source.argument or source.label in self.plan.varying)
            and (source.label, None) not in self.plan.pinned
        )

    def _object(self, value: Any, source: Source) -> Any:
        """An object that a later call may replace by another like it."""
        if id(value) in self.sources:
            first = self.source(value)
            self.guard(f"{source.code} is {first.code}", source.label, f"is no longer the same object as {first.label}")
            return value
        self.sources[id(value)] = value, source, False
        if type(value) is types.FunctionType:
            test = f"{source.code}.__code__ is {self.constant(value.__code__)}"
            self.guard(f"{test} and {source.code}.__globals__ is {self.constant(value.__globals__)}", source.label)
            for place, cell in enumerate(value.__closure__ or ()):
                name = value.__code__.co_freevars[place]
                self._object(cell, self.fetch(source.step(f"{{}}.__closure__[{place}]", f".{name}")))
        return value

    def _tensor(self, value: Any, source: Source) -> Value:
        name, label = source.code, source.label
        if not source.argument and id(value) in self._tensors:
            first = self._tensors[id(value)]
            self.guard(f"{name} is {first.source.code}", label, f"is no longer tied to {first.source.label}")
            return first.value
        if type(value) is Spec:
            named = self._named_sizes
            shape: list[Any] = [
                named.setdefault(size, sizes.symbol()) if type(size) is str else size for size in value.shape
            ]
            return self.add_input(torchlib.type_of(torch.empty(0, dtype=value.dtype)).with_shape(shape), source, value)
        if (
            type(value) not in (torch.Tensor, torch.nn.Parameter)
            or value.layout is not torch.strided
            or value.is_nested
        ):
            raise Refusal(f"`{label}` is not a plain dense tensor ({type(value).__name__}, {value.layout})")
        type_ = torchlib.type_of(value)
        is_weight = not source.argument and (isinstance(value, torch.nn.Parameter) or id(value) in self.buffers)
        fixed = [axis for axis in range(value.dim()) if is_weight or (label, axis) in self.plan.pinned]
        shape = [size if axis in fixed else sizes.symbol() for axis, size in enumerate(type_.shape)]
        made = self.add_input(type_.with_shape(shape), source, value)
        for axis, size in enumerate(shape):
            if axis not in fixed:
                self.pinnable[size], self.examples[size] = (label, axis), value.shape[axis]
        kinds = self.constant(type(value)) if is_weight else "tensors"
        self.guard(f"type({name}) {'is' if is_weight else 'in'} {kinds}", label, "has another type")
        self.guard(f"{name}.dtype is {self.constant(value.dtype)}", label, "has another dtype")
        place = f"{name}.is_cpu" if value.is_cpu else f"{name}.device == {self.constant(value.device)}"
        self.guard(place, label, "is on another device")
        if is_weight:
            self.guard(f"{name}.shape == {tuple(value.shape)}", label, "has another shape")
        else:
            self.guard(f"{name}.ndim == {value.dim()}", label, "has another rank")
            for axis in fixed:
                self.guard(
                    f"{name}.shape[{axis}] == {value.shape[axis]}", label, f"has another size in pinned axis {axis}"
                )
        if not source.argument:
            self._tensors[id(value)] = self.inputs[-1]
        return made

    def ask(self, value: Value, template: str, answer: Callable[[Any], Any], what: str) -> Any:
        """A further fact about an input, guarded from here on."""
        found = self.by_value[value]
        result = answer(found.example)
        self.guard(f"{template.format(found.source.code)} is {self.constant(result)}", found.source.label, what)
        return result

    def compile(self, results: str) -> Guards:
        lines = [*self.lines, f"return {results}"]
        names = {**self.names, "tensors": (torch.Tensor, torch.nn.Parameter)}
        source = "\n    ".join(["def enter(args, kwargs, midway=False):", *lines])
        exec(compile(source, "<guards>", "exec"), names)
        return Guards(names["enter"], lines, names)
