"""One seed: its program, its calls, and the verdict on them."""

from __future__ import annotations

import inspect
import itertools
import linecache
import random
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from fuzz import compare, library, shrink, writer
from fuzz.grammar import THEMES

import anabranch as ab

# The size of the tensors, and `n`. Native code is specialised after four calls with the same sizes.
CALLS = [(3, 2)] * 5 + [(3, 0), (3, 3), (3, 1), (3, 4), (2, 1), (4, 3), (1, 2)]
CAPTURED_CALLS = (0, 5, 6, 9)  # Those that a program without state also gets through `ab.capture`.
SAVED_EVERY = 7
_files = itertools.count()


@dataclass(frozen=True)
class Options:
    backend: str = "torch"
    themes: tuple[str, ...] = tuple(THEMES)
    capture_every: int = 1  # One seed in this many also goes through `ab.capture`; with 0, none does.
    gradients: bool = False


class Inputs:
    """The data of a seed's calls, from which each side gets arguments of its own."""

    def __init__(self, seed):
        self.seed = seed
        self.numbers = np.random.default_rng(seed).integers(-3, 5, (len(CALLS), 9, 4)).astype(float)

    def calls(self, parameters):
        return [self.call(number, parameters) for number in range(len(CALLS))]

    def call(self, number, parameters):
        (size, n), rows = CALLS[number], self.numbers[number]

        def tensor(index):
            return torch.from_numpy(rows[index, :size].copy())

        makers = {
            "x": lambda: tensor(0),
            "y": lambda: tensor(1),
            "m": lambda: tensor(slice(2, 2 + size)),
            "n": lambda: n,
            "d": lambda: int(rows[6, 0]),
            "z": lambda: float(rows[6, 1]) / 2,
            "counts": lambda: [int(count) for count in rows[7, : 1 + (number + 2) % 4]],
            "batch": lambda: [tensor(row) for row in (7, 8)[: 1 + number % 2]],
            "options": lambda: {"steps": n, "start": tensor(8)},
            "origin": lambda: library.Point(int(rows[6, 2]), n),
            "mode": lambda: "up" if number < len(CALLS) - 1 else "down",
        }
        made = {name: makers[name]() for name in parameters}
        if number == 8:
            self._entangle(made)
        return tuple(made.values())

    def _entangle(self, made):
        """For some seeds, one call has arguments that overlap or are strided."""
        match self.seed % 8, made:
            case 0, {"y": _}:
                made["y"] = made["x"]
            case 1, {"m": matrix}:
                made["x"] = matrix[:, 1]
            case 2, {"m": matrix}:
                made["m"] = matrix.t()
            case 3, _:
                made["x"] = made["x"].repeat(2)[::2]


class Trial:
    """A source, and what it does eagerly."""

    def __init__(self, source, inputs):
        self.inputs, name = inputs, f"random_program_{next(_files)}.py"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            self.code = compile(source, name, "exec", dont_inherit=True)
        target = self.make()
        self.has_state = isinstance(target, torch.nn.Module) or "LEVEL" in source
        self.parameters = list(inspect.signature(getattr(target, "forward", target)).parameters)
        self.wanted = compare.transcript(target, self.calls())

    def make(self):
        """A target with new state, globals included."""
        scope = {"__name__": "random_program"}
        exec(self.code, scope)
        return scope["make"]()

    def calls(self):
        return self.inputs.calls(self.parameters)

    def fault(self, options):
        if options.gradients:
            return compare.compare_gradients(self.make, options.backend, self.calls(), self.calls())
        target = self.make()
        fault = compare.replay(ab.jit(target, backend=options.backend), self.calls(), self.wanted, target)
        is_captured = options.capture_every and self.inputs.seed % options.capture_every == 0
        if not fault and is_captured and (fault := self._captured_fault(options.backend)):
            return fault._replace(kind=f"{fault.kind} (ab.capture)")
        return fault

    @torch.no_grad()
    def _captured_fault(self, backend):
        numbers = range(len(CAPTURED_CALLS)) if self.has_state else CAPTURED_CALLS
        try:
            program = ab.capture(self.make(), *self.inputs.call(0, self.parameters))
            if self.inputs.seed % SAVED_EVERY == 0 and not program.opaque_ops:
                with tempfile.TemporaryDirectory() as folder:
                    program.save(Path(folder, "program.abp"))
                    program = ab.load(Path(folder, "program.abp"))
        except Exception as error:
            return compare.fault_of(error)
        program._executable.backend = backend  # It compiles at its first call.
        calls = [self.inputs.call(number, self.parameters) for number in numbers]
        return compare.replay(program, calls, [self.wanted[number] for number in numbers])


def draw(seed, options):
    """The seed's program and its trial. Drafts that are no Python, or that raise on most calls, are passed over."""
    chance, inputs = random.Random(seed), Inputs(seed)
    while True:
        program = writer.write(chance, options.themes)
        try:
            trial = Trial(program.source(), inputs)
        except SyntaxError:  # Such as `:=` where a comprehension forbids it.
            continue
        if sum(record.error is not None for record in trial.wanted) <= len(CALLS) * 2 // 3:
            return program, trial


def check(seed, options):
    """The fault of the seed's program, or None."""
    return draw(seed, options)[1].fault(options)


def smallest(seed, kind, options):
    """The seed's program, shrunk while it has this kind of fault: its source and that fault."""
    program, trial = draw(seed, options)

    def fault_in(source):
        try:
            return Trial(source, trial.inputs).fault(options)
        except SyntaxError:  # Such as a `break` that has lost its loop.
            return None

    source = shrink.shrink(program, lambda text: (fault := fault_in(text)) and fault.kind == kind).source()
    return source, fault_in(source)
