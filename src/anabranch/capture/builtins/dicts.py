"""Dicts whose keys are known at capture time. An entry is a slot, so only the entries that are read are guarded."""

from __future__ import annotations

import ast
import collections
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch.capture import intrinsics
from anabranch.capture.arrays import held
from anabranch.capture.builtins import lists, lookups, numbers, strings, tables
from anabranch.capture.builtins.registry import DECLINED, builtin, methods
from anabranch.capture.flow import copies, iteration, mutation, pinning
from anabranch.capture.interpreter import attributes, calls, constants, operators, variables
from anabranch.capture.interpreter.heap import PROXIED
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    CONTAINERS,
    KEYS,
    MISSING,
    ORDER,
    Attributes,
    DictView,
    Entity,
    OpenTuple,
    Order,
    Record,
    Text,
    View,
    class_of,
    is_number,
    options_of,
    put_together,
    without,
)
from anabranch.capture.plan import site_of
from anabranch.capture.pytorch import hooks, identity
from anabranch.guards import Predicate
from anabranch.ir import Value, ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

BOTH = (dict, collections.OrderedDict)
_NO_KEY = object()


def new(m: Machine, items: dict[Any, Any], label: Any = None) -> Any:
    return m.heap.new(dict, {ORDER: Order(tuple(items)), **{(key,): value for key, value in items.items()}}, label)


def hashable(m: Machine, key: Any) -> Any:
    key = m.concrete(key)
    if type(key) is str:
        return key
    if type(key) is OpenTuple:
        key = lists.static_items(m, key)
    if isinstance(key, tuple):
        parts = [hashable(m, part) for part in key]
        if class_of(key) is torch.Size:
            return torch.Size(parts)
        return put_together(type(key), parts) if hasattr(key, "_fields") else tuple(parts)
    if isinstance(key, Record):
        raise Refusal("the key of a dict or a set is made at run time", "use constant keys, or a list")
    if type(key) is Value:
        return m.pin(key) if key.is_scalar else m.identities.canonical(key)
    if type(key).__hash__ is None:
        m.throw(TypeError, f"unhashable type: '{type(key).__name__}'")
    if m.heap.is_fresh(key) and _has_own_hash(key):
        raise Refusal(f"a `{type(key).__name__}` with its own `__hash__` is a key", "use a tuple of its fields")
    copies.require_original(m, key)
    if m.heap.row(key):
        raise Refusal(f"a `{type(key).__name__}` that is made at run time is a key of this dict", "make a new dict")
    m.outside.identify(key)
    return key


def _has_own_hash(key: Any) -> bool:
    return type(key).__hash__ not in (object.__hash__, None)


def has_many_values(m: Machine, key: Any) -> bool:
    key = m.concrete(key)
    if held.is_scalar(key):
        return True
    if isinstance(key, tuple):
        return any(has_many_values(m, part) for part in key)
    if m.heap.is_fresh(key) and not isinstance(key, (*CONTAINERS, type, Entity)):
        is_one_of_many = m.heap.row(key) or copies.is_copy(m, key) or (m.loops and m.is_transient(key))
        return bool(is_one_of_many) or _has_own_hash(key)
    return type(key) in (Text, OpenTuple) or (type(key) is Value and key.is_scalar and not pinning.has_few_values(key))


def _is_spelt(m: Machine, key: Text, name: str) -> Any:
    """Whether they are equal. To compare a number is far cheaper than to spell it."""
    if (found := strings.numbered(key)) is None:
        return operators.compare(m, ast.Eq, key, name)
    number, pattern = found
    match = pattern.fullmatch(name)
    return match is not None and -(2**63) <= int(match[1]) < 2**63 and numbers.compare("eq", number, int(match[1]))


def _key(m: Machine, owner: Any, key: Any, adding: bool = False) -> Any:
    """A run-time number or string is compared with each key."""
    key = m.concrete(key)
    is_compared = not (adding or isinstance(key, tuple) or m.heap.is_fresh(key))
    if not is_compared and has_many_values(m, key) and not any(x.can_unroll for x in m.loops):
        tables.needs_table(m, owner)
    if type(key) is Text and not adding:
        names = [other for other in keys(m, owner) if isinstance(other, str)]
        return next((x for x in names if m.decide(_is_spelt(m, key, x))), _NO_KEY)
    if held.is_scalar(key) or (type(key) is Value and key.is_scalar):
        number = held.number(m, key)
        for other in keys(m, owner):
            plain = other.item() if isinstance(other, np.generic) else other
            if is_number(plain) and m.decide(numbers.compare("eq", number, plain)):
                return other
        if not adding:
            return _NO_KEY
    key = hashable(m, key)
    if type(owner) is not Attributes and identity.tensors_in(key):
        among = list(possible_keys(m, owner)) if m.heap.is_fresh(owner) else []
        m.identities.look_up(key := m.identities.as_entered(key, among), among)
    return key


def _slot(m: Machine, owner: Any, key: Any) -> tuple[Any, Any]:
    if type(owner) is Attributes:
        return owner.parts[0], key
    return owner, (key if m.heap.is_fresh(owner) else m.identities.real_key(key),)


