"""A line on the terminal while a capture or a compilation takes long."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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

    def show() -> None:
        if done.wait(DELAY):
            return
        while True:
            stream.write(f"\r\x1b[Kanabranch: {activity} {name_of(target)} ({time.monotonic() - start:.0f} s)")
            stream.flush()
            if done.wait(0.5):
                break
        stream.write("\r\x1b[K")
        stream.flush()

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
