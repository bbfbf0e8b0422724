"""The entry of a `Program`. It matches arguments against the signature, and keeps the state between calls."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anabranch import archive, forks
from anabranch.backends.host import Commit
from anabranch.errors import InputError
from anabranch.execution import inference
from anabranch.execution.entry import Entry
from anabranch.execution.executable import Executable, arrays_module
from anabranch.guards import Guards, Path, Predicate, python
from anabranch.ir import ScalarType, TensorType, ops
from anabranch.ir.constants import optional_torch
from anabranch.ir.interface import patterns, slots
from anabranch.ir.interface.arrays import holds_bits
from anabranch.ir.interface.matching import Mismatch, matcher, size_check
from anabranch.ir.interface.nested import leaves, map_typed
from anabranch.ir.interface.signature import Alias, Signature, Update
from anabranch.program.arrays import (
    Flavour,
    convert,
    holds_bfloat16,
    holds_tensors,
    to_array,
    to_result_array,
    to_tensor,
)


class ProgramEntry(Entry):
    """A program has one graph, so its entry is its dispatcher too."""

    def __init__(self, contents: archive.Contents, backend: str) -> None:
        signature, main = contents.signature, contents.module.main
        super().__init__(Executable(contents.module, backend), signature, _writes(signature))
        self.state, self.lock = contents.state, forks.lock()
        self.types, self.result_types = [x.type for x in main.params], [x.type for x in main.results]
        self.input_names = [param.name or f"input{place}" for place, param in enumerate(main.params)]
        self.names, self.python = [item.name for item in signature.parameters], archive.python_signature(signature)
        self.matchers = [matcher(parameter.pattern, self.types) for parameter in signature.parameters]
        self.check_sizes = size_check(self.types, self.input_names)
        plain = all(parameter.kind.startswith("POSITIONAL") for parameter in signature.parameters)
        self.plain_count = len(self.names) if plain else -1  # A call with this many arguments needs no binding.
        self.defaults = [item.default for item in self.python.parameters.values() if item.default is not item.empty]
        self._tensor_arguments = [place for place in range(signature.arguments) if holds_tensors(self.types[place])]
        self._has_bfloat16 = any(map(holds_bfloat16, [*self.types, *self.result_types]))  # Arrays are converted.
        self._state_flavour: Flavour | None = None
        self._is_warm = False
        self._check_types: Any = None  # The guards of `enter`, and those that the fast path checks itself.
        self.newest: Entry | None = None  # Itself, once it has guards.

    def __call__(self, inputs: Sequence[Any], objects: Sequence[Any], args: Any, kwargs: Any) -> Any:
        fits = type(self._check_types(args, kwargs)) is tuple
        return self.build(self.executable(inputs if fits else self._flatten(args)), ())

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        values = self._bind(args, kwargs) if kwargs or len(args) != self.plain_count else args
        if self.state:
            with self.lock:
                return self._call(values)
        if self._check_types and type(found := self.enter(values, {})) is tuple:
            results = self.fast_path and self.fast_path(found[0])
            return self(found[0], (), values, {}) if results is None else self.build(results, ())
        return self._call(values)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """A value for each parameter."""
        if not kwargs and 0 < self.plain_count - len(args) <= len(self.defaults):
            return (*args, *self.defaults[len(args) - self.plain_count :])
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"{error}: the parameters are ({', '.join(self.names)})") from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _flatten(self, values: Sequence[Any]) -> list[Any]:
        """The inputs of the graph, checked against their types."""
        inputs: list[Any] = [None] * self.signature.arguments
        for name, match, value in zip(self.names, self.matchers, values, strict=True):
            try:
                match(value, inputs)
            except Mismatch as mismatch:
                raise InputError(f"the argument {mismatch.under(name)}") from None
        inputs += self.state
        if self.check_sizes:
            try:
                self.check_sizes(inputs)
            except Mismatch as mismatch:
                raise InputError(f"the argument {mismatch}") from None
        for first, second, same in self.signature.identical:
            if (inputs[first] is inputs[second]) is not same:
                names = " and ".join(self.input_names[place] for place in (first, second))
                raise InputError(f"the arguments {names} must be {'one tensor' if same else 'two'}, as at capture")
        return inputs

    def _call(self, values: Sequence[Any]) -> Any:
        inputs = self._flatten(values)
        classes = {type(tensor) for place in self._tensor_arguments for tensor in leaves(inputs[place])}
        has_arrays = np.ndarray in classes
        gives_arrays = classes == {np.ndarray} if classes else sys.modules.get("torch") is None
        flavour = to_array if gives_arrays and not self._wants_torch else to_tensor
        if has_arrays:
            self._require_writable(inputs, flavour)
        targets, aliases = self._targets(values) if self.writes or self.signature.aliases else ((), {})
        execute: Any = self.executable
        is_mixed = has_arrays and flavour is to_tensor
        if is_mixed or self.state or not classes or (has_arrays and self._has_bfloat16):
            execute = functools.partial(self._execute_as, flavour, is_mixed, gives_arrays)
        if self.signature.inference and not gives_arrays:
            execute = functools.partial(inference.run_marking, execute, self.signature.inference)
        result = self.run(execute, inputs, targets, aliases)
        if execute is self.executable and not self._is_warm:
            self._is_warm = True
            self._warm_up(values, "numpy" if has_arrays else "torch")
        return result

    def _execute_as(
        self, flavour: Flavour, is_mixed: bool, gives_arrays: bool, given: Sequence[Any], commit: Commit | None
    ) -> Mapping[int, Any]:
        """Run on one kind of array, and carry the state over. Gives the visible results, in the caller's kind."""
        count, inputs = self.signature.arguments, given
        if is_mixed or self._state_flavour is not flavour:
            inputs = convert(flavour, given, self.types)
            self.state, self._state_flavour = inputs[count:], flavour
        # An argument that comes back is the caller's own object again.
        own = {id(new): old for new, old in zip(leaves(inputs[:count]), leaves(given[:count]), strict=True)}
        outward = (lambda x, t: to_result_array(own.get(id(x), x), t)) if gives_arrays else to_tensor
        latest: dict[int, Any] = {}

        def take(stored: Mapping[int, Any]) -> Any:
            for carry in self.signature.carries:
                if carry.result in stored:
                    value = map_typed(flavour, stored[carry.result], self.result_types[carry.result])
                    self.state[carry.input - count] = value
            for place in self._visible.intersection(stored):
                latest[place] = map_typed(outward, stored[place], self.result_types[place])
            return latest

        results = self.executable(inputs, (lambda stored: commit(take(stored))) if commit else take)
        return take(dict(enumerate(results)))

    def _warm_up(self, values: Sequence[Any], kind: str) -> None:
        """Guard for the classes of these arguments, which later calls most likely bring too.

        That is all that the fast path leaves unchecked, if the arguments are flat and independent of each other.
        """
        signature, guards = self.signature, Guards()
        writes_arrays = kind == "numpy" and self.executable.lowered.written
        if (
            writes_arrays
            or self.check_sizes
            or self.writes
            or signature.aliases
            or signature.identical
            or signature.requires_grad
            or signature.inference
        ):
            return
        require = functools.partial(guards.add, label="")
        require(guards.args.apply(len), Predicate.EQUALS, len(values))
        inputs: dict[int, Path] = {}
        examples = self._flatten(values)
        for place, (parameter, value) in enumerate(zip(signature.parameters, values, strict=True)):
            path = guards.args.item(place)
            match parameter.pattern:
                case patterns.Const(constant):
                    require(path, Predicate.IS, constant)
                case patterns.Leaf(index) if index not in inputs and _is_plain(value, self.types[index], kind):
                    inputs[index] = path
                    require(path.type(), Predicate.IS, type(value))
                    if type(value) is np.ndarray:
                        require(path, Predicate.DTYPE, value.dtype)
                case _:
                    return
        if kind == "torch":
            require(guards.constant(arrays_module(kind).other_tools.active).call(), Predicate.IS, None)
        guards.result = Path.tuple_of([Path.tuple_of([inputs[at] for at in sorted(inputs)]), guards.constant(())])
        self.enter, self.fast_path = python.checker(guards), self.executable.fast_path(kind)
        for index, path in inputs.items():
            if isinstance(type_ := self.types[index], TensorType):
                if kind == "torch":
                    require(path.attribute("is_nested"), Predicate.EMPTY, None)
                    require(path.attribute("layout"), Predicate.IS, optional_torch().strided)
                    require(path, Predicate.DEVICE, examples[index].device)
                require(path, Predicate.DTYPE, examples[index].dtype)
                require(path, Predicate.SHAPE, tuple(size if type(size) is int else None for size in type_.shape))
        self._check_types = python.checker(guards)
        self.newest = self if self.plain_count >= 0 else None

    def _require_writable(self, inputs: Sequence[Any], flavour: Flavour) -> None:
        for place in self.executable.lowered.written:
            name = self.input_names[place]
            for array in leaves(inputs[place]):
                if holds_bits(array) and place < self.signature.arguments:
                    raise InputError(f"the program writes bfloat16 to {name}, so that argument must be a tensor")
                if isinstance(array, np.ndarray) and not array.flags.writeable:
                    raise InputError(f"the argument {name} is read-only, and the program writes to it")
                if isinstance(array, np.ndarray) and flavour is to_tensor and min(array.strides, default=0) < 0:
                    raise InputError(f"the argument {name} is written, so its strides cannot be negative")

    def _targets(self, values: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
        """Among the arguments: the owner of each slot that is written, and by identity those that results refer to."""

        def find(place: Update | Alias) -> Any:
            return slots.follow(values[self.names.index(place.parameter)], place.path)

        whole = [(find(update), update) for update in self.signature.updates]
        # The graph takes what it changes to have no other names than it had in the example.
        places = collections.Counter(id(part) for value in values if whole for part in _containers(value))
        for target, update in whole:
            if places[id(target)] > sum(found is target and other.pattern == update.pattern for found, other in whole):
                raise InputError(f"the program changes `{update.parameter}`, which is also part of another argument")
        owners = [*map(find, self.signature.partial_updates), *(target for target, _ in whole)]
        return owners, {alias.identity: find(alias) for alias in self.signature.aliases}

    @functools.cached_property
    def _visible(self) -> frozenset[int]:
        """The results that the caller gets to see."""
        shown = (self.signature.result, *(write.pattern for write in self.writes))
        flags = (flag.result for flag in self.signature.requires_grad if flag.result is not None)
        return frozenset(place for pattern in shown for place in patterns.leaves(pattern)).union(flags)

    @functools.cached_property
    def _wants_torch(self) -> bool:
        """Whether to run on tensors even for arrays, so as to show a tensor as PyTorch does."""
        shows = (node.operands for node in self.executable.source.walk() if node.op in (ops.emit, ops.check))
        texts = (part for part in patterns.walk(self.signature.result) if isinstance(part, patterns.Formatted))
        shown = [self.result_types[place] for part in texts for place in patterns.leaves(part)]
        shown += [operand.type for operands in shows for operand in operands]
        return any(map(holds_tensors, shown)) and optional_torch() is not None


def _is_plain(value: Any, type_: Any, kind: str) -> bool:
    """Whether the graph takes the value as it is, and native code checks all of its type but the class."""
    if isinstance(type_, ScalarType):
        return type(type_.value) is not int
    return isinstance(type_, TensorType) and (kind == "torch" or type(value) is np.ndarray)


def _writes(signature: Signature) -> list[slots.Write]:
    """Single slots of the arguments are written early. At the end, each changed argument gets all its contents."""
    found = []
    for update in signature.partial_updates:
        key: Any
        match update.pattern:
            case patterns.Object(patterns.ClassRef(base="dict"), (patterns.Const(entry), pattern)):
                key = (entry,)
            case patterns.Object(patterns.ClassRef(base="object"), (), ((key, pattern),)):
                pass
            case pattern:
                key = slots.ITEMS
        found.append(slots.Write(key=key, pattern=pattern, results=patterns.leaves(pattern), is_early_only=True))
    for update in signature.updates:
        results = None if signature.partial_updates else patterns.leaves(update.pattern)
        found.append(slots.Write(key=slots.WHOLE, pattern=update.pattern, results=results))
    return found


def _containers(value: Any) -> Iterator[Any]:
    """The value and all within it, as far as they can hold others."""
    is_record = dataclasses.is_dataclass(value) and hasattr(value, "__dict__")
    if is_record or isinstance(value, (tuple, list, dict, set, collections.deque)):
        yield value
        for part in vars(value).values() if is_record else value.values() if isinstance(value, dict) else value:
            yield from _containers(part)