def fetch(m: Machine, owner: Any, key: Any) -> Any:
    if key is _NO_KEY or (type(owner) is Attributes and type(key) is not str):
        return MISSING
    return m.heap.read(*_slot(m, owner, key))


def _look_up(m: Machine, owner: Any, key: Any, value_of: Callable[[Any], Any] | None = None) -> Any:
    """The entry, or MISSING."""
    key = m.concrete(key)
    number = held.number(m, key) if held.is_scalar(key) else key
    if type(number) is Value and number.is_scalar and lookups.can_search(number, present := keys(m, owner)):
        value_of = value_of or (lambda other: without(m.refine(fetch(m, owner, other)), MISSING))
        return lookups.search(m, number, present, value_of)
    return fetch(m, owner, _key(m, owner, key))


def _order(m: Machine, owner: Any) -> tuple[Any, ...]:
    return m.concrete(m.heap.read(owner, ORDER)).keys


def store(m: Machine, owner: Any, key: Any, value: Any) -> None:
    """Set an entry or, to MISSING, delete it."""
    target, name = _slot(m, owner, key)
    if (type(owner) is not Attributes or not isinstance(target, CONTAINERS)) and mutation.is_watched(m, owner):
        had = _has(m, m.heap.read(target, name))
        mutation.advance(m, owner, had if value is MISSING else ops.apply("not", had))
    if type(owner) is not Attributes and m.heap.is_fresh(owner):
        order = _order(m, owner)
        if (key in order) == (value is MISSING):
            m.heap.write(
                owner, ORDER, Order(tuple(k for k in order if k != key) if value is MISSING else (*order, key))
            )
    elif not m.heap.is_fresh(target):
        m.key_order.setdefault(id(target), {})[key] = None
        if type(key) is hooks.HookKey:
            return hooks.set_entry(m, target, key, value)
        if identity.tensors_in(name):
            raise Refusal("a tensor that the program computed becomes a key of an outside dict", "use another key")
        was_deleted = m.heap.fields.get(id(target), {}).get(name) is MISSING
        if type(owner) is not Attributes and was_deleted and dict.__contains__(owner, name[0]):
            raise Refusal("an entry of an outside dict is deleted and set again, which would move it", "only assign it")
    m.heap.write(target, name, value)


def attribute_names(m: Machine, owner: Any) -> list[str]:
    """The instance attributes that the object may have."""
    if m.heap.is_fresh(owner):
        return [key for key in m.heap.keys(owner) if type(key) is str]
    if not type(owner).__dictoffset__:
        return [name for cls in type(owner).__mro__ for name in vars(cls).get("__slots__", ())]
    names, space = tuple(object.__getattribute__(owner, "__dict__")), m.outside.namespace(owner)
    m.outside.guard(space.step(space.path.apply(tuple)), Predicate.EQUALS, names, "has other attributes")
    written = () if isinstance(owner, dict) else m.key_order.get(id(owner), ())
    return list(dict.fromkeys([*names, *written, *(["args"] if isinstance(owner, BaseException) else [])]))


def possible_keys(m: Machine, owner: Any) -> list[Any]:
    if type(owner) is Attributes:
        return attribute_names(m, owner.parts[0])
    if m.heap.is_fresh(owner):
        return [key[0] for key in m.heap.keys(owner) if type(key) is tuple]
    present = map(m.identities.adopt_key, m.heap.read(owner, KEYS).keys)
    return list(dict.fromkeys([*present, *m.key_order.get(id(owner), ())]))


def _has(m: Machine, value: Any) -> Any:
    absent = [guard for guard, option in options_of(m.refine(value)) if option is MISSING]
    return ops.apply("not", absent[0]) if absent else True


def keys(m: Machine, owner: Any) -> list[Any]:
    tables.require_none(m, owner)
    if type(owner) is not Attributes and m.heap.is_fresh(owner):
        return list(_order(m, owner))
    target = _slot(m, owner, None)[0]
    changed = m.key_order.get(id(target), ())

    def exists(key: Any) -> bool:
        slot = id(target), _slot(m, owner, key)[1]
        untouched = not m.heap.is_fresh(target) and key not in changed and slot not in m.plan.state
        return untouched or m.decide(_has(m, fetch(m, owner, key)))

    return [key for key in possible_keys(m, owner) if exists(key)]


def entries(m: Machine, owner: Any) -> dict[Any, Any]:
    return {key: without(m.refine(fetch(m, owner, key)), MISSING) for key in keys(m, owner)}


def with_entries(m: Machine, mapping: Any, use: Callable[[dict[Any, Any]], Any]) -> Any:
    """`use` of a real dict with the entries of any mapping."""

    def read() -> Any:
        found = m.concrete(mapping)
        found = entries(m, found if class_of(found) is dict else m.concrete(calls.call(m, dict, (found,))))
        return _Named(*found.values(), label=tuple(found))

    return m.each(m.operation(read), lambda found: use(dict(zip(found.label, found.parts, strict=True))))


class _Named(Record):
    """Label: keys. Parts: their values."""


