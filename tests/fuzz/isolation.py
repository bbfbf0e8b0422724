"""Runs jobs in child processes, so that a crash or a hang costs only one of them."""

import multiprocessing
import signal
from typing import NamedTuple

JOBS_PER_CHILD = 1000  # Then a new one starts, since capture keeps what it learns of each function.
WAIT_FACTOR = 20  # A job that uses no processor time is given this many times its limit by the clock.


class Died(NamedTuple):
    how: str  # "hang" or "crash"
    detail: str


def _serve(function, jobs, seconds, pipe):
    for job in jobs:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process, in native code too.
        pipe.send(function(job))
    signal.setitimer(signal.ITIMER_PROF, 0)


def isolated(function, jobs, seconds):
    """Each job with `function(job)`, or with `Died`. `seconds` is the processor time that one job may take."""
    context, pending = multiprocessing.get_context("fork"), list(jobs)
    while pending:
        batch = pending[:JOBS_PER_CHILD]
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(function, batch, seconds, theirs))
        child.start()
        theirs.close()
        try:
            for job in batch:
                del pending[0]
                if not ours.poll(WAIT_FACTOR * seconds):
                    yield job, Died("hang", "it waits for ever")
                    break
                try:
                    answer = ours.recv()
                except EOFError:
                    child.join()
                    yield (
                        job,
                        Died("hang" if child.exitcode == -signal.SIGPROF else "crash", f"exit code {child.exitcode}"),
                    )
                    break
                yield job, answer
            else:
                child.join()
        finally:
            child.kill()
            child.join()
            ours.close()
