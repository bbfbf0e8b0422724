"""`Program`, and `load`."""

from __future__ import annotations

import copy
import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from anabranch import archive, execution, forks
from anabranch.errors import ExportError, InputError
from anabranch.execution.choice import check_backend, for_backend
from anabranch.execution.executable import hide_from_compile
from anabranch.ir import Location, Module, TensorType, Type, ops
from anabranch.ir.constants import optional_torch
from anabranch.ir.interface import patterns
from anabranch.ir.interface.nested import leaves, map_typed
from anabranch.ir.interface.signature import Signature
from anabranch.ir.limits import raised_limits
from anabranch.ir.printer import Printer, Reasons, list_reasons, source_line
from anabranch.program.arrays import (
    Flavour,
    filled_copy,
    holds_tensors,
    to_array,
    to_result_array,
    to_tensor,
)
from anabranch.program.calling import Caller
from anabranch.program.shortcut import Call, shortcut
from anabranch.program.snapshot import changing_inputs, copy_state, snapshot

Path = str | os.PathLike[str]


class Program:
    """One self-contained graph with its own weights and state. `anabranch.capture` and `anabranch.load` make them.

    Threads may share a program. If it has state, their calls take turns.
    """

    @raised_limits()
    def __init__(
        self,
        module: Module,
        signature: Signature,
        outside: Sequence[Any],
        backend: str = "auto",
        *,
        axis_names: Mapping[tuple[int, int], str] | None = None,
        omitted: Sequence[str] = (),
    ) -> None:
        """From the parts of a capture.

        `axis_names` name sizes of the arguments, by input and axis. `omitted` are the parameters that the example left
        to their defaults.
        """
        check_backend(backend)
        module, signature, state = snapshot(module, signature, outside, changing_inputs(module, signature))
        lines = {(at.file, at.line): source_line(at) for node in module.walk() if (at := node.location)}
        self._start(archive.Contents(module, signature, state, lines, dict(axis_names or {}), tuple(omitted)), backend)

    def _start(self, contents: archive.Contents, backend: str) -> None:
        self.signature, self.backend = contents.signature, backend
        self._contents = replace(contents, state=[])
        self._executable = execution.Executable(contents.module, backend)
        main, count = contents.module.main, self.signature.arguments
        self.input_types: list[Type] = [param.type for param in main.params]
        self._names = [param.name or f"input{place}" for place, param in enumerate(main.params)]
        self._result_types = [result.type for result in main.results]
        self._caller = Caller(self.signature, self.input_types, self._names)
        self._tensor_arguments = [place for place in range(count) if holds_tensors(self.input_types[place])]
        self._state, self._lock = contents.state, forks.lock()
        self._state_flavour: Flavour | None = None
        self._call: Call = self._run_alone if self._state else self._run
        self._may_take_shortcut = True
        hide_from_compile(Program.__call__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the program. Tensors in give tensors out, and NumPy arrays give arrays."""
        return self._call(self._caller.bind(args, kwargs) if kwargs or len(args) != self._caller.plain_count else args)

    def _run_alone(self, values: Sequence[Any]) -> Any:
        with self._lock:
            return self._run(values)

    def _take_shortcut(self, flavour: Flavour) -> None:
        """Later calls most likely bring the same kind of tensor as the first."""
        self._may_take_shortcut = False
        torch = optional_torch() if flavour is to_tensor else None
        if self._caller.is_simple and (torch or not self._executable.lowered.written):
            run = self._executable
            attempt = self._executable.careful_attempt if torch else None
            self._call = shortcut(self.signature, self.input_types, torch, attempt, run, self._run)

    def _run(self, values: Sequence[Any]) -> Any:
        row = self._caller.flatten(values, self._state)
        classes = {type(tensor) for place in self._tensor_arguments for tensor in leaves(row[place])}
        has_arrays = np.ndarray in classes
        gives_arrays = classes == {np.ndarray} if classes else sys.modules.get("torch") is None
        flavour = to_array if gives_arrays and not self._wants_torch else to_tensor
        count, given = self.signature.arguments, row
        if has_arrays:
            self._require_writable(row, flavour)
        if (self._state and self._state_flavour is not flavour) or (has_arrays and flavour is to_tensor):
            row = _convert(flavour, row, self.input_types)
            self._state, self._state_flavour = row[count:], flavour
        converts = gives_arrays and (flavour is to_tensor or not classes)
        if classes and not (converts or self._state or self.signature.updates or self.signature.aliases):
            results = self._executable(row)
            self._caller.set_last_flags(given, results)
            if self._may_take_shortcut:
                self._take_shortcut(flavour)
            return patterns.build(self.signature.result, results)

        targets = self._caller.targets(values)
        latest: dict[int, Any] = {}
        # An argument that comes back is the caller's own object again.
        own = {id(new): old for new, old in zip(leaves(row[:count]), leaves(given[:count]), strict=True)}
        outward: Flavour = to_result_array if gives_arrays else to_tensor

        def commit(stored: Mapping[int, Any], is_final: bool = False) -> Any:
            for carry in self.signature.carries:
                if carry.result in stored:
                    value = map_typed(flavour, stored[carry.result], self._result_types[carry.result])
                    self._state[carry.input - count] = value
            for place in self._visible.intersection(stored):
                change = (
                    (lambda x, type_: own[id(x)] if id(x) in own else outward(x, type_)) if gives_arrays else outward
                )
                latest[place] = map_typed(change, stored[place], self._result_types[place])
            return self._caller.update(targets, latest, is_final)

        results = self._executable(row, commit)
        made = commit(dict(enumerate(results)), True)
        self._caller.set_last_flags(given, results)
        return patterns.build(self.signature.result, latest, made)

    def _require_writable(self, row: Sequence[Any], flavour: Flavour) -> None:
        for place in self._executable.lowered.written:
            for array in leaves(row[place]):
                if isinstance(array, np.ndarray) and not array.flags.writeable:
                    raise InputError(f"the argument {self._names[place]} is read-only, and the program writes to it")
                if isinstance(array, np.ndarray) and flavour is to_tensor and min(array.strides, default=0) < 0:
                    raise InputError(f"the argument {self._names[place]} is written, so its strides cannot be negative")

    @cached_property
    def _lowered(self) -> execution.Lowered:
        """For export, where results do not alias inputs, and no gradient is taken."""
        lowered = execution.lower(self._contents.module)
        return replace(lowered, module=for_backend(lowered.module))

    @cached_property
    def _visible(self) -> frozenset[int]:
        """The results that the caller gets to see."""
        shown = (self.signature.result, *(update.pattern for update in self._caller.updates))
        return frozenset(place for pattern in shown for place in patterns.leaves(pattern))

    @cached_property
    def _wants_torch(self) -> bool:
        """Whether to run on tensors even for arrays, so as to show a tensor as PyTorch does."""
        shows = (node.operands for node in self._contents.module.walk() if node.op in (ops.emit, ops.check))
        texts = (part for part in patterns.walk(self.signature.result) if isinstance(part, patterns.Formatted))
        shown = [self._result_types[place] for part in texts for place in patterns.leaves(part)]
        shown += [operand.type for operands in shows for operand in operands]
        return any(map(holds_tensors, shown)) and optional_torch() is not None

    @property
    def module(self) -> Module:
        """The graph that runs: pure and optimised. Its inputs are the leaves of the arguments, and then the state."""
        return self._lowered.module

    @property
    def opaque_ops(self) -> list[str]:
        """The names of the operations that call into PyTorch or Python. A program without any is portable."""
        return sorted({node.attrs["name"] for node in self._contents.module.walk() if node.op is ops.opaque})

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the state by name, as NumPy arrays, numbers and lists. An ONNX model's first run takes these."""
        count = self.signature.arguments
        slots = zip(self._names[count:], self._state_arrays(), self.input_types[count:], strict=True)
        return {name: filled_copy(value, type_) for name, value, type_ in slots}

    def _state_arrays(self) -> list[Any]:
        with self._lock:
            return _convert(to_array, self._state, self.input_types[self.signature.arguments :])

    def source(self, location: Location) -> str:
        """The line of source at a location of the graph, as it was at capture, or "" if the program lacks it."""
        return self._contents.source(location)

    @raised_limits()
    def __str__(self) -> str:
        return Printer(source=self._contents.source).module(self.module)

    def __repr__(self) -> str:
        return f"<anabranch.Program({', '.join(self._caller.names)})>"

    def __deepcopy__(self, memo: Any = None) -> Program:
        """A program with state of its own. It shares the weights, which nobody writes."""
        with self._lock:
            types = self.input_types[self.signature.arguments :]
            state = copy_state(_convert(to_tensor, self._state, types), types) if optional_torch() else None
            return _from_contents(replace(self._contents, state=state or copy.deepcopy(self._state)), self.backend)

    __copy__ = __deepcopy__

    def __reduce__(self) -> Any:
        """For `pickle`: what a saved file holds."""
        with self._lock:
            return _restore, (*archive.encode(self._savable()), self.backend)

    def _overlaps(self, *, identical: bool) -> Reasons:
        """State that is written and shares memory with other state. Only a saved file can say "the same tensor"."""
        count, written = self.signature.arguments, self._executable.lowered.written
        held = [(place, array) for place, value in enumerate(self._state_arrays(), count) for array in leaves(value)]
        return [
            (None, f"the state {self._names[p]} and {self._names[q]} share memory, and the program writes to it")
            for (p, a), (q, b) in itertools.combinations(held, 2)
            if (p in written or q in written) and (identical or a is not b) and np.may_share_memory(a, b)
        ]

    def _refuse(self, target: str, reasons: Reasons) -> None:
        if reasons:
            raise ExportError(f"{target} cannot hold this program:{list_reasons(reasons, self._contents.source)}")

    @raised_limits()
    def obstacles(self) -> dict[str, Reasons]:
        """All that would stop `save`, `to_onnx` and `to_c`, under the keys "save", "onnx" and "c"."""
        from anabranch.backends import onnx
        from anabranch.backends.native import export

        plain, overlaps = self.module, self._overlaps(identical=True)
        return {
            "save": archive.blockers(self._contents.module, self.signature) + self._overlaps(identical=False),
            "onnx": [*onnx.blockers(plain, self.signature), *overlaps],
            "c": [*export.blockers(plain, self.signature), *overlaps],
        }

    def _savable(self) -> archive.Contents:
        self._refuse("a file", self._overlaps(identical=False))
        return replace(self._contents, state=self._state_arrays())

    def save(self, path: Path, *, source: bool = True) -> None:
        """Write one `.abp` file, with the state as it is now. Without `source`, it holds no line of source code."""
        with self._lock:
            contents = self._savable()
            archive.write(path, contents if source else replace(contents, lines={}))

    def to_onnx(self, path: Path, *, external_data: bool | None = None) -> None:
        """Write an ONNX model. Its weights go to `<path>.data` with `external_data`, by default past 2 GB."""
        from anabranch.backends import onnx

        self._refuse("ONNX", self._overlaps(identical=True))
        onnx.export(
            path,
            self.module,
            self.signature,
            self._lowered.written,
            axis_names=self._contents.axis_names,
            omitted=self._contents.omitted,
            source=self._contents.source,
            external_data=external_data,
        )

    def to_c(self, folder: Path) -> None:
        """Write C sources, a header, the weights, a Makefile and an example."""
        from anabranch.backends.native import export

        self._refuse("C", self._overlaps(identical=True))
        with self._lock:
            export.export_c(folder, self._lowered, self.signature, self._state_arrays())


def _convert(flavour: Flavour, values: Sequence[Any], types: Sequence[Type]) -> list[Any]:
    """Convert a row of values. What was one object stays one."""
    made: dict[int, Any] = {}

    def once(tensor: Any, type_: TensorType) -> Any:
        if id(tensor) not in made:
            made[id(tensor)] = flavour(tensor, type_)
        return made[id(tensor)]

    return [map_typed(once, value, type_) for value, type_ in zip(values, types, strict=True)]


def _from_contents(contents: archive.Contents, backend: str) -> Program:
    program = object.__new__(Program)
    program._start(contents, backend)
    return program


def _restore(manifest: str, arrays: list[np.ndarray], backend: str) -> Program:
    return _from_contents(archive.decode(manifest, arrays), backend)


def load(path: Path, *, backend: str = "auto") -> Program:
    """Read a file that `Program.save` wrote. It needs neither PyTorch nor the source, and runs no code of the file."""
    check_backend(backend)
    with archive.loading(path):
        return _from_contents(archive.read(path), backend)
