"""The inverse of `patterns.build`: takes a Python value apart into flat graph values, and checks their types.

Python types are exact. A bool is not an int, an int is not a float, and a subclass is another class.
"""

from __future__ import annotations

import collections
import math
import numbers
import operator
import reprlib
import sys
from collections.abc import Callable, Sequence
from types import GetSetDescriptorType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from anabranch.ir import sizes
from anabranch.ir.constants import is_stand_in_for
from anabranch.ir.interface import ndarrays, patterns
from anabranch.ir.interface.arrays import as_bits
from anabranch.ir.interface.nested import all_leaves
from anabranch.ir.interface.patterns import MISSING, Choice, ClassRef, Const, Formatted, Leaf, Object, Pattern, Repeated
from anabranch.ir.types import ListType, ScalarType, TensorType, Type, dims

Matcher: TypeAlias = Callable[[Any, Any], None]  # Takes the value and the row to fill.
Check: TypeAlias = Callable[[Any], Any]  # Gives the graph value for a Python value.


class Mismatch(Exception):
    """A value does not fit its pattern. `place` is a path such as `batch['ids'][0]`."""

    def __init__(self, cause: str, place: str = "") -> None:
        super().__init__()
        self.cause, self.place = cause, place

    def under(self, step: str) -> Mismatch:
        self.place = step + self.place
        return self

    def __str__(self) -> str:
        return f"{self.place} {self.cause}".strip()


def flatten(pattern: Pattern, value: Any, types: Any, row: Any, where: str = "", *, numpy: bool = True) -> None:
    """Fill `row[index]` for each leaf of `pattern`, with None where it is undefined, or raise `Mismatch`.

    Without `numpy`, an array does not pass for a tensor. To match one pattern often, keep its `matcher`.
    """
    try:
        matcher(pattern, types, numpy=numpy)(value, row)
    except Mismatch as mismatch:
        raise mismatch.under(where) from None


def matcher(pattern: Pattern, types: Any, *, numpy: bool = True) -> Matcher:
    """`flatten` for one pattern, with all that does not depend on the value worked out beforehand."""
    return _Compiler(types, numpy).compile(pattern)


def describe(value: Any) -> str:
    if value is MISSING or value is None:
        return "absent" if value is MISSING else "None"
    if type(value) in (bool, int, float, str):
        return f"the {type(value).__name__} {reprlib.repr(value)}"
    return f"of type {type(value).__name__}"


def same(a: Any, b: Any) -> bool:
    """Whether no program can tell two constants apart, other than by identity."""
    if a is b:
        return True
    if type(a) is not type(b) or (hasattr(a, "__array__") and hasattr(a, "__len__")):
        return False
    if isinstance(a, float):
        return (a == b and math.copysign(1, a) == math.copysign(1, b)) or (a != a and b != b)
    if isinstance(a, complex):
        return same(a.real, b.real) and same(a.imag, b.imag)
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, (range, frozenset, numbers.Number)) and not isinstance(a, int):
        return repr(a) == repr(b) and (bool(a == b) or a != a)  # Such as 1 and 1.0 in a set, or NumPy's two zeros.
    try:
        return bool(a == b)
    except (RuntimeError, ValueError, TypeError):  # Objects that compare the tensors inside them.
        return False


def _tensor_check(type_: TensorType, numpy: bool) -> Check:
    rank, device, name = type_.rank, type_.device, type_.dtype.value
    fixed = [(axis, dim) for axis, dim in enumerate(type_.shape) if type(dim) is int]
    on_cpu = device == "cpu"
    accepted: set[Any] = set()

    def check(value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and (type(value) is torch.Tensor or isinstance(value, torch.nn.Parameter)):
            if value.layout is not torch.strided or value.is_nested:
                raise Mismatch("is not a dense tensor")
            if not (value.is_cpu if on_cpu else str(value.device) == device):
                raise Mismatch(f"is on {value.device}, not on {device}")
        elif numpy and (type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)):
            value = np.asarray(value)
            if not on_cpu:
                raise Mismatch(f"is an array, not a tensor on {device}")
            if name == "bfloat16":  # NumPy lacks it, but for the dtype of that name which ml_dtypes adds.
                if value.dtype.name not in ("float32", name):
                    raise Mismatch(f"has dtype {value.dtype}, not {name} or float32")
                value = as_bits(value.astype(np.float32, copy=False))
                accepted.add(value.dtype)
        else:
            raise Mismatch(f"is {describe(value)}, not a tensor")
        dtype, shape = value.dtype, value.shape
        if dtype not in accepted:
            if (found := str(dtype).removeprefix("torch.")) != name:
                raise Mismatch(f"has dtype {found}, not {name}")
            accepted.add(dtype)
        if len(shape) != rank:
            raise Mismatch(f"has rank {len(shape)} (shape {list(shape)}), not rank {rank}")
        for axis, size in fixed:
            if shape[axis] != size:
                raise Mismatch(f"has size {shape[axis]} in dimension {axis}, not {size}")
        return value

    return check


