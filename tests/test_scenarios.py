"""The corpus's scripts around compiled functions, and its faults of processes and files."""

from pathlib import Path

import incidents
import play
import pytest

SCENARIOS = play.load(Path(play.__file__).parent / "scenarios", ["flow", "habits", "steps", "tape", "tensors"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_scenario(scenario, backend):
    play.play(scenario, backend)


@pytest.mark.parametrize("name", incidents.SCRIPTS)
def test_incident(name):
    assert incidents.problem(incidents.SCRIPTS[name]) is None
