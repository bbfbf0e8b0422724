"""The threads and the memory that a process may take."""

import subprocess
import sys

import pytest
import torch
from runtime.control_groups import CASES, lay_out

import anabranch as ab
from anabranch import processors, settings
from anabranch.backends.native.build import link
from anabranch.backends.native.host import tiers


@pytest.fixture
def four_cores(monkeypatch):
    before = torch.get_num_threads()
    with monkeypatch.context() as patch:
        patch.delenv("ANABRANCH_THREADS", raising=False)
        patch.setattr(settings, "chosen_threads", None)
        patch.setattr(processors, "available", lambda: 4)
        yield patch
    torch.set_num_threads(before)
    tiers._resize_thread_pool()


@pytest.mark.parametrize("make", [ab.jit, lambda function: ab.capture(function, torch.ones(2))])
def test_warm_calls_follow_pytorchs_limit_unless_a_number_is_chosen(make, four_cores):
    function, pool = make(lambda x: x * 2), link.load_shared("thread_pool.c")

    def threads_after_calls(count):
        for _ in range(count):
            function(torch.ones(2))
        assert pool.ab_threads() == ab.get_num_threads()
        return pool.ab_threads()

    threads_after_calls(8)
    for limit, expected in (2, 2), (1, 1), (6, 4), (1, 1):
        torch.set_num_threads(limit)
        assert threads_after_calls(1) == expected
    ab.set_num_threads(3)
    assert threads_after_calls(1) == 3


@pytest.mark.parametrize("text, expected", [("2", 2), ("3,1", 3), ("9", 4), ("0", 4), ("many", 4), ("", 4)])
def test_openmps_variable_counts_without_pytorch(text, expected, four_cores):
    four_cores.setitem(sys.modules, "torch", None)
    four_cores.setenv("OMP_NUM_THREADS", text)
    assert ab.get_num_threads() == expected
    four_cores.setenv("ANABRANCH_THREADS", "7")
    assert ab.get_num_threads() == 7


@pytest.mark.parametrize("files, expected", CASES)
def test_quotas_of_control_groups(files, expected, tmp_path):
    assert processors.quota(lay_out(files, tmp_path)) == expected


DROPS_A_RESULT = """
from pathlib import Path
import torch
import anabranch as ab

def resident_megabytes():
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) >> 10

result = ab.jit(lambda x: x[:, None] + x, backend="native")(torch.ones(9000))
before = resident_megabytes()
del result
print(before - resident_megabytes())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_result_goes_back_to_the_system_when_it_is_dropped(tmp_path):
    """In a new process, since `malloc` would reuse and keep any large hole that earlier tests have left."""
    (script := tmp_path / "drops.py").write_text(DROPS_A_RESULT)
    assert int(subprocess.check_output([sys.executable, script])) > 280
