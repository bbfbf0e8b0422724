"""PyTorch's tools that watch or transform each operation. They see none of those that a graph runs."""

from __future__ import annotations

from anabranch.errors import Error
from anabranch.torchlib import private

active, hide_from_compile = private.active_tool, private.hide_from_dynamo


def refuse(what: str) -> None:
    if tool := active():
        raise Error(
            f"{what} cannot run under {tool}\nhint: make the whole call there, of the plain function or its `ab.jit`"
        )
