"""The loop IR: the typed form of a program between its graph and C. See docs/native.md.

Other stages use it through this module, as `loops.Let`, `loops.Pointer` and so on.
"""
# ruff: noqa: F401, F403

from anabranch.backends.native.loops import affine, expressions, ranges, routines
from anabranch.backends.native.loops.affine import Poly, Size
from anabranch.backends.native.loops.buffers import COMPUTE_TYPES, NUMBERS, Buffer, has_block, words
from anabranch.backends.native.loops.expressions import COMBINATIONS, LANES, Axes, Expr, Role, Var, apply, operation
from anabranch.backends.native.loops.kernels import *
from anabranch.backends.native.loops.operands import *
from anabranch.backends.native.loops.planning import Plan, is_close, is_flag
from anabranch.backends.native.loops.program import MAIN, Program, fields
from anabranch.backends.native.loops.ranges import Ranges, margins
from anabranch.backends.native.loops.routines import Failure, Routine
from anabranch.backends.native.loops.statements import *
