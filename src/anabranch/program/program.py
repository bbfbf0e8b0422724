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

from anabranch import archive, execution
from anabranch.errors import ExportError
from anabranch.execution.choice import check_backend
from anabranch.execution.entry import Callee
from anabranch.execution.executable import arrays_module
from anabranch.ir import Location, Module, Type, ops
from anabranch.ir.constants import optional_torch
from anabranch.ir.interface.nested import leaves
from anabranch.ir.interface.signature import Signature
from anabranch.ir.limits import raised_limits
from anabranch.ir.printer import Printer, Reasons, list_reasons, source_line
from anabranch.passes import for_backend
from anabranch.passes.freeze import changing_inputs
from anabranch.program.arrays import convert, filled_copy, to_array, to_tensor
from anabranch.program.calling import ProgramEntry
from anabranch.program.snapshot import copy_state, snapshot

Path = str | os.PathLike[str]


class Program(Callee):
    """One self-contained graph with its own weights and state. `anabranch.capture` and `anabranch.load` make them.

    Called with tensors it gives tensors, and with NumPy arrays it gives arrays. Threads may share a program. If it has
    state, their calls take turns.
    """

    _dispatcher: ProgramEntry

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
        self._dispatcher = ProgramEntry(contents, backend)
        self._executable, self._lock = self._dispatcher.executable, self._dispatcher.lock
        self.input_types: list[Type] = self._dispatcher.types
        self._names = self._dispatcher.input_names
        if sys.modules.get("torch"):
            arrays_module("torch").other_tools.hide_from_compile(Callee.__call__)

    @cached_property
    def _lowered(self) -> execution.Lowered:
        """For export, where results do not alias inputs, and no gradient is taken."""
        identical = [(first, second) for first, second, same in self.signature.identical if same]
        lowered = execution.lower(self._contents.module, identical)
        return replace(lowered, module=for_backend(lowered.module))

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
            return convert(to_array, self._dispatcher.state, self.input_types[self.signature.arguments :])

    def source(self, location: Location) -> str:
        """The line of source at a location of the graph, as it was at capture, or "" if the program lacks it."""
        return self._contents.source(location)

    @raised_limits()
    def __str__(self) -> str:
        return Printer(source=self._contents.source).module(self.module)

    def __repr__(self) -> str:
        return f"<anabranch.Program({', '.join(self._dispatcher.names)})>"

    def __deepcopy__(self, memo: Any = None) -> Program:
        """A program with state of its own. It shares the weights, which nobody writes."""
        with self._lock:
            types = self.input_types[self.signature.arguments :]
            state = copy_state(convert(to_tensor, self._dispatcher.state, types), types) if optional_torch() else None
            return _from_contents(
                replace(self._contents, state=state or copy.deepcopy(self._dispatcher.state)), self.backend
            )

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
