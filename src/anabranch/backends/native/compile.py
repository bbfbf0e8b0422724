"""From a pure module to C, stage by stage: rewrite the graph, lower it, transform the loop IR, render it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block
from anabranch.backends.native.loops.printer import program_text
from anabranch.backends.native.lower import rules
from anabranch.backends.native.lower.context import RULES, Lowering
from anabranch.backends.native.render.units import Source
from anabranch.backends.native.target import CPU, Target
from anabranch.backends.native.transforms.bounds import eliminate_checks
from anabranch.backends.native.transforms.dead_stores import remove_dead_stores
from anabranch.backends.native.transforms.forward_stores import forward_stores
from anabranch.backends.native.transforms.fuse import fuse
from anabranch.backends.native.transforms.liveness import place_on_stack, release_buffers
from anabranch.backends.native.transforms.outline import outline_kernels
from anabranch.backends.native.transforms.ownership import share_slots, skip_copies_on_write
from anabranch.backends.native.transforms.parallelise import parallelise
from anabranch.backends.native.transforms.unroll_and_jam import unroll_and_jam
from anabranch.backends.native.transforms.vectorise import vectorise
from anabranch.backends.native.transforms.version_loops import version_loops
from anabranch.errors import BackendError
from anabranch.ir import ListType, Location, Module, TensorType, Type, ops
from anabranch.ir.limits import raised_limits
from anabranch.ir.rewrite import expand_composites
from anabranch.passes.complex_numbers import split_complex
from anabranch.passes.grouped_attention import group_attention
from anabranch.passes.masked_updates import densify_masked_updates
from anabranch.passes.narrow_types import widen_narrow_types
from anabranch.passes.one_hot import scatter_one_hot_products
from anabranch.passes.split_branches import split_branches
from anabranch.schedule.stages import LIGHT_COST

MAX_RANK = 32
GRAPH_PASSES: list[Callable[[Module], Module]] = [densify_masked_updates, scatter_one_hot_products, split_branches]
FUNCTION_PASSES: list[Callable[[Block, loops.Program], None]] = [
    eliminate_checks,
    forward_stores,
    fuse,
    remove_dead_stores,
    outline_kernels,
    version_loops,
    place_on_stack,
    release_buffers,
    skip_copies_on_write,
    parallelise,
    share_slots,
]
PROCEDURE_PASSES: list[Callable[[loops.Procedure, loops.Program], None]] = [vectorise, unroll_and_jam]


@dataclass
class Generated:
    program: loops.Program
    code: Source

    @property
    def source(self) -> str:
        """The whole program as one file of C."""
        return self.code.whole().source

    @property
    def loop_ir(self) -> str:
        """The program after all passes, as text."""
        return program_text(self.program)

    @property
    def tunable_share(self) -> float:
        """The part of the expected time that other code could shorten: all but long calls of the runtime's kernels."""

        def is_fixed(statement: loops.Statement) -> bool:
            return isinstance(statement, loops.Call) and statement.cost > LIGHT_COST and not statement.is_tunable

        body = self.program.functions[loops.MAIN]
        fixed = sum(loops.cost(each, is_fixed) for each in body)
        return 1 - fixed / sum(map(loops.cost, body))

    @property
    def schedule(self) -> str:
        statements = loops.walk(each for body in self.program.functions.values() for each in body)
        stages = [each for each in statements if isinstance(each, loops.Parallel)]
        texts = [f"stage {number}\n{stage.schedule}" for number, stage in enumerate(stages)]
        return "\n\n".join(texts) or "no work here is worth overlapping, so the steps run in program order"


def _type_obstacle(type_: Type) -> str | None:
    while isinstance(type_, ListType):
        type_ = type_.item
    if not isinstance(type_, TensorType):
        return None
    if type_.device != "cpu":
        return f"a tensor on the device {type_.device}"
    if type_.rank > MAX_RANK:
        return f"a tensor of more than {MAX_RANK} dimensions"
    return None if type_.dtype in loops.COMPUTE_TYPES else f"a tensor of dtype {type_.dtype}"


def _obstacles(module: Module) -> Iterator[tuple[Location | None, str | None]]:
    for function in module.functions.values():
        yield from ((None, _type_obstacle(param.type)) for param in function.params)
    for node in module.walk():
        calls_main = node.op is ops.call and node.attrs["callee"] == "main"
        if calls_main or not (node.op.name in RULES or node.op.decomposition):
            yield node.location, f"the operation {node.op.name}"
        yield from ((node.location, _type_obstacle(result.type)) for result in node.results)


def obstacles(module: Module) -> list[tuple[Location | None, str]]:
    """Everything in a module that native code cannot run."""
    return list(dict.fromkeys((place, what) for place, what in _obstacles(split_complex(module)) if what))


def lower(module: Module, defined: Collection[int] = (), target: Target = CPU) -> loops.Program:
    """The loop IR of a pure module without gradient marks, before any pass.

    The caller makes sure that the inputs at the places `defined` are.
    """
    for place, what in obstacles(module := split_complex(module)):
        raise BackendError(f"native code cannot run {what}" + (f", at {place}" if place else ""))
    module = widen_narrow_types(group_attention(module))
    if not all(map(rules.has_rule, module.walk())):
        module = expand_composites(module, rules.has_rule)
    for rewrite in GRAPH_PASSES:
        module = rewrite(module)
    program, inputs = loops.Program(target), module.main.params
    program.input_types, program.result_types = ([value.type for value in row] for row in (inputs, module.main.results))
    low = Lowering(program, module, {inputs[place] for place in defined})
    for name in module.functions:
        low.function(name)
    return program


def transform(program: loops.Program) -> loops.Program:
    for function_pass in FUNCTION_PASSES:
        for body in program.functions.values():
            function_pass(body, program)
    for procedure_pass in PROCEDURE_PASSES:
        for procedure in program.procedures:
            procedure_pass(procedure, program)
    return program


@raised_limits()
def generate(module: Module, timed: bool = False, defined: Collection[int] = ()) -> Generated:
    """No C compiler is needed for this. With `timed`, the code records when each kernel and task ran."""
    program = transform(lower(module, defined))
    return Generated(program, Source(program, timed))
