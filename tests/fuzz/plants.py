"""Bugs that measure the generator: each replaces one short piece of text in a file of `src/anabranch`.

When the text of a plant changes in the source, restate the same bug for the new text. A bug that the generator
misses calls for a better generator, and never for another bug.
"""

from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).parents[2] / "src" / "anabranch"


class Plant(NamedTuple):
    file: str
    right: str
    wrong: str

    def applied(self, text):
        if text.count(self.right) != 1:
            raise LookupError(f"{self.file} must hold `{self.right}` once, not {text.count(self.right)} times")
        return text.replace(self.right, self.wrong)


# The first is a fault that Anabranch once had.
PLANTS = {
    "dead-after-break": Plant("capture/syntax/code.py", "read | live & kept | always", "read | always"),
    "dead-in-match-guard": Plant("capture/syntax/code.py", "_reads(case.pattern, case.guard)", "_reads(case.pattern)"),
    "dead-in-handler": Plant("capture/syntax/code.py", "_reads(*handlers, *final)", "_reads(*final)"),
    "dead-when-set-before-break": Plant(
        "capture/flow/loops.py", "frame.code.live_in[node] | frame.code.live_out[node]", "frame.code.live_in[node]"
    ),
    "true-or-proves-both": Plant("capture/flow/paths.py", '("not", "and" if truth else "or")', '("not", "and", "or")'),
    "cleanup-effect-unseen": Plant(
        "capture/flow/failures.py", "any(node.has_effect for node in m.region.nodes)", "False"
    ),
    "chain-keeps-left": Plant(
        "capture/interpreter/expressions.py", "place + 1, right, test)", "place + 1, left, test)"
    ),
    "boolean-gives-truth": Plant(
        "capture/interpreter/expressions.py", "(not conjunction) if test else m.refine(value)", "not conjunction"
    ),
    "range-rounds-down": Plant("capture/flow/iteration.py", "(span + stride - 1) //", "span //"),
    "dropped-generator-skips-exit": Plant(
        "capture/syntax/code.py", "return isinstance(node, ast.With)", "return False"
    ),
    "slice-wraps-zero": Plant("capture/builtins/lists.py", "bound < 0, bound + count", "bound <= 0, bound + count"),
    "unstable-sort": Plant("capture/prelude/iterables.py", "score < scores[middle]", "score <= scores[middle]"),
    "recursion-ignores-handler": Plant("capture/flow/recursion.py", "graph.catches = graph.widened = True", "pass"),
    "tag-forgets-earlier": Plant("capture/flow/packing.py", "conditions[-1], place, tag)", "conditions[-1], place, 0)"),
    "third-branch-reads-stale": Plant(
        "passes/branches.py", "known.update(zip(node.results, other.results, strict=True))", "pass"
    ),
    "store-dropped-by-one-side": Plant("passes/dead.py", "frozenset.intersection(", "frozenset.union("),
    "hoist-speculates": Plant("passes/hoist.py", "all(map(_is_safe, moved))", "True"),
    "phis-ignore-sides": Plant("passes/phis.py", "tuple(map(self.key, pair))", "frozenset(map(self.key, pair))"),
    "merge-ignores-attributes": Plant("passes/simplify.py", "(name, _frozen(value))", "name"),
    "alias-dies-inside-loop": Plant("passes/memory/aliases.py", "kept.add(root)", "pass"),
    "window-ignores-stride": Plant("passes/memory/views.py", "first + start * stride", "first + start"),
}
