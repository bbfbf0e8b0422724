"""Element types, named as in PyTorch and independent of it."""

from __future__ import annotations

import enum

import numpy as np


class DType(enum.Enum):
    bool = "bool"
    uint8 = "uint8"
    int8 = "int8"
    int16 = "int16"
    int32 = "int32"
    int64 = "int64"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"
    complex64 = "complex64"
    complex128 = "complex128"

    def __init__(self, name: str) -> None:
        self.is_float = "float" in name
        self.is_half = name.endswith("float16")
        self.is_integer = "int" in name
        self.is_complex = "complex" in name
        # NumPy has no bfloat16, so an array holds its bits.
        self.numpy = np.dtype("uint16" if name == "bfloat16" else name)
        self.itemsize = self.numpy.itemsize

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__
