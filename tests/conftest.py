"""What holds for every test: no internal error goes unseen, all loop IR is verified, and Ctrl-C can be simulated."""

import os
import signal
import traceback

import pytest

from anabranch import faults
from anabranch.backends.native import compile as generator
from anabranch.backends.native.loops.verify import verify

# A shell starts background jobs with SIGINT ignored, and Python then installs no handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Which call first runs specialised code must not depend on the speed of the machine.
os.environ.setdefault("ANABRANCH_BACKGROUND", "0")


@pytest.fixture(autouse=True)
def reported_faults():
    """Fails a test that leaves an internal error behind, whatever its warning filters. One that wants it clears it."""
    yield faults.reported
    found = [f"{what}\n{''.join(traceback.format_exception(error))}" for what, error in faults.reported.items()]
    faults.reported.clear()
    if found:
        pytest.fail("\n".join(found), pytrace=False)


@pytest.fixture(autouse=True, scope="session")
def verified_loop_ir():
    def transform(program, transform=generator.transform):
        verify(program)
        verify(transform(program))
        return program

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generator, "transform", transform)
        yield
