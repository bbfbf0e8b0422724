"""What both executors share: the calling convention, and the effects that only Python can carry out."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from anabranch.backends import bars

Commit = Callable[[dict[int, Any]], None]


class Redirected(NamedTuple):
    """A `commit` for a run on copies of its written inputs, whose `overwrite` nodes are to go to the originals."""

    commit: Commit
    targets: Sequence[Any]  # A row like the inputs.

    def __call__(self, stores: dict[int, Any]) -> None:
        self.commit(stores)


def targets_of(inputs: Sequence[Any], commit: Commit | None) -> Sequence[Any]:
    return commit.targets if type(commit) is Redirected else inputs


class Runner(Protocol):
    """A pure module, ready to run. It is safe to call from several threads at once."""

    def __call__(self, inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        """Run "main" on tensors of any strides, Python numbers and lists; None stands for an undefined value.

        The caller has checked the inputs' types, and only `overwrite` changes them. A result may share memory with an
        input, a constant or another result. Before an opaque node with an effect runs, and before a failure is
        raised, `commit` gets the latest `store` of each result that has had one since its last call.
        """


def log(logger: Any, level: int, msg: Any, file: str, line: int, function: str | None = None, args: Any = ()) -> None:
    """`logger` may be given by its name. Files of format 1 do not name the function."""
    logger = logging.getLogger(logger) if type(logger) is str else logger
    if logger.isEnabledFor(level):
        logger.handle(logger.makeRecord(logger.name, level, file, line, msg, args, None, function))


def deliver(channel: str, message: Any) -> None:
    """Carry out an `emit`, given its built message."""
    if channel == "warn":
        warning, file, line = message
        warnings.warn_explicit(warning, type(warning), file, line, registry=_warned.setdefault(file, {}))
    elif channel == "bar":
        bars.carry_out(*message)
    elif channel == "log":
        log(*message)
    else:
        getattr(sys, channel).write(message)


_warned: dict[str, dict[Any, Any]] = {}