def _scalar_check(type_: ScalarType) -> Check:
    kind, fixed = type_.kind, type_.value if type(type_.value) is int else None

    def check(value: Any) -> Any:
        if type(value) is not kind:
            # The graph has the promotions and the `isinstance` answers of a float built in.
            hint = f" (write {value}.0)" if kind is float and type(value) is int and abs(value) < 2**53 else ""
            raise Mismatch(f"is {describe(value)}, not {'an' if kind is int else 'a'} {kind.__name__}{hint}")
        if fixed is not None and value != fixed:
            raise Mismatch(f"is {value}, not {fixed}")
        return value

    return check


def _each(visit: Callable[[Any], Any], value: Any) -> list[Any]:
    if type(value) is not list:
        raise Mismatch(f"is {describe(value)}, not a list")
    found: list[Any] = []
    try:
        for item in value:
            found.append(visit(item))
    except Mismatch as mismatch:
        raise mismatch.under(f"[{len(found)}]") from None
    return found


def _in_bulk(match: Matcher, place: int) -> Matcher:
    """For a list of CPU tensors of any sizes. Tensors like those that `match` has accepted need no Python each."""
    traits = operator.attrgetter("dtype", "ndim", "is_cpu", "layout", "is_nested")
    classes: set[type] = set()
    accepted: set[Any] = set()

    def bulk(value: Any, row: Any) -> None:
        if type(value) is list:
            row[place] = items = value.copy()
            if classes.issuperset(map(type, items)) and accepted.issuperset(map(traits, items)):
                return
        match(value, row)
        tensors = [x for x in row[place] if not isinstance(x, np.ndarray)]
        accepted.update(map(traits, tensors))
        classes.update(map(type, tensors))

    return bulk


def _numbers_in_bulk(match: Matcher, place: int, kind: type) -> Matcher:
    """For a list of numbers of any values, which need no Python each. `match` says what is wrong with another."""

    def bulk(value: Any, row: Any) -> None:
        if type(value) is list:
            row[place] = items = value.copy()
            if operator.countOf(map(type, items), kind) == len(items):
                return
        match(value, row)

    return bulk


def type_check(type_: Type, numpy: bool = True) -> Check:
    if isinstance(type_, ListType):
        item = type_check(type_.item, numpy)
        return lambda value: _each(item, value)
    return _tensor_check(type_, numpy) if isinstance(type_, TensorType) else _scalar_check(type_)


def _is_instance(value: Any, ref: ClassRef) -> bool:
    cls = type(value)
    if ref.real is not None:
        return cls is ref.real
    # The class itself is not at hand, and may not be for the caller either: its plain base stands for it.
    base = ref.base_class
    plain = SimpleNamespace if base is object else base
    return (cls.__name__ == ref.name and isinstance(value, base)) or cls is plain


def _attribute(value: Any, name: str) -> Any:
    """An instance attribute, read without running any code of the class."""
    slot = getattr(type(value), name, None)
    if isinstance(slot, (MemberDescriptorType, GetSetDescriptorType)):
        try:
            return slot.__get__(value)
        except AttributeError:
            return MISSING
    return _namespace(value).get(name, MISSING)


