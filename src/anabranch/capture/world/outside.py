"""What the program reads from outside itself. Each read becomes a path, with guards on what is found there."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import operator
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.flow import bounding
from anabranch.capture.interpreter import authorship, constants
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    CONTENTS,
    ITEMS,
    KEYS,
    MISSING,
    Array,
    Items,
    Method,
    Order,
    View,
    class_of,
    is_heap_type,
    put_together,
)
from anabranch.capture.plan import InputKey, NumPy, Plan
from anabranch.guards import Guards, Path, Predicate
from anabranch.ir import ScalarType, Type, Value, sizes
from anabranch.ir.interface import ndarrays
from anabranch.ir.interface.slots import CONTAINERS, builtin_slot, read_slot
from anabranch.ir.types import instantiate

MAX_GUARDED_ITEMS = 10_000
_BY_VALUE = (int, float, str, bytes, complex, range, frozenset, torch.device, np.generic)
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_FUNCTION_SLOTS = ("__code__", "__defaults__", "__kwdefaults__", "__name__")
_VIEWS = {
    type(getattr(kind(), name)()): name
    for kind in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
}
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
    path: Path
    label: str  # How the user would write it.
    argument: bool = False

    def step(self, path: Path, label: str = "") -> Source:
        return Source(path, self.label + label, self.argument)

    def attribute(self, name: str) -> Source:
        """`getattr`, with MISSING for an attribute that is not there."""
        return self.step(self.path.apply(_attribute_reader(name)), f".{name}")


_PLAIN_TENSOR = torch.empty(0, device="cpu")  # What is assumed of an input that the example lacks.


class Input(NamedTuple):
    value: Value
    source: Source
    example: Any


def is_gradient(owner: Any, key: Any) -> bool:
    return isinstance(owner, torch.Tensor) and key == "grad"


@functools.cache
def _attribute_reader(name: str) -> Any:
    return lambda owner: getattr(owner, name, MISSING)


@functools.cache
def _slot_reader(key: Any) -> Any:
    return functools.partial(read_slot, key=key)


def _own_namespace(owner: Any) -> Any:
    return object.__getattribute__(owner, "__dict__")


def _viewed(view: Any) -> Any:
    return gc.get_referents(view)[0]


def _has_entries(wanted: dict[Any, Any], found: Any) -> bool:
    return list(found) == list(wanted) and all(map(operator.is_, found.values(), wanted.values()))


def _are_distinct(values: tuple[Any, ...]) -> bool:
    return len(set(map(id, values))) == len(values)


def _classes(items: Any) -> list[type]:
    return list(map(type, items))


def _array_contents(array: np.ndarray | np.void) -> Any:
    mask = np.ma.getmaskarray(array).tobytes() if isinstance(array, np.ma.MaskedArray) else None
    return array.dtype, array.shape, np.asarray(array).tobytes(), mask


def _has_attributes_beside_its_value(value: Any) -> bool:
    if not type(value).__dictoffset__:
        return False
    is_by_value = isinstance(value, tuple) or constants.is_frozen(value)
    return isinstance(value, _BY_VALUE) or (is_by_value and authorship.is_own(type(value)))


class Outside:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.guards = Guards()
        self.sources: dict[int, tuple[Any, Source, bool]] = {}  # With whether the object itself is guarded.
        self.inputs: list[Input] = []
        self.by_value: dict[Value, Input] = {}
        self.optional: set[Value] = set()  # The inputs that are None in calls whose state has another form.
        self.pinnable: dict[Any, InputKey] = {}  # By symbol or, for floats and lists, by value.
        self.examples: dict[Any, Any] = {}
        self._tensors: dict[int, Input] = {}
        self._named_sizes: dict[str, Any] = {}
        self._answers: dict[tuple[int, ...], Any] = {}
        self._classes: set[int] = set()
        self.meets_numpy = self.holds_arrays = False  # Whether the program has any NumPy value, and as an input.
        self.proxied: list[Any] = []  # The mappings that the program sees through a `MappingProxyType`.
        self.constant_arrays: list[np.ndarray] = []  # The arrays that it reads and the graph does not hold.
        self.computed: dict[int, Any] = {}  # Changeable objects that capture made as constants, by id.
        self.distinct: dict[int, Any] = {}  # Objects that a later call may replace, but not two of them by one.
        self.buffers: set[int] = set()  # The ids of tensors that a module has registered, or that go with a parameter.

    def constant(self, value: Any, label: str) -> Source:
        return Source(self.guards.constant(value), label)

    def call(self, function: Any, *args: Any, label: str) -> Source:
        """What a function gives when the guards call it."""
        return Source(self.guards.constant(functools.partial(function, *args) if args else function).call(), label)

    def guard(self, source: Source, predicate: Predicate, expected: Any = None, problem: str = "changed") -> None:
        self.guards.add(source.path, predicate, expected, source.label, problem)

    def answer(self, function: Any, *args: Any) -> Any:
        """The result of a query without effects, such as `issubclass`, which the guards repeat at each call."""
        key = tuple(map(id, (function, *args)))
        if key not in self._answers:
            names = [getattr(x, "__name__", type(x).__name__) for x in (function, *args)]
            source = self.call(function, *args, label=f"{names[0]}({', '.join(names[1:])})")
            self._answers[key] = function(*args)
            self.guard(source, Predicate.EQUALS, self._answers[key])
        return self._answers[key]

    def guard_bases(self, cls: type) -> None:
        if id(cls) not in self._classes and is_heap_type(cls):
            self._classes.add(id(cls))
            source = self.source(cls)
            self.guard(source.step(source.path.attribute("__mro__")), Predicate.IS, cls.__mro__, "has other bases")

    def source(self, owner: Any, label: str | None = None) -> Source:
        if id(owner) not in self.sources:
            if label is None:
                label = owner.__name__ if isinstance(owner, (type, types.FunctionType)) else type(owner).__name__
            self.sources[id(owner)] = owner, self.constant(owner, label), True
        return self.sources[id(owner)][1]

    def as_object(self, given: Input) -> Any:
        """The real tensor of an input, as the owner of slots. `Identities` must keep it apart from the others."""
        self.sources.setdefault(id(given.example), (given.example, given.source._replace(argument=False), True))
        return given.example

    def is_argument(self, value: Any) -> bool:
        return id(value) in self.sources and self.sources[id(value)][1].argument

    def is_fixed(self, value: Any) -> bool:
        """Whether every call sees this very object."""
        return id(value) not in self.sources or self.sources[id(value)][2]

    def identify(self, value: Any) -> None:
        """The program depends on which object this is."""
        if not self.is_fixed(value):
            self.guard(self.source(value), Predicate.IS, value, "is another object")

    def tell_apart(self, first: Any, second: Any) -> None:
        if type(first) is type(second) and not (self.is_fixed(first) and self.is_fixed(second)):
            other = self.source(second)
            self.guard(self.source(first), Predicate.IS_NOT, other.path, f"is now the same object as {other.label}")

    def guard_apart(self, sources: Sequence[Source], problem: str) -> None:
        """No two of them give one object."""
        if len(sources) > 1:
            together = Path.tuple_of([source.path for source in sources])
            self.guard(Source(together.apply(_are_distinct), sources[0].label), Predicate.IS, True, problem)

    def guard_distinct(self) -> None:
        known = [value for key, value in self.distinct.items() if key in self.sources]
        if not all(map(self.is_fixed, known)):
            self.guard_apart(list(map(self.source, known)), "or another object that is copied now has two names")

    def slot_source(self, owner: Any, key: Any) -> Source:
        source = self.source(owner)
        if type(key) is tuple:
            path = source.path.entry(key[0])
            if source.label.endswith(("._parameters", "._buffers", "._modules")):
                return source._replace(label=source.label.rpartition(".")[0]).step(path, f".{key[0]}")
            if isinstance(key[0], torch.Tensor):
                return source.step(path, f"[tensor at {id(key[0]):#x}]")
            return source.step(path, f"[{key[0]!r}]" if source.label else str(key[0]))
        if (key is KEYS and type(owner) is dict) or (key is ITEMS and type(owner) in (list, set)):
            return source.step(source.path.apply(tuple if key is KEYS else list))
        if isinstance(owner, types.CellType) and key is CONTENTS:
            return source.step(source.path.cell())
        if type(key) is not str:
            return source.step(source.path.apply(_slot_reader(key)))
        if (isinstance(owner, types.FunctionType) and key in _FUNCTION_SLOTS) or is_gradient(owner, key):
            return source.step(source.path.attribute(key), f".{key}")
        if isinstance(owner, type) or (type(owner).__dictoffset__ and not builtin_slot(type(owner), key)):
            return source.step(self.namespace(owner).path.entry(key), f".{key}")
        return source.step(source.path.apply(_slot_reader(key)), f".{key}")

    def namespace(self, owner: Any) -> Source:
        source, cls = self.source(owner), type(owner)
        if isinstance(owner, type):
            return source.step(self.guards.constant(*gc.get_referents(vars(owner))))  # The dict behind the proxy.
        if isinstance(cls.__getattribute__, types.FunctionType) or not builtin_slot(cls, "__dict__"):
            return source.step(source.path.apply(_own_namespace))
        return source.step(source.path.namespace())

    def is_own_namespace(self, owner: Any) -> bool:
        source, answer = self.source(owner), _own_namespace(owner) is owner
        test = Predicate.IS if answer else Predicate.IS_NOT
        self.guard(self.namespace(owner), test, source.path, "has another `__dict__`")
        return answer

    def load(self, owner: Any, key: Any) -> Any:
        value, source = read_slot(owner, key), self.slot_source(owner, key)
        if key is KEYS:
            are_names = all(type(key) is str for key in value)
            self.guard(source, Predicate.EQUALS if are_names else Predicate.SAME, value, "has other keys")
            return Order(value)
        if key is ITEMS:
            return Items(*self._items(value, source))
        return self.adopt(value, source)

    def _items(self, items: Any, source: Source) -> list[Any]:
        path = source.path
        if len(items) > 8 and not source.argument and all(type(x) in (int, float, str) and x == x for x in items):
            self.guard(source.step(path.apply(_classes)), Predicate.EQUALS, _classes(items))
            self.guard(source, Predicate.EQUALS, items)
            return list(items)
        if len(items) > MAX_GUARDED_ITEMS:
            raise Refusal(f"`{source.label}` has more than {MAX_GUARDED_ITEMS} items", "keep them in one tensor")
        self.guard(source.step(path.apply(len)), Predicate.EQUALS, len(items), "has another length")
        return [self.adopt(item, source.step(path.item(place), f"[{place}]")) for place, item in enumerate(items)]

    def add_input(self, type_: Type, source: Source, example: Any) -> Value:
        name = example.name if type(example) is Spec else None
        value = Value(instantiate(type_), name=name or source.label)
        self.inputs.append(self.by_value.setdefault(value, Input(value, source, example)))
        return value

    def adopt(self, value: Any, source: Source) -> Any:
        """The interpreter's value for what `source` gives now, guarded so that it holds for later calls."""
        cls, label = type(value), source.label
        if cls is types.BuiltinMethodType and isinstance(value.__self__, np.ndarray):
            self.guard(source, Predicate.IS, value)
            owner = self.adopt(value.__self__, source.attribute("__self__"))
            return Method(getattr(np.ndarray, value.__name__), owner)
        if value is None or value is MISSING or cls is bool or isinstance(value, _BY_IDENTITY):
            self.guard(source, Predicate.IS, value)
            return value
        if isinstance(value, (torch.Tensor, Spec)):
            return self._tensor(value, source)
        if cls in _VIEWS:
            self.guard_class(source, cls)
            return View(self.adopt(_viewed(value), source.step(source.path.apply(_viewed))), label=_VIEWS[cls])
        if cls is types.MappingProxyType or _has_attributes_beside_its_value(value):
            if isinstance(value, tuple) and vars(value):
                raise Refusal(f"`{label}` is a tuple with attributes of its own", "pass them beside it")
            self.guard_class(source, cls)
            self._guard_entries(value, source)
        by_contents = isinstance(value, (tuple, slice, types.MethodType, types.FunctionType, np.ndarray, *_BY_VALUE))
        if source.argument:
            by_identity = constants.is_known_by_identity(value)
        else:
            by_identity = cls is types.FunctionType or not (by_contents or cls in CONTAINERS)
        if by_identity:
            self.guard(source, Predicate.IS, value, "is another object")
            itself = self.source(value, label)
            if is_heap_type(cls):  # Its `__class__` can be assigned.
                self.guard_class(itself, cls)
            return value
        self.guard_class(source, cls)
        if cls is np.float64 and self._is_scheduled(source):
            cls, value, source = float, float(value), source.step(source.path.apply(float))
        if cls in (int, float) and self._is_variable(value, source):
            made = self.add_input(ScalarType(cls, self._symbol(source, None) if cls is int else None), source, value)
            key = made.type.value if cls is int else made
            self.pinnable[key], self.examples[key] = (label, None), value
            if cls is int:
                sizes.set_hint(key, value)
            return made
        if isinstance(value, (np.ndarray, np.generic)) and self._holds(value, source):
            self.guard(source.step(source.path.apply(ndarrays.can_share)), Predicate.IS, True, "has another layout")
            tensor = ndarrays.to_tensor(value)
            return Array(self._tensor(tensor, source.step(source.path.apply(ndarrays.to_tensor))), label=cls)
        if isinstance(value, _BY_VALUE) and cls is not np.void:  # That is a view of one record.
            plain = cls in (int, str) or (cls is float and value != 0 and value == value)
            self.guard(source, Predicate.EQUALS if plain else Predicate.SAME, value, "has another value")
            return value
        if isinstance(value, (np.ndarray, np.void)):
            contents = source.step(source.path.apply(_array_contents))
            self.guard(contents, Predicate.EQUALS, _array_contents(value), "has another value")
            self.constant_arrays.append(np.asarray(value))
            return value
        if cls is not types.MappingProxyType and constants.is_frozen(
            value
        ):  # Python itself will compute with this one.
            self.guard(source, Predicate.SAME, value, "has another value")
            return value
        if isinstance(value, tuple):
            return put_together(class_of(value), self._items(value, source))
        if cls in (slice, types.MethodType):
            parts = ("start", "stop", "step") if cls is slice else ("__func__", "__self__")
            found = [self.adopt(getattr(value, part), source.step(source.path.attribute(part))) for part in parts]
            return slice(*found) if cls is slice else Method(*found)
        return self._object(value, source)

    def _guard_entries(self, value: Any, source: Source) -> None:
        """Python itself reads those of a read-only mapping, and the attributes of a number or a string."""
        if type(value) is types.MappingProxyType:
            self.proxied += gc.get_referents(value)
        else:
            value, source = vars(value), source.step(source.path.apply(vars))
        test = source.path.apply(functools.partial(_has_entries, dict(value)))
        self.guard(source.step(test), Predicate.IS, True, "has other contents")

    def _holds(self, value: Any, source: Source) -> bool:
        """Whether a NumPy value is an input. Once one array is, a constant one might be a second name for it."""
        self.meets_numpy, way = True, self.plan.numpy
        if way is NumPy.CONSTANTS or not ndarrays.can_share(value):
            return False
        varies = source.argument or source.label in self.plan.varying
        if isinstance(value, np.generic):
            return varies
        is_held = varies or self.holds_arrays or way.holds_all_arrays
        self.holds_arrays |= is_held
        return is_held

    def guard_class(self, source: Source, cls: type) -> None:
        self.guard(source.step(source.path.type()), Predicate.IS, cls, "has another type")

    def _is_variable(self, value: Any, source: Source) -> bool:
        fits = type(value) is float or -(2**63) <= value < 2**63
        return (
            fits
            and (source.argument or source.label in self.plan.varying or self._is_scheduled(source))
            and (source.label, None) not in self.plan.pinned
        )

    def _is_scheduled(self, source: Source) -> bool:
        """Learning rates are expected to change, and an option that changes in one group does so in the others."""
        option = source.label.partition(".param_groups[")[2].partition("]")[2]
        if not option or self.plan.portable:
            return False
        return option == "['lr']" or any(label.endswith(option) for label in self.plan.varying)

    def _object(self, value: Any, source: Source) -> Any:
        """An object that a later call may replace by another like it."""
        if id(value) in self.sources:
            first = self.source(value)
            self.guard(source, Predicate.IS, first.path, f"is no longer the same object as {first.label}")
            return value
        self.sources[id(value)] = value, source, False
        if type(value) is types.FunctionType:
            for part in ("__code__", "__globals__"):
                self.guard(source.step(source.path.attribute(part)), Predicate.IS, getattr(value, part))
            for place, cell in enumerate(value.__closure__ or ()):
                name = value.__code__.co_freevars[place]
                self._object(cell, source.step(source.path.attribute("__closure__").item(place), f".{name}"))
        return value

    def _tensor(self, value: Any, source: Source) -> Value:
        label = source.label
        if id(value) in self._tensors and self._is_one_input(self._tensors[id(value)], source):
            first = self._tensors[id(value)]
            self.guard(source, Predicate.IS, first.source.path, f"is no longer tied to {first.source.label}")
            return first.value
        if type(value) is Spec:
            named = self._named_sizes
            shape: list[Any] = [
                named.setdefault(size, sizes.symbol()) if type(size) is str else size for size in value.shape
            ]
            return self.add_input(torchlib.type_of(torch.empty(0, dtype=value.dtype)).with_shape(shape), source, value)
        if type(value) not in _TENSORS or value.layout is not torch.strided or value.is_nested:
            raise Refusal(f"`{label}` is not a plain dense tensor ({type(value).__name__}, {value.layout})")
        type_ = torchlib.type_of(value)
        is_weight = not source.argument and (isinstance(value, torch.nn.Parameter) or id(value) in self.buffers)
        fixed = [axis for axis in range(value.dim()) if is_weight or (label, axis) in self.plan.pinned]
        if is_weight:
            self.guard_class(source, type(value))
        else:
            self.guard(source.step(source.path.type()), Predicate.IN, _TENSORS, "has another type")
        self.guard(source, Predicate.DTYPE, value.dtype, "has another dtype")
        self.guard(source, Predicate.DEVICE, value.device, "is on another device")
        if is_weight:
            self.guard(source, Predicate.SHAPE, tuple(value.shape), "has another shape")
        else:
            self.guard(source, Predicate.SHAPE, (None,) * value.dim(), "has another rank")
            for axis in fixed:
                wanted = tuple(size if other == axis else None for other, size in enumerate(value.shape))
                self.guard(source, Predicate.SHAPE, wanted, f"has another size in pinned axis {axis}")
        shape = [size if axis in fixed else self._symbol(source, axis) for axis, size in enumerate(type_.shape)]
        made = self.add_input(type_.with_shape(shape), source, value)
        for axis, size in enumerate(shape):
            if axis not in fixed:
                self.pinnable[size], self.examples[size] = (label, axis), value.shape[axis]
                sizes.set_hint(size, value.shape[axis])
        if not source.argument or id(value) not in self._tensors:
            self._tensors[id(value)] = self.inputs[-1]
        return made

    def _symbol(self, source: Source, axis: int | None) -> sizes.Expr:
        """For an int or the size of an axis, which a guard keeps to its planned range."""
        values = self.plan.bounds.get((source.label, axis), bounding.ANY_INT)
        if values != bounding.ANY_INT:
            number = source
            if axis is not None:
                number = source.step(source.path.attribute("shape").item(axis), f".shape[{axis}]")
            self.guard(number, Predicate.IN, values, "has left the range in which a branch goes one way")
        return bounding.symbol_within(values, None if axis is None else 0)

    def _is_one_input(self, first: Input, source: Source) -> bool:
        """For a tensor that is found again. An argument may be any tensor at the next call, unless it is trained."""
        if not (source.argument or first.source.argument):
            return True
        is_optimised = any(".param_groups[" in each.label for each in (source, first.source))
        return not self.plan.portable and (is_optimised or isinstance(first.example, torch.nn.Parameter))

    def ask(self, value: Value, attribute: str, problem: str) -> Any:
        """An attribute of an input, such as `requires_grad`, guarded from here on."""
        _, source, example = self.by_value[value]
        answer = getattr(_PLAIN_TENSOR if example is None else example, attribute)
        if value in self.optional:
            path = source.path.apply(lambda x: answer if x is None else getattr(x, attribute))
        else:
            path = source.path.attribute(attribute)
        self.guard(source.step(path), Predicate.IS, answer, problem)
        return answer
