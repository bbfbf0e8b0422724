"""Linear algebra: one call of the runtime for each operation, or code of its own for small matrices of known size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Size, affine, apply, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.rules.movement import reshape
from anabranch.backends.native.lower.tensors import Tensor
from anabranch.ir import DType, Node
from anabranch.ir.ops.linalg import FORMS, VECTORS

_INLINE = {"cholesky", "lu", "lu_solve", "triangular_solve"}
_MOST_ROWS, _MOST_SIDES = 8, 16
_MOST_ROWS_IN_LANES, _LEAST_SIDES_IN_LANES = 128, 24  # Of a triangular system with a right-hand side in each lane.


@rule(*FORMS)
def _linalg(low: Lowering, node: Node, *operands: Tensor) -> Any:
    name, dtype, vectors = node.op.name, operands[0].dtype, node.attrs.get("vectors", "none")
    leading, size = FORMS[name].sizes(
        [x.shape for x in operands],
        vectors,
        lambda a, b: low.require_equal(a, b, "the sizes {} and {} do not match"),
        lambda a, b: low.integer(apply("minimum", a, b)),
    )
    batch, (m, n, r) = affine.product(leading), (size.get(letter, 0) for letter in "mnr")
    by_rows = name == "triangular_solve" and affine.guess(n) <= _MOST_ROWS_IN_LANES
    by_rows &= (affine.expected(r) or 0) >= _LEAST_SIDES_IN_LANES
    operands, order = ((operands[0], low.dense(operands[1])), 1) if by_rows else (operands, -1)
    given = [low.stored(reshape(low, x, (batch, *x.shape[len(leading) :], 1, 1)[:3])) for x in operands]
    made = [
        low.empty(DType.int32 if is_integer else dtype, (*leading, *(size[letter] for letter in axes[::order])))
        for axes, is_integer in FORMS[name].results
    ]
    options = *(int(node.attrs.get(flag, 0)) for flag in ("upper", "unit", "transposed")), VECTORS.index(vectors)

    def described(pointers: Sequence[loops.Pointer]) -> list[loops.Operand]:
        matrices = tuple((pointer, *x.strides) for pointer, x in zip(pointers, given, strict=False))
        return [loops.Record("linalg", ((batch, m, n, r, *options, matrices, tuple(pointers[len(given) :])),))]

    pointers, allocates = [x.pointer for x in (*given, *made)], [x.buffer for x in made]
    cost = low.target.multiply_add * affine.guess(batch * m * n * (r or n)) * (4 if name in _INLINE else 40)
    numbers: list[Size] = [batch, m, n, r, *(stride for x in given for stride in x.strides)]
    is_fixed = all(isinstance(number, int) for number in numbers)
    if name in _INLINE and is_fixed and max(m, n) <= _MOST_ROWS and r <= _MOST_SIDES:
        parameters = [low.program.parameter(place, x.dtype) for place, x in enumerate((*given, *made))]
        call = loops.Call(routines.small_linalg(name, dtype), tuple(described([*map(loops.Pointer, parameters)])))
        procedure = low.program.add(loops.Procedure(parameters, [call]))
        low.add(loops.Launch(procedure, pointers, allocates=allocates, cost=cost, is_timed=True))
    else:
        part = "substitution" if by_rows else "solvers" if name in _INLINE else "orthogonal"
        routine = routines.linalg("substitute_rows" if by_rows else name, part, dtype)
        low.add(
            loops.Call(routine, described(pointers), allocates=allocates, cost=cost, is_threaded=True, is_timed=True)
        )
    first = len(leading)  # As a rule, the runtime stores matrices by columns.
    results = [tensors.permuted(x, [*range(first), *range(first, len(x.shape))[::order]]) for x in made]
    return results if node.op.many else results[0]