@builtin(dict.__getitem__)
def _get_item(m: Machine, owner: Any, key: Any) -> Any:
    key = m.concrete(key)
    if (table := tables.table_of(m, owner)) is not None:
        return calls.method(m, table, "item", owner, key)

    def missing() -> Any:
        if attributes.lookup(m, class_of(owner), "__missing__") is MISSING:
            m.throw(KeyError, key)
        return operators.special(m, owner, "__missing__", key)

    return variables.present(m, _look_up(m, owner, key), missing)


@builtin(intrinsics.default_of)
def _default_of(m: Machine, owner: Any) -> Any:
    owner = m.concrete(owner)
    factory, here = m.concrete(attributes.get(m, owner, "default_factory")), (m.location, m.calling)
    if isinstance(factory, type) and (maker := m.heap.makers.get(id(owner))):
        m.location, m.calling = m.first_defaults.setdefault(site_of(maker[0]), here)
    try:
        return calls.call(m, factory)
    finally:
        m.location, m.calling = here


@builtin(dict.get)
@tables.or_method("get")
def _get(m: Machine, owner: Any, key: Any, default: Any = None) -> Any:
    return variables.present(m, _look_up(m, owner, key), lambda: default)


@builtin(dict.__contains__)
@tables.or_method("contains")
def _contains(m: Machine, owner: Any, key: Any) -> Any:
    return _has(m, _look_up(m, owner, key, lambda other: True))


@builtin(*methods("__setitem__", *BOTH))
@tables.or_method("set")
def _set_item(m: Machine, owner: Any, key: Any, value: Any) -> None:
    store(m, owner, _key(m, owner, key, adding=True), value)


@builtin(*methods("pop", *BOTH))
@tables.or_method("pop")
def _pop(m: Machine, owner: Any, key: Any, default: Any = MISSING) -> Any:
    found = _key(m, owner, key)
    value = fetch(m, owner, found)
    if not m.decide(_has(m, value)):
        return m.throw(KeyError, key) if default is MISSING else default
    store(m, owner, found, MISSING)
    return m.refine(value)


@builtin(*methods("__delitem__", *BOTH))
@tables.or_method("delete")
def _delete(m: Machine, owner: Any, key: Any) -> None:
    _pop(m, owner, key)


@builtin(dict.__len__)
@tables.or_method("length")
def _length(m: Machine, owner: Any) -> Any:
    return len(keys(m, owner))


def _view(m: Machine, owner: Any, kind: str) -> View:
    if not issubclass(cls := class_of(owner := m.concrete(owner)), dict):
        m.throw(TypeError, f"descriptor '{kind}' for 'dict' objects doesn't apply to a '{cls.__name__}' object")
    return View(owner, label=kind)


for _kind in ("keys", "values", "items"):
    builtin(*methods(_kind, *BOTH))(lambda m, owner, kind=_kind: _view(m, owner, kind))
builtin(DictView.__len__)(lambda m, view: _length(m, m.concrete(view.parts[0])))


@builtin(DictView.__eq__)
def _views_equal(m: Machine, view: View, other: Any) -> Any:
    """The values of a dict are no set: they equal only themselves."""
    other = m.concrete(other)
    has_values = any(type(each) is View and each.label == "values" for each in (view, other))
    return view is other if has_values else DECLINED


@builtin(DictView.__contains__)
def _view_contains(m: Machine, view: View, value: Any) -> Any:
    return _contains(m, m.concrete(view.parts[0]), value) if view.label == "keys" else DECLINED


@builtin(*methods("update", *BOTH), *methods("__init__", *BOTH))
def _update(m: Machine, owner: Any, other: Any = (), /, **named: Any) -> Any:
    other = m.concrete(other)
    if class_of(owner) is not dict or not (class_of(other) is dict or (type(other) is tuple and not other)):
        return DECLINED
    if any(tables.table_of(m, x) is not None for x in (owner, other)):
        return DECLINED
    for key, value in ((entries(m, other) if other != () else {}) | named).items():
        store(m, owner, key, value)
    return None


@builtin(dict)
def _dict(m: Machine, /, *args: Any, **named: Any) -> Any:
    made = tables.begin(m, new(m, {}, m.calling))
    calls.call(m, dict.update, (made, *args), named)
    return made


@builtin(types.MappingProxyType)
def _proxy(m: Machine, mapping: Any) -> Any:
    m.heap.freeze(m.concrete(mapping), PROXIED)
    return types.MappingProxyType(constants.known(m, mapping, "the contents of a read-only mapping"))


@builtin(DictView.__iter__)
def _iterate(m: Machine, view: View) -> Any:
    owner = m.concrete(view.parts[0])
    if (table := tables.table_of(m, owner)) is None:
        return iteration.over(m, iteration.source_of(m, view))
    return calls.method(m, table, "iterate", view.label, isinstance(owner, collections.OrderedDict))


builtin(*methods("__iter__", *BOTH))(lambda m, owner: _iterate(m, View(owner, label="keys")))
for _base in (tuple, list, collections.deque):
    builtin(_base.__iter__)(lambda m, owner, base=_base: iteration.over(m, iteration.builtin_source(m, owner, base)))
