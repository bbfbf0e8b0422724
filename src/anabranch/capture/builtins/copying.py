"""Shallow copies of objects whose classes have no say in how they are copied. `prelude.copying` does the rest."""

from __future__ import annotations

import collections
import copy
import copyreg
import functools
import types
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch.capture.builtins import dicts, lists, tables
from anabranch.capture.builtins.registry import DECLINED, builtin, inspects, methods
from anabranch.capture.flow import abstract, copies
from anabranch.capture.interpreter import attributes, calls
from anabranch.capture.interpreter.heap import Moment
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    CONTAINERS,
    ITEMS,
    MISSING,
    Attributes,
    Closure,
    Entity,
    Marker,
    Order,
    Record,
    Rows,
    Stamp,
    View,
    class_of,
    is_tensor,
    options_of,
)
from anabranch.capture.prelude import copying as prelude
from anabranch.capture.pytorch.identity import written_values
from anabranch.capture.world.outside import Source
from anabranch.guards import Path, Predicate
from anabranch.ir import TensorType, Value

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_PROTOCOL = "__reduce_ex__ __reduce__ __getstate__ __setstate__ __getnewargs__ __getnewargs_ex__ __new__".split()
_FILLING = "__init__ __iter__ __setitem__ items append".split()  # By these a container is read and built again.
_AS_BY_DEFAULT = (torch.nn.Module.__getstate__, torch.nn.Module.__setstate__)
_EXACT = (list, dict, collections.OrderedDict, collections.deque, collections.defaultdict)
_HELD_TWICE = "a list of run-time length is copied deeply, and its items may have other names"
inspects(prelude.slot_names)


@builtin(prelude.is_atomic)
def _may_be_atomic(m: Machine, value: Any) -> Any:
    return m.satisfies(value, _is_atomic)


def _is_atomic(value: Any) -> bool:
    if is_tensor(value) or class_of(value) in (dict, np.ndarray, types.MethodType):
        return False
    return isinstance(value, (Value, Record, Closure)) or prelude.is_atomic(value)


@builtin(prelude.reducer)
def _reducer(m: Machine, value: Any) -> Any:
    if m.heap.is_fresh(cls := class_of(m.concrete(value))):
        return None
    found = m.heap.read(copyreg.dispatch_table, (cls,))
    return None if found is MISSING else found


@builtin(prelude.is_plain)
def _is_plain(m: Machine, value: Any) -> bool:
    cls = class_of(m.concrete(value))
    if _reducer(m, value) is not None:
        return False
    names = [*_PROTOCOL, *(_FILLING if issubclass(cls, CONTAINERS) else ())]
    found = (attributes.lookup(m, cls, name) for name in names)
    return all(x in _AS_BY_DEFAULT for x in found if isinstance(x, (types.FunctionType, Closure, staticmethod)))


def _is_tensor(part: abstract.AbstractValue) -> bool:
    return isinstance(part, abstract.Leaf) and isinstance(part.type, TensorType)


def _may_hold_a_tensor(m: Machine, value: Any) -> bool:
    return any(map(_is_tensor, abstract.walk(m.describer(Moment(0, 0))(value))))


@builtin(prelude.named_in_rows)
def _named_in_rows(m: Machine, value: Any, memo: Any) -> tuple[Any, ...] | None:
    if type(rows := lists.contents(m, m.concrete(value))) is not Rows:
        return None
    parts = list(abstract.walk(rows.item))
    if any(map(_is_tensor, parts)):  # Some may be one tensor, or views of one.
        raise Refusal("the tensors in a list of run-time length are copied deeply", "`clone` each of them")
    constants = (part.value for part in parts if isinstance(part, abstract.Same))
    named = [x for x in constants if not (_is_atomic(x) or isinstance(x, (Marker, Order, Stamp)))]
    # The tensors of an object are undefined in a run that has not made it.
    if any(map(abstract.pool_of, parts)) or any(_may_hold_a_tensor(m, x) for x in named):
        return None
    if doubled := copies.classes_in(rows.item) & m.doubled.keys():
        m.pools.request(part.model for part in parts if type(part) is abstract.Parts and type(part.model) in doubled)
        raise Refusal(_HELD_TWICE, "copy its items one by one")
    return tuple(named) if tables.table_of(m, m.concrete(memo)) is None else None  # With run-time keys, it serves all.


