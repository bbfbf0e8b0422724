"""A thin way to write nested ONNX graphs with onnx-ir, and to save them."""

from __future__ import annotations

import itertools
import shutil
import tempfile
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from anabranch import files
from anabranch.backends.onnx.interface import NUMBER_DTYPES
from anabranch.errors import ExportError
from anabranch.ir import DType, ListType, TensorType, Type

# Pinned: a newer default would not load in the runtimes that people have.
OPSET, IR_VERSION = 21, 10
MAX_INLINE_BYTES = 2**31 - 2**26  # Protobuf's limit, less room for the graph.
MAX_NESTING = 30  # Protobuf reads 100 levels of messages, and a subgraph takes three.
_SMALL_BYTES = 256
_RENAMED = {DType.float32: "FLOAT", DType.float64: "DOUBLE"}


def is_widened(type_: Type) -> bool:
    """Whether this is a list of bfloat16 tensors. No sequence can hold those, so it holds them as float32."""
    return isinstance(type_, ListType) and getattr(type_.item, "dtype", None) is DType.bfloat16


def element_type(type_: Type | DType) -> ir.DataType:
    if isinstance(type_, ListType):
        return ir.DataType.FLOAT if is_widened(type_) else element_type(type_.item)
    if isinstance(type_, DType):
        return ir.DataType[_RENAMED.get(type_, type_.value.upper())]
    return element_type(type_.dtype if isinstance(type_, TensorType) else NUMBER_DTYPES[type_.kind])


def onnx_type(type_: Type) -> Any:
    tensor = ir.TensorType(element_type(type_))
    return ir.SequenceType(tensor) if isinstance(type_, ListType) else tensor


def declare(value: ir.Value, type_: Type) -> ir.Value:
    """Give a value its dtype and rank. Sizes stay unknown: a runtime folds a stale one into wrong results."""
    value.type = onnx_type(type_)
    if not isinstance(type_, ListType):
        value.shape = ir.Shape([None] * (type_.rank if isinstance(type_, TensorType) else 0))
    return value


class Writer:
    """Appends nodes to the innermost open graph. Constants are initializers of the outermost, each stored once."""

    def __init__(self, taken: Sequence[str]) -> None:
        self.nodes: list[ir.Node] = []
        self.depth = 0
        self.initializers: dict[Hashable, ir.Value] = {}
        self.place = ""  # In the source, for the names of nodes, which runtimes quote in errors and profiles.
        self._foldable: set[ir.Value] = set()  # What a runtime may work out when it loads the model.
        self._unknown_zero: ir.Value | None = None
        self._prologue: list[ir.Node] = []
        self._serials = itertools.count()
        self._prefix = "v"
        while any(name.startswith(self._prefix) for name in taken):
            self._prefix += "_"

    def value(self) -> ir.Value:
        return ir.Value(name=f"{self._prefix}{next(self._serials)}")

    def many(self, op: str, count: int, inputs: Sequence[Any], label: str = "", **attributes: Any) -> list[ir.Value]:
        outputs, name = [self.value() for _ in range(count)], f"{label or op} {self.place} #{next(self._serials)}"
        operands = [x if x is None or isinstance(x, ir.Value) else self.constant(np.asarray(x)) for x in inputs]
        self.nodes.append(ir.node(op, operands, attributes, outputs=outputs, name=name))
        if op == "Shape" or (op != "RandomUniform" and self._foldable.issuperset(x for x in operands if x is not None)):
            self._foldable.update(outputs)
        return outputs

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """One node with one output. Numbers, lists of them and arrays among the inputs become constants."""
        return self.many(op, 1, inputs, **attributes)[0]

    def constant(self, array: np.ndarray, dtype: DType | None = None) -> ir.Value:
        element = element_type(dtype) if dtype else ir.DataType.from_numpy(array.dtype)
        contents = array.tobytes() if array.nbytes <= _SMALL_BYTES else (array.ctypes.data, array.strides)
        key = element, array.shape, contents
        if key not in self.initializers:
            value = self.initializers[key] = self.value()
            value.const_value = ir.Tensor(array, dtype=element, name=value.name)
            value.type, value.shape = ir.TensorType(element), ir.Shape(array.shape)
            self._foldable.add(value)
        return self.initializers[key]

    def unfoldable(self, value: ir.Value) -> ir.Value:
        """The same value, which no optimiser can take for a constant."""
        if value not in self._foldable:
            return value
        if self._unknown_zero is None:
            outer, self.nodes = self.nodes, self._prologue
            draw = self("Squeeze", self("RandomUniform", shape=[1], low=0.0, high=0.5))
            self._unknown_zero, self.nodes = self("Cast", draw, to=ir.DataType.INT64), outer
        return self("Gather", self("Unsqueeze", value, [0]), self._unknown_zero, axis=0)

    def graph(self, inputs: Sequence[ir.Value], build: Callable[[], Sequence[tuple[ir.Value, Any]]]) -> ir.Graph:
        """A subgraph. `build` writes its nodes, and gives each output with its ONNX type."""
        if self.depth == MAX_NESTING:
            raise ExportError(
                f"ONNX cannot hold this program: its branches and loops nest more than {MAX_NESTING} deep {self.place}"
            )
        outer, self.nodes, self.depth = self.nodes, [], self.depth + 1
        results = build()
        outputs: list[ir.Value] = []
        made = {value for node in self.nodes for value in node.outputs}
        for value, type_ in results:
            # An output is made by a node of its own graph, and serves once.
            outputs.append(value if value in made and value not in outputs else self("Identity", value))
            outputs[-1].type = type_
        nodes, self.nodes, self.depth = self.nodes, outer, self.depth - 1
        return ir.Graph(inputs, outputs, nodes=nodes, name=f"region{next(self._serials)}")

    def branch(
        self, condition: Any, type_: Any, then: Callable[[], ir.Value], otherwise: Callable[[], ir.Value]
    ) -> ir.Value:
        """An `If` with one output."""
        first, second = self.graph([], lambda: [(then(), type_)]), self.graph([], lambda: [(otherwise(), type_)])
        return self("If", condition, then_branch=first, else_branch=second)

    def model(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
        used = [value for value in self.initializers.values() if value.uses()]
        nodes = self._prologue + self.nodes
        graph = ir.Graph(inputs, outputs, nodes=nodes, initializers=used, opset_imports={"": OPSET}, name="main")
        return ir.Model(graph, ir_version=IR_VERSION, producer_name="anabranch")


def save(model: ir.Model, path: Path, external_data: bool | None) -> None:
    """Write the model, with its weights in `<path>.data` on request or past protobuf's limit."""
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    if external_data is False and size > MAX_INLINE_BYTES:
        raise ExportError(f"{size} bytes of weights do not fit in one ONNX file\nhint: leave out external_data=False")
    data = f"{path.name}.data" if external_data or size > MAX_INLINE_BYTES else None
    if data is None:
        files.write(path, ir.to_proto(model).SerializeToString())
        return
    # Both files are written aside first, so that a failure leaves no model with another's weights.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name[:50]}.") as folder, ExitStack() as stack:
        ir.save(model, Path(folder, path.name), format="protobuf", external_data=data)
        for name in (path.name, data):
            if Path(folder, name).exists():
                with open(Path(folder, name), "rb") as source:
                    shutil.copyfileobj(source, stack.enter_context(files.replacing(path.with_name(name))))
