"""The corpus's scenarios of a call on PyTorch's tape."""

from pathlib import Path

import play
import pytest

SCENARIOS = play.load(Path(play.__file__).parent / "scenarios", ["tape"])


@pytest.mark.filterwarnings("ignore:.*(weight_norm|torch.jit).*")
@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_scenario(scenario, backend):
    play.play(scenario, backend)