def _namespace(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _items(value: Any, base: Any) -> Sequence[Any]:
    if type(value) is tuple or type(value) is list:
        return value
    if base in (slice, range):
        return value.start, value.stop, value.step
    if issubclass(base, BaseException):
        return value.args
    return () if base is object else list(base.items(value) if issubclass(base, dict) else base.__iter__(value))


def _never(value: Any, row: Any) -> None:
    raise Mismatch("cannot be taken apart into the values that it was formatted from")


class _Compiler:
    def __init__(self, types: Any, numpy: bool) -> None:
        self.types, self.numpy = types, numpy
        self.filled: set[int] = set()  # A leaf that comes again must be the same object again.

    def compile(self, pattern: Pattern) -> Matcher:
        match pattern:
            case Leaf(index):
                return self.leaf(index)
            case Const(value):
                return self.const(value)
            case Choice():
                return self.choice(pattern)
            case Repeated(item):
                return self.repeated(item)
            case Object(cls, (item,)) if cls.base in ndarrays.BASES:
                return self.array(cls, item)
            case Object(cls, items) if cls == patterns.BOUND_METHOD:
                return self.method(items)
            case Object():
                return self.object(pattern)
            case Formatted(Repeated(Formatted(Leaf(index), "", "c")), "j", ""):
                return self.code_points(index)
        return _never

    def code_points(self, index: int) -> Matcher:
        self.filled.add(index)

        def match(value: Any, row: Any) -> None:
            if type(value) is not str:
                raise Mismatch(f"is {describe(value)}, not a string")
            row[index] = list(map(ord, value))

        return match

    def leaf(self, index: int) -> Matcher:
        check = type_check(self.types[index], self.numpy)

        def fill(value: Any, row: Any) -> None:
            row[index] = check(value)

        def again(value: Any, row: Any) -> None:
            if not same(check(value), row[index]):
                raise Mismatch("is no longer the same object as another value")

        seen = index in self.filled
        self.filled.add(index)
        return again if seen else fill

    def const(self, wanted: Any) -> Matcher:
        def match(value: Any, row: Any) -> None:
            if wanted is not patterns.ANY and not same(value, wanted) and not is_stand_in_for(wanted, value):
                shown = describe(wanted) if type(wanted) is not type(value) else reprlib.repr(wanted)
                raise Mismatch(f"is {describe(value)}, not {shown} as at capture")

        return match

    def choice(self, pattern: Choice) -> Matcher:
        tag, before = pattern.tag, self.filled
        own = [place for place in patterns.leaves(pattern) if place not in before]
        options = []
        for option in pattern.options:
            self.filled = before | {tag}
            options.append(self.compile(option))
        self.filled = before | set(own)

        def match(value: Any, row: Any) -> None:
            failures = []
            decided = row[tag] if tag in before else None
            for number in range(len(options)) if decided is None else [decided]:
                for place in own:
                    row[place] = None
                row[tag] = number
                try:
                    return options[number](value, row)
                except Mismatch as mismatch:
                    failures.append(f"it{mismatch.place} {mismatch.cause}")
            raise Mismatch(f"has none of the forms that were captured: {'; '.join(failures)}")

        return match

    def repeated(self, item: Pattern) -> Matcher:
        places = patterns.leaves(item)
        inner = matcher(item, {place: self.types[place].item for place in places}, numpy=self.numpy)
        self.filled.update(places)

        def entry(value: Any) -> dict[int, Any]:
            found: dict[int, Any] = {}
            inner(value, found)
            return found

        def match(value: Any, row: Any) -> None:
            entries = _each(entry, value)
            for place in places:
                row[place] = [found[place] for found in entries]

        only = self.types[places[0]].item if isinstance(item, Leaf) else None
        if isinstance(only, ScalarType) and type(only.value) is not int:
            return _numbers_in_bulk(match, places[0], only.kind)
        is_open = isinstance(only, TensorType) and not any(type(dim) is int for dim in only.shape)
        return _in_bulk(match, places[0]) if is_open and only.device == "cpu" else match  # type: ignore[union-attr]

    def array(self, ref: ClassRef, item: Pattern) -> Matcher:
        contents = self.compile(item)

        def match(value: Any, row: Any) -> None:
            if not _is_instance(value, ref):
                raise Mismatch(f"is {describe(value)}, not of type {ref.name}")
            if not self.numpy and not ndarrays.can_share(value):
                raise Mismatch("is an array that a tensor cannot stand for")
            contents(value if self.numpy else ndarrays.to_tensor(value), row)

        return match

    def method(self, parts: Sequence[Pattern]) -> Matcher:
        contents = self.items(parts)

        def match(value: Any, row: Any) -> None:
            if type(value) is not MethodType:
                raise Mismatch(f"is {describe(value)}, not a method")
            contents((value.__func__, value.__self__), row)

        return match

    def object(self, pattern: Object) -> Matcher:
        ref, base = pattern.cls, pattern.cls.base_class
        contents = self.entries(pattern.items) if issubclass(base, dict) else self.items(pattern.items)
        attributes = [(name, self.compile(value)) for name, value in pattern.attributes]
        names = {name for name, _ in attributes}
        has_one_list = base is collections.deque and "maxlen" in names

        def match(value: Any, row: Any) -> None:
            if not _is_instance(value, ref):
                raise Mismatch(f"is {describe(value)}, not of type {ref.name}")
            contents([_items(value, base)] if has_one_list else _items(value, base), row)
            for name, attribute in attributes:
                try:
                    attribute(_attribute(value, name), row)
                except Mismatch as mismatch:
                    raise mismatch.under(f".{name}") from None
            if not names.issuperset(_namespace(value)):
                raise Mismatch(f"has the new attribute {min(_namespace(value).keys() - names)!r}")

        return match

    def items(self, items: Sequence[Pattern]) -> Matcher:
        matchers = [self.compile(item) for item in items]

        def match(values: Sequence[Any], row: Any) -> None:
            if len(values) != len(matchers):
                raise Mismatch(f"has {len(values)} items, not {len(matchers)}")
            for place, item in enumerate(matchers):
                try:
                    item(values[place], row)
                except Mismatch as mismatch:
                    raise mismatch.under(f"[{place}]") from None

        return match

    def entries(self, items: Sequence[Pattern]) -> Matcher:
        """Keys come in the pattern's order, since a program can see the order of a dict."""
        matchers = [self.compile(item) for item in items]
        keys = [key.value if isinstance(key, Const) else MISSING for key in items[::2]]

        def match(pairs: Sequence[tuple[Any, Any]], row: Any) -> None:
            left = collections.deque(pairs)
            for wanted, match_key, match_value in zip(keys, matchers[::2], matchers[1::2], strict=True):
                present = bool(left) and (wanted is MISSING or same(left[0][0], wanted))
                key, value = left.popleft() if present else (wanted, MISSING)
                try:
                    match_key(key, row)
                    match_value(value, row)
                except Mismatch as mismatch:
                    if not present:
                        raise wrong_keys(pairs) from None
                    raise mismatch.under(f"[{key!r}]") from None
            if left:
                raise wrong_keys(pairs)

        def wrong_keys(pairs: Sequence[tuple[Any, Any]]) -> Mismatch:
            return Mismatch(f"has the keys {[key for key, _ in pairs]}, not {keys} in that order")

        return match


def size_check(types: Sequence[Type], names: Sequence[Any]) -> Callable[[Sequence[Any]], None] | None:
    """What `flatten` cannot see in one value: the symbols that inputs share, and their lower bounds.

    Gives a function that raises `Mismatch` for a filled row, or None if the types demand nothing.
    """
    uses = [(place, axis, dim) for place, type_ in enumerate(types) for axis, dim in enumerate(dims(type_))]
    uses = [use for use in uses if isinstance(use[2], sizes.Expr)]
    counts = collections.Counter(symbol for *_, dim in uses for symbol in sizes.symbols(dim))

    def demands(place: int, dim: Any) -> bool:
        free = -math.inf if isinstance(_innermost(types[place]), ScalarType) else 0
        return counts[dim] != 1 or sizes.lower(dim) > free or isinstance(types[place], ListType)

    uses = sorted((use for use in uses if demands(use[0], use[2])), key=lambda use: use[2] not in counts)

    def check(row: Sequence[Any]) -> None:
        known: dict[Any, Any] = {}
        for place, axis, dim in uses:
            for value in (x for x in all_leaves(row[place]) if x is not None):
                size = value if type(value) is int else value.shape[axis]
                wanted = known.setdefault(dim, size) if dim in counts else sizes.substitute(dim, known)
                if (size != wanted and type(wanted) is int) or size < sizes.lower(dim):
                    found = f"is {size}" if type(value) is int else f"has size {size} in dimension {axis}"
                    first = next(names[other] for other, _, symbol in uses if symbol in sizes.symbols(dim))
                    need = f"{wanted} to go with {first}" if size != wanted else f"at least {sizes.lower(dim)}"
                    raise Mismatch(f"{found}, but it must be {need}", str(names[place]))

    return check if uses else None


def _innermost(type_: Type) -> Type:
    return _innermost(type_.item) if isinstance(type_, ListType) else type_


def apply_update(target: Any, new: Any) -> None:
    """Give a list, dict, set, deque or object the contents of `new`, without running any code of its class."""
    if target is new:
        return
    base: Any = next(cls for cls in type(target).__mro__ if cls in patterns.BASES.values())
    if issubclass(base, dict):
        base.clear(target)
        for key, value in _items(new, base):
            base.__setitem__(target, key, value)
    elif base in (list, set, collections.deque):
        base.clear(target)
        (base.update if base is set else base.extend)(target, _items(new, base))
    if type(target).__dictoffset__:
        _namespace(target).clear()
        _namespace(target).update(_namespace(new))
    slots = (slot for cls in type(target).__mro__ if "__slots__" in vars(cls) for slot in vars(cls).values())
    for slot in slots:
        if isinstance(slot, MemberDescriptorType):
            if (value := _attribute(new, slot.__name__)) is not MISSING:
                slot.__set__(target, value)
            elif _attribute(target, slot.__name__) is not MISSING:
                slot.__delete__(target)
