"""The functions that a program can call: those of the runtime, including all library kernels, and its own."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from anabranch.ir import DType


class Failure(enum.Enum):
    NEVER = enum.auto()
    STATUS = enum.auto()  # It gives a status, and has described the error.
    NULL = enum.auto()  # Likewise, where it gives a null pointer.
    MEMORY = enum.auto()  # It gives a status, which can only mean that memory ran out.


@dataclass(frozen=True)
class Routine:
    name: str
    failure: Failure = Failure.STATUS
    library: str | None = "core"  # The part of the runtime that has it. None for a function of the program.
    has_context: bool = True  # It works on the state of the calling thread.
    dtype: DType | None = None  # If there is one for each of several dtypes.


# Memory.
NEW, WRITABLE, DETACH = (Routine(name, Failure.NULL) for name in ("new", "writable", "detach"))
EXTEND, CLOSE_UP = (Routine(name, Failure.NULL) for name in ("extend", "close_up"))
# Lists.
LIST_NEW, LIST_DELETE, LIST_EXTEND, LIST_JOIN = (
    Routine(f"list_{name}") for name in ("new", "delete", "extend", "join")
)
LIST_INSERT, LIST_REPLACE = Routine("list_insert", Failure.NULL), Routine("list_replace", Failure.NULL)
LIST_VACATE = Routine("list_vacate", Failure.NEVER)
# Errors, and the way out to the host.
RAISE, RAISE_SITE, INT_OVERFLOW, NOT_AN_INT = map(Routine, ("raise", "raise_site", "int_overflow", "not_an_int"))
HOST, SEED = Routine("host"), Routine("seed")
INPUT = Routine("input", library="inputs")  # `HOST`, for the memory of a written input.
# Python's arithmetic.
INT_POW, INT_SHL, FLOAT_POW, MATH_FAILED = map(Routine, ("int_pow", "int_shl", "float_pow", "math_failed"))
# Library kernels.
NONZERO, PANELS = Routine("nonzero", library="nonzero"), Routine("panels", Failure.NULL, "panels")
ARGSORT = Routine("argsort", Failure.MEMORY, "sort", False)
CONV = Routine("conv", Failure.MEMORY, "conv", False, DType.float32)
MAX_POOL = Routine("max_pool", Failure.MEMORY, "pool", False, DType.float32)
GROUPED_ATTENTION = Routine("grouped_attention", Failure.MEMORY, "grouped_attention", False)
NARROW_MATMUL = Routine("narrow_matmul", Failure.MEMORY, "matmul_narrow", False)
MAX_POOL_GRADIENT = Routine("max_pool_gradient", Failure.MEMORY, "pool_gradient", False, DType.float32)
ATTENTION_GRADIENT = Routine("attention_gradient", Failure.MEMORY, "attention_gradient", False, DType.float32)
ATTENTION = Routine("attention", Failure.MEMORY, "attention", False, DType.float32)


def convolution(method: str, operation: str) -> Routine:
    return Routine(f"{method}_{operation}", Failure.MEMORY, f"conv_{method}", False, DType.float32)


def matmul(dtype: DType) -> Routine:
    return Routine("matmul", Failure.MEMORY, f"matmul_f{8 * dtype.itemsize}", False, dtype)


def pack(dtype: DType) -> Routine:
    return Routine("pack", Failure.NEVER, matmul(dtype).library, False, dtype)


def inline_matmul(dtype: DType, from_panels: bool) -> Routine:
    """The C compiler specialises these for the sizes at each call."""
    name = "panel_matmul" if from_panels else "small_matmul"
    return Routine(name, Failure.NEVER, name, False, dtype)


def fft(dtype: DType) -> Routine:
    return Routine("fft", Failure.MEMORY, f"fft_f{8 * dtype.itemsize}", False, dtype)


def sampling(operation: str) -> Routine:
    return Routine(operation, Failure.NEVER, "sampling", False, DType.float32)


def linalg(name: str, library: str, dtype: DType) -> Routine:
    return Routine(name, Failure.MEMORY, library, False, dtype)


def small_linalg(name: str, dtype: DType) -> Routine:
    return Routine(f"small_{name}", Failure.NEVER, "solvers", False, dtype)


def random(kind: str) -> Routine:
    """It gives whether the parameters were outside the range of the distribution."""
    return Routine(f"random_{kind}", Failure.NEVER, "random", False)


def function(name: str) -> Routine:
    return Routine(name, library=None)
