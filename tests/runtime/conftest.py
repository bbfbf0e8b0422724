import pytest
from runtime import c_kernels

from anabranch import settings
from anabranch.schedule import hands_off_everything


@pytest.fixture
def threads():
    """Sets the size of the thread pool, which then shares all work however small."""
    thread_pool = c_kernels.thread_pool()
    thread_pool.ab_set_test_mode(1, 0)
    yield thread_pool.ab_set_threads
    thread_pool.ab_set_threads(settings.get_num_threads())
    thread_pool.ab_set_test_mode(hands_off_everything(), 0)