@builtin(prelude.require_one_name_for_rows)
def _require_one_name_for_rows(m: Machine, value: Any, has_memo: bool) -> None:
    if sum(each.function is m.activations[-1].function for each in m.activations) > 1:
        return  # The outermost call has seen it.
    stand_ins: dict[int, Any] = {}

    def opens(part: Any) -> bool:
        if copies.is_copy(m, part):
            stand_ins[id(part)] = part
        return m.heap.is_fresh(part) and id(part) not in stand_ins

    describer = abstract.Describer(m.heap, m.refine, opens)
    describer.count([value])
    contents = (x for key in describer.references for _, x in options_of(m.refine(m.heap.get((key, ITEMS)))))
    items = [x.item for x in contents if type(x) is Rows and copies.classes_in(x.item)]
    if (stand_ins or has_memo) and len(stand_ins) + len(items) + has_memo > 1:
        models = (part.model for item in items for part in abstract.walk(item) if type(part) is abstract.Parts)
        m.pools.request([*stand_ins.values(), *(model for model in models if model is not None)])
        raise Refusal(_HELD_TWICE, "copy its items one by one")


def _with_contents(m: Machine, value: Any) -> Any:
    """A new object of the same class, with the items but without the attributes."""
    if type(value) is Attributes:
        return calls.call(m, dict, (value,))
    made = calls.allocate(m, type(value))
    if isinstance(value, dict) and any(tables.table_of(m, x) is not None for x in (value, made)):
        calls.call(m, dict.update, (made, View(value, label="items")))
    elif isinstance(value, dict):
        for key, part in dicts.entries(m, value).items():
            dicts.store(m, made, key, part)
    elif isinstance(value, set):
        calls.call(m, set.update, (made, value))
    elif isinstance(value, (list, collections.deque)):
        items = value if type(value) is list else m.heap.new(list, {ITEMS: lists.contents(m, value)})
        calls.call(m, list.extend, (made, items))
    if isinstance(value, (collections.deque, collections.defaultdict)):
        name = "default_factory" if isinstance(value, dict) else "maxlen"
        m.heap.write(made, name, attributes.get(m, value, name))
    return made


@builtin(*methods("copy", *_EXACT), *methods("__copy__", *_EXACT))
def _copy_method(m: Machine, value: Any) -> Any:
    return _with_contents(m, value) if class_of(value := m.concrete(value)) in _EXACT else DECLINED


@builtin(prelude.shallow)
def _shallow(m: Machine, value: Any) -> Any:
    made = _with_contents(m, value := m.concrete(value))
    if type(value) is not Attributes:
        slots = {name: m.heap.read(value, name) for name in prelude.slot_names(type(value))}
        for name, part in (dicts.entries(m, Attributes(value)) | slots).items():
            if part is not MISSING:
                dicts.store(m, Attributes(made), name, part)
    return made


@builtin(copy.copy)
def _copy(m: Machine, value: Any) -> Any:
    value = m.concrete(value)
    if _is_atomic(value) or isinstance(value, (Entity, tuple, slice)) or class_of(value) is types.MethodType:
        return value
    return _shallow(m, value) if class_of(value) in _EXACT else DECLINED


@builtin(prelude.copy_of_root)
def _copy_of_root(m: Machine, root: Any) -> Value:
    made = calls.method(m, calls.method(m, root := m.concrete(root), "detach"), "clone")
    if root in m.outside.by_value:
        m.copied_inputs.append((root, made))
    return made


def _span(x: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


def _are_apart(written: list[int], tensors: tuple[Any, ...]) -> bool:
    """Whether those at these places overlap no other."""
    dense = {at: x for at, x in enumerate(tensors) if isinstance(x, torch.Tensor) and x.numel() and not x.is_meta}
    spans = sorted((*_span(x), at in written) for at, x in dense.items())
    end = written_end = 0
    for start, stop, is_written in spans:
        if start < (end if is_written else written_end):
            return False
        end, written_end = max(end, stop), max(written_end, stop if is_written else 0)
    return True


def require_inputs_apart(m: Machine) -> None:
    """Once the graph is whole. Eager's deep copies of views of one tensor share memory, and the graph's do not."""
    inputs = {x: m.outside.by_value[x] for x, _ in m.copied_inputs}
    written = written_values(m.module) if len(inputs) > 1 else set()
    if not (sources := {x for x, made in m.copied_inputs if made in written}):
        return
    test = functools.partial(_are_apart, [at for at, x in enumerate(inputs) if x in sources])
    if not test(tuple(given.example for given in inputs.values())):
        raise Refusal("tensors that share memory are copied deeply, and a copy is written", "`clone` them instead")
    together = Path.tuple_of([given.source.path for given in inputs.values()])
    label = next(iter(inputs.values())).source.label
    m.outside.guard(Source(together.apply(test), label), Predicate.IS, True, "or a tensor beside it now overlaps")
