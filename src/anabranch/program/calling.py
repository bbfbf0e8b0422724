"""From a Python call to the flat inputs of "main", and from its results back to Python."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anabranch.archive import python_signature
from anabranch.errors import InputError
from anabranch.ir import Type
from anabranch.ir.interface import patterns
from anabranch.ir.interface.matching import Mismatch, apply_update, follow, matcher, size_check
from anabranch.ir.interface.signature import Alias, Signature, Update


class Targets(NamedTuple):
    """Objects among the arguments of one call."""

    updated: list[Any]  # One for each update.
    aliases: dict[int, Any]  # By identity.


class Caller:
    def __init__(self, signature: Signature, types: Sequence[Type], names: Sequence[str]) -> None:
        self.signature, self.python = signature, python_signature(signature)
        self.names = [parameter.name for parameter in signature.parameters]
        self.matchers = [matcher(parameter.pattern, types) for parameter in signature.parameters]
        self.input_names, self.updates = names, (*signature.partial_updates, *signature.updates)
        self.check_sizes = size_check(types, names)
        # Whether each argument can be checked alone, and none needs a flag set.
        self.is_simple = not (self.check_sizes or signature.identical or signature.requires_grad)
        plain = all(parameter.kind.startswith("POSITIONAL") for parameter in signature.parameters)
        self.plain_count = len(self.names) if plain else -1  # A call with this many arguments needs no binding.
        self.defaults = [item.default for item in self.python.parameters.values() if item.default is not item.empty]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """A value for each parameter."""
        if not kwargs and 0 < self.plain_count - len(args) <= len(self.defaults):
            return (*args, *self.defaults[len(args) - self.plain_count :])
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"{error}: the parameters are ({', '.join(self.names)})") from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    def flatten(self, values: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        row: list[Any] = [None] * self.signature.arguments
        for name, match, value in zip(self.names, self.matchers, values, strict=True):
            try:
                match(value, row)
            except Mismatch as mismatch:
                raise InputError(f"the argument {mismatch.under(name)}") from None
        row += state
        if self.check_sizes:
            try:
                self.check_sizes(row)
            except Mismatch as mismatch:
                raise InputError(f"the argument {mismatch}") from None
        for first, second, same in self.signature.identical:
            if (row[first] is row[second]) is not same:
                names = " and ".join(self.input_names[place] for place in (first, second))
                raise InputError(f"the arguments {names} must be {'one tensor' if same else 'two'}, as at capture")
        for flag in self.signature.requires_grad:
            if not isinstance(row[flag.input], np.ndarray):
                row[flag.input].requires_grad_(flag.during)
        return row

    def set_last_flags(self, row: Sequence[Any], results: Sequence[Any]) -> None:
        for flag in self.signature.requires_grad:
            if flag.result is not None and not isinstance(row[flag.input], np.ndarray):
                row[flag.input].requires_grad_(results[flag.result])

    def targets(self, values: Sequence[Any]) -> Targets:
        """They are found before any of them changes."""

        def find(place: Update | Alias) -> Any:
            return follow(values[self.names.index(place.parameter)], place.path)

        aliases = {alias.identity: find(alias) for alias in self.signature.aliases}
        updated = list(map(find, self.updates))
        if updated:
            self._require_unshared(values, updated)
        return Targets(updated, aliases)

    def _require_unshared(self, values: Sequence[Any], updated: list[Any]) -> None:
        """The graph takes what it changes to have no other names than it had in the example."""
        places = collections.Counter(id(part) for value in values for part in _containers(value))
        whole = list(zip(updated, self.updates, strict=True))[len(self.signature.partial_updates) :]
        for target, update in whole:
            same = [other for found, other in whole if found is target and other.pattern == update.pattern]
            if places[id(target)] > len(same):
                raise InputError(f"the program changes `{update.parameter}`, which is also part of another argument")

    def update(self, targets: Targets, results: Mapping[int, Any], is_final: bool) -> dict[int, Any]:
        """Carry out the updates whose values are all among the results, which a failed run has only some of.

        Gives the objects that the call's result may share with its arguments, by identity.
        """
        made, count = dict(targets.aliases), len(self.signature.partial_updates)
        for number in range(count) if count and not is_final else range(count, len(self.updates)):
            target, pattern = targets.updated[number], self.updates[number].pattern
            if not all(place in results for place in patterns.leaves(pattern)):
                continue
            if number < count and not isinstance(target, (list, set, collections.deque)):
                _assign(target, pattern, results)
            else:
                apply_update(target, patterns.build_contents(pattern, results, made))
        return made


def _containers(value: Any) -> Iterator[Any]:
    """The value and all within it, as far as they can hold others."""
    is_record = dataclasses.is_dataclass(value) and hasattr(value, "__dict__")
    if is_record or isinstance(value, (tuple, list, dict, set, collections.deque)):
        yield value
        for part in vars(value).values() if is_record else value.values() if isinstance(value, dict) else value:
            yield from _containers(part)


def _assign(target: Any, pattern: Any, results: Mapping[int, Any]) -> None:
    """Set or delete the one entry or attribute that the pattern has."""
    if pattern.items:
        key, value = (patterns.build(item, results) for item in pattern.items)
        base: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
        base.pop(target, key, None) if value is patterns.MISSING else base.__setitem__(target, key, value)
    for name, part in pattern.attributes:
        if (value := patterns.build(part, results)) is not patterns.MISSING:
            object.__setattr__(target, name, value)
        elif follow(target, [("attribute", name)]) is not patterns.MISSING:
            object.__delattr__(target, name)
