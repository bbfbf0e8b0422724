"""A whole program in the loop IR."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from anabranch.backends.native.loops.buffers import Buffer
from anabranch.backends.native.loops.expressions import Role, Var
from anabranch.backends.native.loops.kernels import Procedure
from anabranch.backends.native.loops.statements import Block, Statement
from anabranch.backends.native.target import CPU, Target
from anabranch.ir import DType, Node, Type

MAIN = "run_main"


class Program:
    def __init__(self, target: Target = CPU) -> None:
        self.target = target
        self.functions: dict[str, Block] = {}
        self.input_types: list[Type] = []
        self.result_types: list[Type] = []
        self.constants: list[np.ndarray] = []
        self.sites: list[Node] = []  # The emit, check and opaque nodes, by the number that the host is given.
        self.caches: dict[Any, tuple[int, object]] = {}  # By what each holds: its number, and the constant behind that.
        self._procedures: dict[Any, Procedure] = {}
        self._parameters: dict[tuple[int, DType | None], Buffer] = {}
        self._variables, self._buffers = itertools.count(), itertools.count()

    @property
    def procedures(self) -> list[Procedure]:
        return list(self._procedures.values())

    def variable(self, dtype: DType, role: Role = Role.PLAIN, hint: int | None = None) -> Var:
        return Var(f"v{next(self._variables)}", dtype, role, hint)

    def buffer(self, storage: DType | None, owned: bool = True) -> Buffer:
        return Buffer(f"m{next(self._buffers)}", storage, owned)

    def parameter(self, place: int, storage: DType | None) -> Buffer:
        """All procedures have the same buffer in the same place, so that like procedures are equal."""
        return self._parameters.setdefault((place, storage), Buffer(f"p{place}", storage, owned=False))

    def add(self, procedure: Procedure) -> Procedure:
        """The program's one copy of this procedure."""
        key = _structure([procedure.parameters, procedure.body, procedure.results, procedure.extents, procedure.split])
        procedure.name = f"kernel_{len(self._procedures)}"
        return self._procedures.setdefault(key, procedure)


def fields(statement: Statement) -> list[Any]:
    """What its class adds to `Statement`, in the order of the constructor."""
    names: tuple[str, ...] = statement.__match_args__
    return [getattr(statement, name) for name in names]


def _structure(x: Any) -> Any:
    if isinstance(x, Statement):
        return type(x), _structure(fields(x))
    return tuple(map(_structure, x)) if isinstance(x, list) else x
