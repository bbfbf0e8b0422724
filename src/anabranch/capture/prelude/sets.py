"""The methods of sets. They take the steps that CPython takes, since the order of the members depends on those.

A set is a list of its members inside the interpreter. It may also have `Slots`. If not, it has a history of its steps.
"""

from __future__ import annotations

from typing import Any

from anabranch.capture.builtins.registry import methods, replaces
from anabranch.capture.interpreter.values import DictView
from anabranch.capture.prelude.iterables import contains, equal

_SETS = (set, frozenset)


def slots_of(members: Any, *others: Any) -> Any:
    """The set's `Slots`, or None. The sets among the `others` get them too, if any needs them."""
    raise RuntimeError("`slots_of` has a meaning only under capture")


def note(members: Any, method: str, *args: Any) -> None:
    """Add a step to the history of a set."""
    raise RuntimeError("`note` has a meaning only under capture")


def known_order(members: Any) -> Any:
    """A tuple of the members of a set without `Slots`, or None."""
    raise RuntimeError("`known_order` has a meaning only under capture")


def _walked(source: Any, result: Any) -> Any:
    """What goes into the result. If its order is not known, neither is the result's."""
    if not isinstance(source, set):
        return source
    slots_of(source, result)
    if (slots := slots_of(source)) is not None:
        order, is_exact = slots.in_order(source), slots.is_exact
    elif (order := known_order(source)) is None:
        order, is_exact = list(list.__iter__(source)), len(source) < 2  # type: ignore[arg-type]
    else:
        return order
    if (own := slots_of(result)) is None:
        note(result, "forget")
    else:
        own.is_exact &= is_exact
    return order


def _in_any_order(values: Any) -> Any:
    return list.__iter__(values) if isinstance(values, set) else values  # type: ignore[arg-type]


@replaces(set.__contains__)
def _has(members: Any, value: Any) -> bool:
    if isinstance(value, (list, dict)):
        raise TypeError(f"unhashable type: '{type(value).__name__}'")
    slots = slots_of(members)
    return contains(list.__iter__(members), value) if slots is None else slots.has(members, value)


@replaces(set.add)
def _add(members: Any, value: Any) -> None:
    if (slots := slots_of(members)) is not None:
        slots.add(members, value)
    elif not set.__contains__(members, value):
        list.append(members, value)
        note(members, "add", value)


def _take(members: Any, value: Any) -> bool:
    if (slots := slots_of(members)) is not None:
        return slots.discard(members, value)
    if not set.__contains__(members, value):
        return False
    for position, member in enumerate(list.__iter__(members)):
        if equal(member, value):
            list.pop(members, position)
            break
    note(members, "discard", value)
    return True


@replaces(set.discard)
def _discard(members: Any, value: Any) -> None:
    _take(members, value)


@replaces(set.remove)
def _remove(members: Any, value: Any) -> None:
    if not _take(members, value):
        raise KeyError(value)


@replaces(set.pop)
def _pop(members: Any) -> Any:
    if not members:
        raise KeyError("pop from an empty set")
    if (slots := slots_of(members)) is not None:
        return slots.pop(members)
    return pop_known(members)


def pop_known(members: Any) -> Any:
    raise RuntimeError("`pop_known` has a meaning only under capture")


@replaces(set.clear)
def _clear(members: Any) -> None:
    if (slots := slots_of(members)) is not None:
        return slots.clear(members)
    list.clear(members)
    note(members, "clear")


def _merge(members: Any, values: Any) -> None:
    slots, is_set = slots_of(members, values), isinstance(values, _SETS)
    if slots is None and (is_set or type(values) is dict):
        note(members, "update", values)
    elif is_set or type(values) is dict:
        if is_set and not values:
            return
        slots.reserve(len(values))
        theirs = slots_of(values) if isinstance(values, set) else None
        if theirs is not None and slots.fits(theirs):
            return slots.copy(members, theirs, values)
        slots.is_exact &= theirs is not None or not is_set or len(values) < 2
    for value in _walked(values, members):
        _add(members, value)


@replaces(set.update)
def _update(members: Any, *iterables: Any) -> None:
    for values in iterables:
        if values is not members:
            _merge(members, values)


@replaces(set.__init__)
def _set(members: Any, values: Any = ()) -> None:
    if members:
        _clear(members)
    _merge(members, values)


@replaces(set.union, set.copy)
def _union(members: Any, *iterables: Any) -> set[Any]:
    result = set(members)
    _update(result, *[values for values in iterables if values is not members])
    return result


def _common(members: Any, values: Any) -> set[Any]:
    if values is members:
        return set(members)
    result: set[Any] = set()
    if isinstance(values, _SETS) and len(values) > len(members):
        members, values = values, members
    for value in _walked(values, result):
        if value in members:
            _add(result, value)
    return result


