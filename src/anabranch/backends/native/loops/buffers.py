"""Memory, and the types that it holds."""

from __future__ import annotations

from dataclasses import dataclass

from anabranch.backends.native.loops.affine import Size
from anabranch.ir import DType, ListType, ScalarType, Type

# Each dtype that memory can hold, with the one in which its elements are computed: see `expressions.operation`.
COMPUTE_TYPES = {
    DType.bool: DType.bool,
    DType.uint8: DType.uint8,
    DType.int8: DType.int8,
    DType.int16: DType.int16,
    DType.int32: DType.int32,
    DType.int64: DType.int64,
    DType.float32: DType.float32,
    DType.float64: DType.float64,
    DType.float16: DType.float32,
    DType.bfloat16: DType.float32,
}
NUMBERS = {bool: DType.bool, int: DType.int64, float: DType.float64}  # How Python's numbers are held.


@dataclass(eq=False)
class Buffer:
    """The memory of a tensor, or a list.

    It has a data pointer, and if it is `owned` also a slot, which holds one count of a reference-counted block or else
    is empty. Once a buffer is complete its elements do not change: an update in place makes a new buffer on the same
    block.
    """

    name: str
    storage: DType | None  # None for a list, or for memory that only the runtime reads.
    owned: bool = True  # If not, it is an input, a constant, a parameter of a procedure, or on the stack.
    size: Size | None = None  # In bytes, if a statement allocates it.
    length: Size | None = None  # In elements, if it comes from elsewhere.
    constant: object = None  # The array, if it is one of the module's.
    on_stack: bool = False
    home: Buffer | None = None  # The buffer whose slot it uses, if not its own.

    @property
    def dtype(self) -> DType:
        """What a load gives and a store takes."""
        assert self.storage is not None
        return self.storage


def words(type_: Type) -> int:
    """Values cross calls and lists as words: one for a number or a list, and a tensor's block, data and sizes."""
    return 1 if isinstance(type_, (ListType, ScalarType)) or not type_.rank else 2 + type_.rank


def has_block(type_: Type) -> bool:
    """Whether the first word of such a value is a block."""
    return isinstance(type_, ListType) or words(type_) > 1
