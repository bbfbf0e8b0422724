"""A few seeded random programs on both executors. `run.py` is the long mode."""

import pytest
from fuzz import trial
from fuzz.run import is_defect


def defects(seeds, options):
    return {seed: fault for seed in seeds if is_defect(fault := trial.check(seed, options))}


@pytest.mark.parametrize(("backend", "seeds"), [("torch", range(16)), ("native", range(30, 31))])
def test_random_programs_run_as_in_eager(backend, seeds):
    assert defects(seeds, trial.Options(backend)) == {}


def test_random_programs_have_eagers_gradients():
    assert defects(range(8), trial.Options(themes=("arithmetic", "writes"), gradients=True)) == {}
