"""A seeded sample of `op_db` and `module_db`. `databases.py` runs all of them."""

import random
from pathlib import Path

import pytest
import torch
from torchlib import databases
from torchlib.compare import Options, Status

DOCS = Path(__file__).parents[2] / "docs" / "operators.md"


@pytest.fixture(scope="module")
def entries():
    operators, modules = databases.load_databases()
    return {"operators": operators, "modules": modules}


@pytest.mark.parametrize(
    "group, count, dtype, options, errors",
    [
        ("operators", 60, torch.float32, Options(), False),
        ("operators", 12, torch.float32, Options(grad=True), False),
        ("operators", 12, torch.float32, Options(numbers=True), False),
        ("operators", 8, torch.float32, Options(autocast=True), False),
        ("operators", 12, torch.int64, Options(), False),
        ("operators", 8, torch.bfloat16, Options(), False),
        ("operators", 50, torch.float32, Options(), True),
        ("operators", 100, torch.float32, Options("native"), False),
        ("operators", 15, torch.int64, Options("native"), False),
        ("modules", 8, torch.float32, Options(), False),
    ],
    ids=[
        "values",
        "gradients",
        "numbers",
        "autocast",
        "int64",
        "bfloat16",
        "errors",
        "native",
        "native-int64",
        "modules",
    ],
)
def test_a_sample_matches_eager(entries, request, group, count, dtype, options, errors):
    """None is wrong, and what the table of operators lists as graph still is."""
    tables = databases.read_table(DOCS.read_text()).values()
    listed = {name for statuses in tables for name in statuses if statuses[name] is Status.graph}
    pool = [entry for entry in entries[group] if databases.applies(entry, dtype, options.grad)]
    plain, faults, ran = dtype is torch.float32 and options == Options() and not errors, [], 0
    for entry in random.Random(request.node.callspec.id).sample(pool, count):
        worst = Status.graph if plain and databases.name_of(entry) in listed else Status.refused
        outcomes = databases.check_entry(entry, options, dtype, 2, errors)
        faults += [(databases.name_of(entry), outcome) for outcome in outcomes if outcome.status > worst]
        ran += sum(outcome.status is Status.graph for outcome in outcomes)
    assert not faults and ran >= count / 4
