"""A line on the terminal while a capture or a compilation takes long."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anabranch import forks

DELAY = 2.0


def name_of(target: Any) -> str:
    return getattr(target, "__name__", type(target).__name__)


@contextmanager
def progress(activity: str, target: Any) -> Iterator[None]:
    stream = sys.stderr
    if stream is None or not stream.isatty():
        yield
        return
    done, start = threading.Event(), time.monotonic()

    def write(text: str) -> None:
        with forks.no_fork:  # The stream has a lock.
            stream.write(f"\r\x1b[K{text}")
            stream.flush()

    def show() -> None:
        if done.wait(DELAY):
            return
        while True:
            write(f"anabranch: {activity} {name_of(target)} ({time.monotonic() - start:.0f} s)")
            if done.wait(0.5):
                break
        write("")

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
