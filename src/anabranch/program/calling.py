"""From a Python call to the flat inputs of "main", and from its results back to Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from anabranch.archive import python_signature
from anabranch.errors import InputError
from anabranch.ir import Type, patterns
from anabranch.ir.matching import Mismatch, apply_update, follow, matcher, size_check
from anabranch.ir.signature import Signature


class Caller:
    def __init__(self, signature: Signature, types: Sequence[Type], names: Sequence[str]) -> None:
        self.signature, self.python = signature, python_signature(signature)
        self.names = [parameter.name for parameter in signature.parameters]
        self.matchers = [matcher(parameter.pattern, types) for parameter in signature.parameters]
        self.check_sizes = size_check(types, names)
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
        row = [None] * self.signature.arguments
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
        return row

    def targets(self, values: Sequence[Any]) -> list[Any]:
        """The object that each update changes, found before any of them does."""
        return [follow(values[self.names.index(update.parameter)], update.path) for update in self.signature.updates]

    def update(self, targets: Sequence[Any], results: Mapping[int, Any]) -> None:
        """Carry out the updates whose values are all among the results, which a failed run has only some of."""
        for target, update in zip(targets, self.signature.updates, strict=True):
            if all(place in results for place in patterns.leaves(update.pattern)):
                apply_update(target, patterns.build(update.pattern, results))
