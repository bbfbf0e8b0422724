"""The generator, the comparison, the shrinker and the runner do what the long runs rely on."""

import ast
import os
import random
import signal
from contextlib import closing

import pytest
import torch
from fuzz import compare, shrink, trial, writer
from fuzz.grammar import THEMES, core
from fuzz.isolation import Worker
from fuzz.plants import PLANTS, SOURCE, Plant

import anabranch as ab
from anabranch import faults


def test_a_seed_always_gives_the_same_program():
    first, second = (trial.draw(5, trial.Options())[0].source() for _ in range(2))
    assert first == second


@pytest.mark.parametrize("name", THEMES)
def test_every_hole_of_a_theme_has_a_rule(name):
    own = writer.Writer(random.Random(0), [name])
    rules = [alternatives for theme in (core.CORE, THEMES[name]) for alternatives in theme.rules.values()]
    holes = {hole.partition(":")[0] for rule in rules for text in rule for hole in writer.HOLE.findall(text)}
    holes -= {"block", "variable", "locals", "nonlocals"}
    assert [hole for hole in holes if not own.offers(hole, writer.Place())] == []


def test_the_programs_hold_every_kind_of_statement_and_expression():
    refused = {"AsyncFunctionDef", "AsyncFor", "AsyncWith", "Await", "TryStar"}
    later = {"TypeAlias", "TemplateStr", "Interpolation"}  # Python 3.11 cannot read these.
    kinds = [kind for base in (ast.stmt, ast.expr, ast.pattern) for kind in base.__subclasses__()]
    missing = {kind.__name__ for kind in kinds if kind.__module__ == "ast"} - refused - later
    chance = random.Random(0)
    for name in [*THEMES] * 200:
        if missing:
            missing -= {type(node).__name__ for node in ast.walk(ast.parse(writer.write(chance, [name]).source()))}
    assert missing == set()


def test_shrinking_keeps_only_what_the_fault_needs():
    programs = (writer.write(random.Random(seed), ("writes",)) for seed in range(1000))
    program = next(found for found in programs if ".neg_()" in found.source() and "while" in found.source())
    source = shrink.shrink(program, lambda text: ".neg_()" in text).source()
    assert [line.strip() for line in source.splitlines()[2:-1] if line.strip() != "pass"] == ["x.neg_()", "return"]


def raising(error):
    def run(x):
        raise error

    return run


def surviving(x):
    faults.report("something failed", KeyError())
    return x, 1


@pytest.mark.parametrize(
    ("run", "kind"),
    [
        (lambda x: (x, 1), None),
        (lambda x: (x, True), "wrong result"),
        (lambda x: (x.clone(), 1), "wrong aliases"),
        (lambda x: (x.add_(1), 1), "wrong arguments"),
        (lambda x: print() or (x, 1), "wrong output"),
        (raising(KeyError()), "raised KeyError"),
        (raising(ab.CaptureError("no")), "refused"),
        (raising(ab.CaptureError("capture failed here")), "internal error"),
        (surviving, "internal error"),
    ],
)
def test_verdicts(run, kind):
    wanted = compare.transcript(lambda x: (x, 1), [(torch.ones(2),)])
    fault = compare.replay(run, [(torch.ones(2),)], wanted, run)
    assert (fault and fault.kind) == kind


def behave(how):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    while how == "hang":
        pass
    return how


def test_a_worker_survives_a_crash_and_a_hang():
    with closing(Worker(behave, 0.5)) as worker:
        assert [worker("crash").how, worker("hang").how, worker("well")] == ["crash", "hang", "well"]


@pytest.mark.parametrize("name", PLANTS)
def test_each_planted_bug_applies_to_the_source(name):
    plant = PLANTS[name]
    text = (SOURCE / plant.file).read_text()
    assert ast.dump(ast.parse(plant.applied(text))) != ast.dump(ast.parse(text))


def test_a_plant_that_does_not_apply_says_so():
    with pytest.raises(LookupError, match="a.py must hold `b` once, not 0 times"):
        Plant("a.py", "b", "c").applied("")
