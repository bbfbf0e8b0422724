"""The graph: a module of functions, whose regions hold nodes that produce values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from anabranch.ir.dtypes import DType
from anabranch.ir.types import ListType, ScalarType, TensorType, Type

if TYPE_CHECKING:
    from anabranch.ir.op import Op


@dataclass(frozen=True, slots=True)
class Location:
    """A place in the user's source, and the chain of calls that led there."""

    file: str
    line: int
    function: str = ""
    caller: Location | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def stack(self) -> list[Location]:
        """Outermost call first."""
        chain: list[Location] = [self]
        while chain[-1].caller:
            chain.append(chain[-1].caller)
        return chain[::-1]


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        from anabranch.ir.ops.arithmetic import apply

        return apply(name, *(operands[::-1] if reflected else operands))

    return method


class Value:
    """One SSA value. Operators emit nodes into the current builder; `==` is identity, so use `.eq` and `.ne`.

    Operators do not promote tensors: a number takes the dtype of the tensor beside it.
    """

    __slots__ = ("__weakref__", "name", "node", "type")

    def __init__(self, type_: Type, node: Node | None = None, name: str | None = None) -> None:
        self.type: Any = type_
        self.node = node  # None for a region's parameter.
        self.name = name

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type, TensorType)

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.type, ScalarType)

    @property
    def is_list(self) -> bool:
        return isinstance(self.type, ListType)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def device(self) -> str:
        return self.type.device

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The run-time sizes: ints where they are constant, else int values. `type.shape` has the facts."""
        return tuple(self.size(axis) for axis in range(self.rank))

    def size(self, axis: int) -> Any:
        from anabranch.ir.ops.arithmetic import size_of

        return size_of(self, axis)

    @property
    def constant(self) -> Any:
        """The Python number that this value is known to be, or None."""
        if self.node is not None and self.node.op.name == "const":
            return self.node.attrs["value"]
        return self.type.value if self.is_scalar and isinstance(self.type.value, int) else None

    def made_by(self, *producers: Op) -> Any:
        """Its node, if that has one of these operations, or else None."""
        return self.node if self.node is not None and self.node.op in producers else None

    @property
    def filling(self) -> Any:
        """The Python number that this tensor of rank 0 is known to have been filled with, or None."""
        if self.node is not None and self.node.op.name == "full" and not self.rank:
            return self.node.operands[0].constant
        return None

    def __bool__(self) -> bool:
        from anabranch.ir.builder import current

        return current().decide(self) if self.constant is None else bool(self.constant)

    def __index__(self) -> int:
        from anabranch.ir.builder import current

        return current().pin(self) if self.constant is None else self.constant

    def __repr__(self) -> str:
        return f"<{self.name or (self.node.op.name if self.node else 'parameter')}: {self.type}>"

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("not")
    eq, ne = _operator("eq"), _operator("ne")


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: Op
    operands: list[Value]
    attrs: dict[str, Any]
    location: Location | None = None
    regions: list[Region] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    # Whether the types leave one of the operation's own checks to run time. Its regions are not counted.
    fallible: bool = False

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def walk(self) -> Iterator[Node]:
        """This node and all inside it, in program order."""
        yield self
        for region in self.regions:
            yield from region.walk()

    @property
    def has_effect(self) -> bool:
        return any(node.op.has_effect(node) for node in self.walk())

    @property
    def may_fail(self) -> bool:
        if self.op.name == "probe":
            return False
        return self.fallible or any(node.may_fail for region in self.regions for node in region.nodes)

    def inputs(self) -> list[Value]:
        """The operands, and then the outer values that the regions read."""
        return [*self.operands, *(value for region in self.regions for value in region.free_values())]

    def __repr__(self) -> str:
        return f"<{self.op.name} at {self.location}>"


@dataclass(eq=False, slots=True, repr=False)
class Region:
    """Straight-line nodes. They may read the values of enclosing regions."""

    params: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield from node.walk()

    def free_values(self) -> list[Value]:
        """The values read here and defined outside, in order of first use."""
        defined = {*self.params, *(result for node in self.nodes for result in node.results)}
        used = [value for node in self.nodes for value in node.inputs()] + self.results
        return [value for value in dict.fromkeys(used) if value not in defined]

    def substitute(self, new: dict[Value, Value]) -> None:
        """Replace uses, here and in nested regions."""
        for node in self.nodes:
            node.operands = [new.get(value, value) for value in node.operands]
            for region in node.regions:
                region.substitute(new)
        self.results = [new.get(value, value) for value in self.results]


@dataclass(eq=False, repr=False)
class Module:
    """Functions by name. A function is a region with no free values, and a run starts at "main"."""

    functions: dict[str, Region] = field(default_factory=dict)

    @property
    def main(self) -> Region:
        return self.functions["main"]

    def walk(self) -> Iterator[Node]:
        for function in self.functions.values():
            yield from function.walk()

    def unused_name(self, stem: str) -> str:
        names = (f"{stem}_{count}" if count else stem for count in range(len(self.functions) + 2))
        return next(name for name in names if name not in self.functions and name != "main")

    def __str__(self) -> str:
        from anabranch.ir.printer import show_module

        return show_module(self)
