"""Finds which results of a pure module a back end may leave in the memory of something else."""

from __future__ import annotations

from collections import Counter, defaultdict

from anabranch.ir import Module, Value, ops
from anabranch.ir.derivatives import is_linear
from anabranch.passes.complex_numbers import is_complex
from anabranch.passes.memory.aliases import closure
from anabranch.passes.memory.flow import CALLS, LIST_OPS, refers, transfers

# A back end may answer these with the memory of an operand, or of the first.
_ANY_OPERAND = {ops.update, ops.concat, ops.list_stack, ops.list_cat, ops.custom_gradient}
_FIRST_OPERAND = {ops.cast, ops.to_device, ops.index, ops.index_put, ops.flip, ops.sum_to, ops.scan, ops.keep_history}
_FIRST_OPERAND |= {ops.snapshot}


class Sharing:
    """Which results of a pure module may share memory with a constant, with which inputs, and with each other."""

    def __init__(self, module: Module, count: int) -> None:
        """For the first `count` results of a module as a back end runs it, after equal ones have been merged."""
        sources: dict[Value, list[Value]] = defaultdict(list)
        for node in module.walk():
            for target, source in transfers(node, module):
                sources[target].append(source)
            # Splitting complex tensors may find that a result is one of the tensors that they were made of.
            may_pass_parts = is_linear(node) and any(is_complex(x.type) for x in (*node.operands, *node.results))
            if node.op in _ANY_OPERAND or may_pass_parts:
                sources.update(dict.fromkeys(node.results, list(filter(refers, node.operands))))
            elif node.op is ops.load:
                sources[node.result] = [module.main.params[place] for place in node.attrs["inputs"]]
            elif node.op.view or node.op in _FIRST_OPERAND or (node.op is ops.reduce and not node.attrs["axes"]):
                sources[node.result] = node.operands[:1]
        places = {param: place for place, param in enumerate(module.main.params)}
        results = module.main.results[:count]
        reached = {place: closure([result], sources) for place, result in enumerate(results) if refers(result)}
        inputs = {place: {places[x] for x in found if x in places} for place, found in reached.items()}
        self.passed = [(place, numbers) for place, numbers in inputs.items() if numbers]
        self.constants = [place for place, found in reached.items() if any(map(_is_constant, found))]
        others = [place for place in reached if place not in self.constants]
        counts = Counter(value for place in others for value in reached[place] if not _only_passes(value))
        # Those that may share memory with an input, with one another, or among their items.
        self.suspects = [
            place
            for place in others
            if inputs[place] or results[place].is_list or any(counts[value] > 1 for value in reached[place])
        ]
        self.shared = sorted({number for place in self.suspects for number in inputs[place]})


def _only_passes(value: Value) -> bool:
    return value.node is not None and (value.node.op is ops.undefined or value.node.op in CALLS | LIST_OPS)


def _is_constant(value: Value) -> bool:
    node = value.node
    return node is not None and (node.op is ops.constant or (node.op is ops.full and not value.rank))
