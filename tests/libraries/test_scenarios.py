"""The corpus's scripts over other people's libraries, which `libraries.txt` lists."""

from pathlib import Path

import play
import pytest

SCENARIOS = play.load(Path(play.__file__).parent / "libraries", ["generation", "methods", "trainers"])
# These spend their time in capture, which the executors share. `play.py torch --folder libraries` runs them too.
LONG = ("generation.", "methods.ode_with_the_adjoint_method")
RUNS = [(x, "auto") for x in SCENARIOS] + [(x, "torch") for x in SCENARIOS if not x.name.startswith(LONG)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("scenario", "backend"), RUNS, ids=lambda value: getattr(value, "name", value))
def test_scenario(scenario, backend):
    play.play(scenario, backend)
