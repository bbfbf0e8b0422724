"""Internal errors that a call survives, as when a failed build leaves it on the slower executor.

What Anabranch does not support is no fault: that is an `Error`, or a silent choice of another way. A fault is a bug of
ours or a broken tool, and is never dropped. Users get one warning for each kind, and a test that meets one fails.
"""

from __future__ import annotations

import warnings

from anabranch.errors import InternalWarning

reported: dict[str, BaseException] = {}  # The first error of each kind, by its consequence.


def report(consequence: str, error: BaseException) -> None:
    """Warn of an error, unless one with this consequence was reported before. The consequence is a fixed sentence."""
    if reported.setdefault(consequence, error) is error:
        warnings.warn(f"{consequence}: {type(error).__name__}: {error}", InternalWarning, stacklevel=2)
