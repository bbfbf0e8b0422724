"""A child gets nothing that another thread of its parent was holding."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time

import pytest
import torch

import anabranch as ab
from anabranch import forks, passes
from anabranch.backends.native.build import cache, compiler
from anabranch.ir.limits import raised_limits

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def holds_in_child(function):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            torch.set_num_threads(1)
            os._exit(not function())
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@contextlib.contextmanager
def another_thread(work):
    """Runs `work(pause)` in a thread, which stays in `pause` meanwhile. In any other thread `pause` does nothing."""
    reached, released = threading.Event(), threading.Event()

    def pause():
        if threading.current_thread() is thread:
            reached.set()
            released.wait()

    thread = threading.Thread(target=work, args=[pause])
    thread.start()
    try:
        assert reached.wait(60)
        yield
    finally:
        released.set()
        thread.join()


def test_a_lock_stays_with_the_thread_that_forks():
    with (lock := forks.lock()):
        assert holds_in_child(lambda: lock.release() is None)


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1


@pytest.mark.parametrize("make", [ab.jit, lambda module: ab.capture(module, torch.ones(1))])
def test_during_a_first_call(make, monkeypatch):
    function, real = make(Counting()), passes.for_backend

    def work(pause):
        monkeypatch.setattr(passes, "for_backend", lambda module: pause() or real(module))
        function(torch.ones(1))

    with another_thread(work):
        assert holds_in_child(lambda: function(torch.ones(1)).tolist() == [2])


def test_a_child_gets_its_collector_and_recursion_limit_back():
    def work(pause):
        with raised_limits():
            pause()

    before = gc.isenabled(), sys.getrecursionlimit()
    with another_thread(work):
        assert holds_in_child(lambda: (gc.isenabled(), sys.getrecursionlimit()) == before)


def test_a_fork_waits_for_an_import_on_first_use(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("import time\ntime.sleep(0.3)\nis_whole = True\n")
    monkeypatch.setattr(ab, "__path__", [*ab.__path__, str(tmp_path)])
    thread = threading.Thread(target=__import__, args=["anabranch.late"])
    thread.start()
    while "anabranch.late" not in sys.modules:
        time.sleep(0.001)
    assert holds_in_child(lambda: __import__("anabranch.late").late.is_whole)
    thread.join()
    del sys.modules["anabranch.late"], ab.late


def test_a_child_does_not_inherit_the_compilers_pipes(monkeypatch):
    real, has_pipe = os.pipe, threading.Event()

    def slow_pipe():
        ends = real()
        has_pipe.set()
        time.sleep(0.1)
        return ends

    monkeypatch.setattr(os, "pipe", slow_pipe)
    thread = threading.Thread(target=compiler._execute, args=[["true"]])
    thread.start()
    assert has_pipe.wait(60)
    if not (child := os.fork()):
        time.sleep(120)
        os._exit(0)
    thread.join(60)
    is_stuck = thread.is_alive()
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert not is_stuck


def test_a_child_leaves_its_parents_work_folder_alone(tmp_path):
    with contextlib.ExitStack() as stack:
        work = stack.enter_context(cache.work_folder(tmp_path))
        assert holds_in_child(lambda: stack.close() is None) and work.exists()
    assert not work.exists()
