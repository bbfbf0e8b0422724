"""Buffer planning: what lives on the stack, where each block is released, and which uses may take a block over.

A slot is null whenever its buffer is dead, so a failure frees everything by releasing every slot. An update that takes
over the last count of a block finds itself the only owner, and writes in place.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from anabranch.backends.native.steps import Block, Buffer, Code, Nested, Step, buffer_number

_STACK_BUFFER = 4096


def plan_buffers(function: Block, buffers: Sequence[Buffer], stack_bytes: int) -> None:
    escaping = {buffer_number(token) for step in function.walk() for token in step.tokens() if token[1] in "ot"}
    for buffer in (buffer for step in function.walk() for buffer in step.allocates):
        if (
            isinstance(buffer.size, int)
            and buffer.size <= min(_STACK_BUFFER, stack_bytes)
            and buffer.number not in escaping
        ):
            buffer.stack, buffer.owned = True, False
            stack_bytes -= buffer.size + 64
    _Liveness(buffers).block(function, set())


def _release(numbers: Iterable[int]) -> list[Step]:
    return [Code([f"AB_DROP($o{number});"], name="release", changes=[f"$o{number}"]) for number in sorted(numbers)]


def born(steps: Iterable[Step]) -> set[int]:
    return {buffer.number for step in steps for buffer in (*step.allocates, *step.makes) if buffer.owned}


class _Liveness:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = buffers

    def mentioned(self, tokens: Iterable[str]) -> set[int]:
        return {number for number in map(buffer_number, tokens) if number is not None and self.buffers[number].owned}

    def block(self, block: Block, live: set[int]) -> set[int]:
        """Add releases, given what is live at the end. Gives what is live at the start."""
        backwards: list[Step] = []
        for step in reversed(block.steps):
            dying = self.nested(step, live) if isinstance(step, Nested) else self.code(step, live)
            backwards += [*reversed(_release(dying)), step]
        block.steps = backwards[::-1]
        return live

    def code(self, step: Step, live: set[int]) -> set[int]:
        tokens, made = step.tokens(), born([step])
        used = self.mentioned(tokens)
        dying = (used | made) - live
        holds = Counter(int(token[2:]) for token in tokens if token[1] in "ot")
        step.moved = {number for number in dying if holds[number] == 1 and f"$t{number}" in tokens}
        live |= used
        step.beside = frozenset(live | made if made else ())
        live -= made
        return dying - step.moved

    def nested(self, step: Nested, live: set[int]) -> set[int]:
        if step.kind == "if":
            starts = [self.block(side, set(live)) for side in step.bodies]
            live.clear()
            live.update(*starts)
            dying = set()
        else:
            inside = list(step.bodies[0].walk())
            outer = self.mentioned(token for inner in inside for token in inner.tokens()) - born(inside)
            dying = (outer | self.mentioned(step.changes)) - live
            live |= dying
            starts = [self.block(step.bodies[0], set(live))]
        for body, start in zip(step.bodies, starts, strict=True):
            body.steps[:0] = _release(live - start)
        return dying
