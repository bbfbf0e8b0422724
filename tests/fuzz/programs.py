"""Random programs that nest control flow, lists, views, writes, effects and module state.

Every variable is bound at the top and keeps its rank, so a program stays valid whichever statements are removed.
Elements are small dyadic float64 numbers, so arithmetic is exact and both sides take the same branches.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

HEAD = """\
import torch


def descend(t, depth: int):
    if depth <= 0:
        return t
    t += 1
    return descend(t if depth % 2 else t * 2, depth - 1)


def scale(t, k: int):
    if k > 0:
        t.mul_(0.5)
        scale(t[1:], k - 1)


class Program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, dtype=torch.float64))
        self.count, self.last, self.history = 0, torch.ones(3, dtype=torch.float64), []

    def forward(self, x, y, m, n: int):
        a, b, c, s, p, q = x * 2, y + 1, x - y, y * 0.5, m * 1, m.t() + 1
        i, j, u, v = 1, n, [x * 3], [y - 1]
"""
TAIL = "        return a, b, c, s, p, q, i, j, u, v\n"


@dataclass(frozen=True)
class Statement:
    """A simple statement has one clause and no block."""

    clauses: tuple[str, ...]
    blocks: tuple[tuple[Statement, ...], ...] = ()


Block = tuple[Statement, ...]

# `{name}` picks one of the choices of that name. A write takes a fresh right side: eager leaves an overlap undefined.
GRAMMAR = {
    "name": "a|b|c",
    "matrix": "p|q|p|q|m",
    "list": "u|v",
    "int": "i|j|n|0|1|2|-1|len({list})|self.count",
    "at": "0|1|-1|{int} % 3|{int} % 3|{int} % 3 - 3|{int}",
    "bounds": "1:|:2|::2|{int}:|:{int}|{int}:{int}",
    "number": "1|2|0.5|-1|{int}|{vector}.sum().clamp(-4, 4)|{vector}[{at}] * 1",
    "vector": "{name}|{name}|{name}|{name}|{name}|{alias}",
    "alias": "x|y|{name}|{name}|self.total|self.last|{matrix}[{at}]|{matrix}[:, {at}]|{matrix}.diagonal()|{list}[-1]"
    "|{list}[0]|{matrix}.t()[{at}]|{matrix}.reshape(-1)[2:5]|{matrix}.contiguous()[1]|{name}[None][0]",
    "fresh": "{vector} + {vector}|{vector} - {number}|{vector} * 0.5|-{vector}|{vector}.abs()|{vector}.clone()"
    "|{vector}.flip(0)|{vector}.cumsum(0)|{matrix}.sum(0)|torch.where({vector} > 0, {vector}, {vector})"
    "|torch.zeros(3, dtype=torch.float64)|torch.stack({list}).sum(0)|{vector}.clamp(-2, 2)",
    "test": "{vector}.sum() > 0|{vector}[{at}] < 1|{matrix}.max() > 3|{int} > {int}|{int} % 2 == 0|len(s) > 1"
    "|({test}) and ({test})|({test}) or ({test})|not ({test})",
    "compute": "{name} = {fresh}|{name} = {fresh}|p = {matrix} * 0.5 + {vector}|q = {matrix}.t() - 1|i = {int} + 1"
    "|j = int({vector}.sum()) % 4|j = {int} - {int}|{name} = {fresh} if {test} else {fresh}",
    "share": "{name} = {alias}|{name} = {alias}|a, b, c = b, c, a|s = {vector}[{bounds}]|s = s[1:]|p = {matrix}.t()"
    "|q = {matrix}|s = {matrix}.reshape(-1)|{name} = {vector} if {test} else {vector}",
    "write": "{name} += {fresh}|{name} *= 0.5|{vector}[{at}] = {number}|{vector}[{bounds}] = {number}|s -= 1"
    "|{vector}[1:] += ({fresh})[:2]|{vector}.neg_()|{vector}.copy_({fresh})|{matrix}[{at}] = {fresh}"
    "|{matrix}[{bounds}, {at}] -= 2|{matrix}.t()[1:, :2].mul_(2)|{vector}[{vector} > 1] = 0|{vector}.clamp_(-3, 3)"
    "|{matrix}.reshape(-1)[{at}] += 1|{vector}[torch.tensor([2, 0])] += 1",
    "lists": "{list}.append({fresh})|{list}.append({vector})|{list}.append({vector})|{name} = {list}.pop()"
    "|{list}[-1] = {vector}|{list}.insert({int}, {fresh})|{list}[{int} % len({list})].add_(1)|u = u[-2:]|v = u + v[:1]",
    "effect": "print({int}, float({vector}.sum()) + 0.0)|print('at', len(s))|assert {test}, 'refused'",
    "state": "self.count += 1|self.total += {fresh}|self.last = {vector}|self.last = {fresh}"
    "|self.history.append({fresh})|self.count = {int} % 3",
    "calls": "{name} = descend({vector}, {int} % 3)|scale({vector}, {int} % 3)",
    "exit": "return {vector}, {int}|return None|return {fresh}|raise ValueError(f'bad {{{int}}}')|raise KeyError('no')",
}
FAMILIES = ["compute", "share", "write", "lists", "effect", "state", "calls"]


class Writer:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        # Each program leaves some families out, or nearly every one would end up with all its tensors in one heap.
        self.families = ["compute", "write", *(family for family in FAMILIES if self.random.random() < 0.55)]
        self.loops = 0

    def pick(self, rule: str, depth: int = 0) -> str:
        choices = GRAMMAR[rule].split("|")
        choice = self.random.choice(choices[: 3 if depth > 3 else None])
        return choice.format_map(Picks(self, depth + 1))

    def block(self, depth: int, looping: bool) -> Block:
        count = self.random.randint(1, 3) if depth else self.random.randint(3, 7)
        return tuple(self.statement(depth, looping) for _ in range(count))

    def statement(self, depth: int, looping: bool) -> Statement:
        kinds = ["simple", "if", "exit", "loop", "try"]
        (kind,) = self.random.choices(kinds, [6 + 4 * depth, 2, 0.8, 2, 0.5] if depth < 3 else [9, 0, 1, 0, 0])
        if kind == "simple":
            return Statement((self.pick(self.random.choice(self.families)),))
        if kind == "exit":
            leave = self.random.choice(["break", "continue"] * 2 * looping + [self.pick("exit")])
            return Statement((f"if {self.pick('test')}:",), ((Statement((leave,)),),))
        if kind == "if":
            clauses = [f"if {self.pick('test')}:", "else:"][: self.random.randint(1, 2)]
        elif kind == "try":
            caught = self.random.choice(["ValueError", "IndexError", "(AssertionError, KeyError)", "Exception"])
            clauses = ["try:", f"except {caught}:", "finally:"][: self.random.choice([2, 2, 3])]
        else:
            self.loops += 1
            k, test = f"k{self.loops}", self.pick("test")
            heads = [
                f"for i in range({self.pick('int')} % 4):",
                "for j in range(n):",
                f"for c in {self.pick('matrix')}:",
            ]
            heads += [f"for b in {self.pick('list')}[:3]:", f"{k} = 0\nwhile ({k} := {k} + 1) < 4 and ({test}):"]
            clauses = [self.random.choice(heads), "else:"][: self.random.choice([1, 1, 1, 2])]
        blocks = [self.block(depth + 1, looping or (kind == "loop" and not at)) for at in range(len(clauses))]
        return Statement(tuple(clauses), tuple(blocks))


@dataclass
class Picks:
    writer: Writer
    depth: int

    def __getitem__(self, rule: str) -> str:
        return self.writer.pick(rule, self.depth)


def generate(seed: int) -> Block:
    return Writer(seed).block(0, False)


def lines(block: Block, indent: str) -> Iterator[str]:
    for statement in block:
        for place, clause in enumerate(statement.clauses):
            yield from (indent + line for line in clause.split("\n"))
            if statement.blocks:
                yield from lines(statement.blocks[place] or (Statement(("pass",)),), indent + "    ")


def source(block: Block) -> str:
    return HEAD + "".join(line + "\n" for line in lines(block, " " * 8)) + TAIL


def smaller(block: Block) -> Iterator[Block]:
    """The programs that are one step simpler: a statement dropped, or replaced by one of its blocks."""
    for place, statement in enumerate(block):
        for new in [(), *statement.blocks]:
            yield (*block[:place], *new, *block[place + 1 :])
    for place, statement in enumerate(block):
        for at, inner in enumerate(statement.blocks):
            for new in smaller(inner):
                blocks = (*statement.blocks[:at], new, *statement.blocks[at + 1 :])
                yield (*block[:place], replace(statement, blocks=blocks), *block[place + 1 :])


def calls(seed: int) -> list[tuple]:
    """New arguments each time. One call in some programs has arguments that are strided or overlap."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for n in (2, 0, 3, 1):
        x, y, m = (torch.randint(-4, 5, shape, generator=generator).double() for shape in ((3,), (3,), (3, 3)))
        made.append((x, y, m, n))
    made[-1] = [(x, x, m, n), (m[0], y, m, n), (x, y, m.t(), n), (m[:, 1], m[1], m * 2, n), *[made[-1]] * 4][seed % 8]
    return made