@replaces(set.intersection)
def _intersection(members: Any, *iterables: Any) -> set[Any]:
    for values in iterables or (members,):
        members = _common(members, values)
    return members


@replaces(set.intersection_update)
def _intersect(members: Any, *iterables: Any) -> None:
    result = _intersection(members, *iterables)
    if (slots := slots_of(members, result)) is not None:
        return slots.copy(members, slots_of(result), result)
    list.clear(members)
    list.extend(members, list.__iter__(result))  # type: ignore[arg-type]
    note(members, "become", result)


@replaces(set.difference_update)
def _subtract(members: Any, *iterables: Any) -> None:
    for values in iterables:
        if values is members:
            _clear(members)
            continue
        for value in _in_any_order(values):
            _take(members, value)
        if (slots := slots_of(members)) is None:
            note(members, "difference_update", ())
        else:
            slots.tidy()


@replaces(set.difference)
def _difference(members: Any, values: Any = None, *more: Any) -> set[Any]:
    result: set[Any] = set()
    if (isinstance(values, _SETS) or type(values) is dict) and len(members) >> 2 <= len(values):
        for value in _walked(members, result):
            if value not in values:
                _add(result, value)
    else:
        _merge(result, members)
        _subtract(result, *([] if values is None else [values]))
    _subtract(result, *more)
    return result


@replaces(set.symmetric_difference_update)
def _toggle(members: Any, values: Any) -> None:
    if values is members:
        return _clear(members)
    for value in _walked(values if isinstance(values, _SETS) or type(values) is dict else set(values), members):
        if not _take(members, value):
            _add(members, value)


@replaces(set.symmetric_difference)
def _symmetric_difference(members: Any, values: Any) -> set[Any]:
    result = set(values)
    _toggle(result, members)
    return result


def _searchable(values: Any) -> Any:
    return values if isinstance(values, (*_SETS, DictView)) else set(values)


@replaces(set.issubset, DictView.__le__)
def _is_subset(members: Any, values: Any) -> bool:
    values = _searchable(values)
    return all(value in values for value in _in_any_order(members))


@replaces(set.issuperset, DictView.__ge__)
def _is_superset(members: Any, values: Any) -> bool:
    return all(value in members for value in _in_any_order(values))


@replaces(set.isdisjoint, DictView.isdisjoint)
def _is_disjoint(members: Any, values: Any) -> bool:
    return not any(value in members for value in _in_any_order(values))


def _operator(name: str, function: Any, is_in_place: bool = False, *classes: type) -> None:
    """Unlike the methods, the operators take only sets."""

    @replaces(*methods(f"__{name}__", set, *classes))
    def operate(members: Any, other: Any) -> Any:
        if not isinstance(other, _SETS) and (name not in _COMPARISONS or not isinstance(other, DictView)):
            return NotImplemented
        result = function(members, other)
        return members if is_in_place else result


_COMPARISONS = ("eq", "lt", "gt", "le", "ge")
_operator("eq", lambda a, b: len(a) == len(b) and _is_subset(a, b), False, DictView)
_operator("lt", lambda a, b: len(a) < len(b) and _is_subset(a, b), False, DictView)
_operator("gt", lambda a, b: len(a) > len(b) and _is_superset(a, b), False, DictView)
_operator("le", _is_subset)
_operator("ge", _is_superset)
for _name, _function, _change in (
    ("or", _union, _update),
    ("and", _common, _intersect),
    ("sub", _difference, _subtract),
    ("xor", _symmetric_difference, _toggle),
):
    _operator(_name, _function)
    _operator(f"i{_name}", _change, True)
    _operator(f"r{_name}", lambda members, frozen, function=_function: frozenset(function(frozen, members)))


# Views of dicts


def as_set(view: Any) -> set[Any]:
    """The set that an operator of views starts from."""
    raise RuntimeError("`as_set` has a meaning only under capture")


def _view_operator(name: str, change: Any) -> None:
    def operate(first: Any, second: Any) -> set[Any]:
        result = as_set(first)
        change(result, second)
        return result

    replaces(getattr(DictView, f"__{name}__"))(operate)
    replaces(getattr(DictView, f"__r{name}__"))(lambda view, other: operate(other, view))


_view_operator("or", _update)
_view_operator("sub", _subtract)
_view_operator("xor", _toggle)


@replaces(DictView.__and__, DictView.__rand__)
def _in_both(view: Any, other: Any) -> set[Any]:
    if type(other) is set and len(view) <= len(other):
        return _common(other, view)
    if isinstance(other, DictView) and len(other) > len(view):
        view, other = other, view
    result: set[Any] = set()
    for value in _walked(other, result):
        if value in view:
            _add(result, value)
    return result
