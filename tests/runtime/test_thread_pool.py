import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from anabranch.backends.native.build import compiler, link, sources

# Each of `count` chunks waits for all the others, so this returns 1 only if that many threads ran them at once.
MEETING = """
#include <stdatomic.h>
#include <unistd.h>
#include "thread_pool.h"
static void attend(void *context, int64_t chunk) {
    _Atomic int *state = context;
    state[0]--;
    for (int tries = 0; state[0] && tries < 20000; tries++) usleep(1000);
    if (state[0]) state[1] = 0;
}
int meet(int count) {
    _Atomic int state[2] = {count, 1};
    ab_parallel(attend, state, count, AB_HAND_OFF_WORK);
    return state[1];
}
static int meet_in_task(void *count, int task) { return task == 1 && !meet(*(int *)count); }
int meet_inside_a_task(int count) {
    return ab_run_tasks(&(ab_task_graph){2, (ab_task[2]){{0}}, NULL}, meet_in_task, &count, AB_HAND_OFF_WORK) < 0;
}
static int note(void *order, int task) { return *(int *)order = *(int *)order * 10 + task + 1, 0; }
int order_of_four(void) {
    int order = 0;
    ab_run_tasks(&(ab_task_graph){4, (ab_task[4]){{0, 0, 1}, {0}, {0}, {1}}, (int32_t[]){3}}, note, &order, 0);
    return order;
}
"""

WITH_PYTORCH = """
import os, signal, sys, torch
from anabranch.backends.native.build import link

def threads():
    return len(os.listdir("/proc/self/task"))

def in_child(function):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not function())
    assert os.waitpid(child, 0)[1] == 0

def meet():
    return link.load([link.Unit(sys.argv[1], calls=("thread_pool.c",))]).meet(2)

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
in_child(meet)  # The pool is first loaded after the fork.
before = threads()
assert meet() and threads() == before, "PyTorch's threads were not used"
in_child(meet)
torch.set_num_threads(1)
assert meet()
in_child(meet)  # Now the parent has workers of its own.
"""


@pytest.fixture
def library():
    return link.load([link.Unit(MEETING, calls=("thread_pool.c",))])


@pytest.mark.parametrize("count", [2, 8, 3])
def test_chunks_reach_every_thread(library, threads, count):
    threads(count)
    assert library.meet(count) and library.meet_inside_a_task(count)


def test_the_shuffling_mode_takes_every_legal_order_and_no_other(library, threads):
    threads(1)
    link.load_shared("thread_pool.c").ab_set_test_mode(0, ctypes.c_uint64(5))
    orders = {str(library.order_of_four()) for _ in range(2000)}
    assert len(orders) == 12 and all(order.index("1") < order.index("4") for order in orders)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds of PyTorch use GNU OpenMP")
def test_pytorchs_threads_are_shared_but_not_across_a_fork():
    environment = {**os.environ, "ANABRANCH_THREADS": "2"}
    subprocess.run([sys.executable, "-c", WITH_PYTORCH, MEETING], env=environment, check=True, timeout=200)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity here")
def test_the_pool_is_as_large_as_the_affinity_allows():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    code += "from anabranch.backends.native.build import link; print(link.load_shared('thread_pool.c').ab_threads())"
    assert subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "ANABRANCH_THREADS": ""}) == b"1\n"


def test_random_graphs_agree_with_serial_runs_under_thread_sanitizer(tmp_path):
    files = [
        Path(__file__).with_name("thread_pool_stress.c"),
        sources.RUNTIME / "core/thread_pool.c",
        sources.RUNTIME / "matmul/matmul_f32.c",
    ]
    options = ["-O1", "-fsanitize=thread", *sources.INCLUDE_FLAGS, "-o", "stress", "-lm"]
    compiler.find().run([*map(str, files + options)], tmp_path)
    done = subprocess.run([tmp_path / "stress"], capture_output=True, text=True, timeout=300)
    if "unexpected memory mapping" in done.stderr:
        pytest.skip("this ThreadSanitizer cannot start under this kernel's address randomisation")
    assert (done.returncode, done.stderr) == (0, "")
