"""The order of the optimisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anabranch.ir import Module, Type
from anabranch.ir.limits import raised_limits
from anabranch.passes.branches import merge_branches
from anabranch.passes.dead import remove_dead_code
from anabranch.passes.functions import drop_steady_params, drop_uncalled
from anabranch.passes.hoist import hoist_invariants
from anabranch.passes.marks import MARKS, Stripper
from anabranch.passes.phis import remove_trivial_phis
from anabranch.passes.simplify import Simplifier

# Each changes the module in place, and says whether it did. `simplify` then infers the types afresh.
STEPS: list[Callable[[Module], bool]] = [remove_trivial_phis, merge_branches, hoist_invariants, drop_steady_params]
MAX_ROUNDS = 4


@raised_limits()
def specialise(module: Module, main_types: Sequence[Type] | None, first: type[Simplifier] = Simplifier) -> Module:
    """An optimised copy of a pure module, for inputs of these types. They may have constant sizes and ints."""
    for remaining in reversed(range(MAX_ROUNDS)):
        module, main_types, first = first(module).run(main_types), None, Simplifier
        remove_dead_code(module)
        if not remaining or not [step for step in STEPS if step(module)]:
            break
    return drop_uncalled(module)


def optimise(module: Module) -> Module:
    """An optimised copy of a pure module, with the same results, effects, failures and gradients."""
    return specialise(module, None)


def strip_marks(module: Module) -> Module:
    """An optimised copy without gradient marks, as a back end takes it."""
    return specialise(module, None, Stripper)


def for_backend(module: Module) -> Module:
    """The same for a module that is optimised already. One that has no mark comes back as it is."""
    return strip_marks(module) if any(node.op in MARKS for node in module.walk()) else module
