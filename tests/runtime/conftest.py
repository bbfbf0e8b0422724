import pytest
from runtime import c_kernels

from anabranch import settings
from anabranch.schedule import hands_off_everything


@pytest.fixture
def threads():
    """Sets the size of the C team, which then shares all work however small."""
    team = c_kernels.team()
    team.ab_set_test_mode(1, 0)
    yield team.ab_set_threads
    team.ab_set_threads(settings.get_num_threads())
    team.ab_set_test_mode(hands_off_everything(), 0)
