"""A few seeded random programs on both executors. `compare.py` is the long mode."""

import pytest
from fuzz import compare, programs


@pytest.mark.parametrize(("backend", "seeds"), [("torch", range(20)), ("native", range(30, 32))])
def test_random_programs_run_as_in_eager(backend, seeds, tmp_path):
    faults = {seed: compare.check(programs.generate(seed), seed, backend, tmp_path) for seed in seeds}
    assert {seed: fault for seed, fault in faults.items() if fault} == {}


def test_shrinking_keeps_only_what_the_fault_needs(monkeypatch, tmp_path):
    fault, cause = compare.Fault("wrong result", ""), programs.Statement(("a.zero_()",))
    monkeypatch.setattr(compare, "check", lambda block, *rest: fault if "a.zero_()" in programs.source(block) else None)
    block = (*programs.generate(0), programs.Statement(("if n:",), ((*programs.generate(1), cause),)))
    assert compare.shrink(block, fault, 0, "torch", tmp_path) == ((cause,), fault)


def test_random_programs_have_eagers_gradients(tmp_path):
    faults = {seed: compare.check(programs.generate(seed), seed, "torch", tmp_path, True) for seed in range(5000, 5008)}
    assert {seed: fault for seed, fault in faults.items() if fault} == {}
