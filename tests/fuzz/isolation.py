"""Runs jobs in a child process, so that a crash or a hang costs only one of them."""

import multiprocessing
import signal
from typing import NamedTuple

JOBS_PER_CHILD = 1000  # Then a new one starts, since capture keeps what it learns of each function.
WAIT_FACTOR = 20  # A job that uses no processor time is given this many times its limit by the clock.


class Died(NamedTuple):
    how: str  # "hang" or "crash"
    detail: str


class Worker:
    """Calls `function` in a forked process. `seconds` is the processor time that one job may take."""

    def __init__(self, function, seconds):
        self.function, self.seconds = function, seconds
        self.child = None

    def __call__(self, job):
        """`function(job)`, or `Died`."""
        if self.child is None or self.jobs == JOBS_PER_CHILD:
            self.close()
            self._start()
        self.jobs += 1
        self.pipe.send(job)
        if not self.pipe.poll(WAIT_FACTOR * self.seconds):
            self.child.kill()
            self._reap()
            return Died("hang", "it waits for ever")
        try:
            return self.pipe.recv()
        except EOFError:
            code = self._reap()
            return Died("hang" if code == -signal.SIGPROF else "crash", f"exit code {code}")

    def close(self):
        """Let the child end by itself, so that a coverage tool in it can save its data."""
        if self.child is not None:
            self.pipe.send(None)
            self._reap()

    def _start(self):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.child, self.jobs = context.Process(target=self._serve, args=[theirs], daemon=True), 0
        self.child.start()
        theirs.close()

    def _serve(self, pipe):
        self.pipe.close()
        for job in iter(pipe.recv, None):
            signal.setitimer(signal.ITIMER_PROF, self.seconds)  # Its signal ends the process, in native code too.
            answer = self.function(job)
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send(answer)

    def _reap(self):
        child, self.child = self.child, None
        child.join()
        self.pipe.close()
        return child.exitcode
