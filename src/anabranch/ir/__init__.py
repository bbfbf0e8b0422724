"""The intermediate representation: structured SSA over tensors, Python numbers and lists."""

from anabranch.ir import ops, sizes, structure, types
from anabranch.ir.builder import Builder, current
from anabranch.ir.dtypes import DType
from anabranch.ir.graph import Location, Module, Node, Region, Value
from anabranch.ir.interface import patterns
from anabranch.ir.op import OPS, CertainFailure, Op, as_value
from anabranch.ir.types import BOOL, FLOAT, INT, ListType, ScalarType, TensorType, Type

__all__ = [
    "BOOL",
    "FLOAT",
    "INT",
    "OPS",
    "Builder",
    "CertainFailure",
    "DType",
    "ListType",
    "Location",
    "Module",
    "Node",
    "Op",
    "Region",
    "ScalarType",
    "TensorType",
    "Type",
    "Value",
    "as_value",
    "current",
    "ops",
    "patterns",
    "sizes",
    "structure",
    "types",
]
