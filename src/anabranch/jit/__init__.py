"""The entry points that take PyTorch code.

They import the rest only when they are called, so that a process's first build can begin on another core meanwhile.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anabranch import backends, settings

if TYPE_CHECKING:
    from anabranch.program import Program

__all__ = ["capture", "jit"]


def jit(target: Any = None, *, backend: str = "auto", fallback: bool = False) -> Any:
    """Compile a function, a method or an `nn.Module`, with all its control flow, to one graph.

    `backend` is "native", "torch", "torch-compile" or "auto". With `fallback`, what cannot be captured runs eagerly,
    after one warning.
    """
    if hasattr(type(target), "parameters") and not settings.is_disabled():  # A decorated function may never be called.
        backends.expect(backend, target)
    from anabranch.jit.compiled import wrap

    return wrap(target, backend=backend, fallback=fallback)


def capture(target: Any, /, *args: Any, **kwargs: Any) -> Program:
    """One self-contained graph of `target`, from example arguments or `Spec`s. Nothing is printed or changed."""
    backends.expect("auto", target)
    from anabranch.jit.programs import make_program

    return make_program(target, args, kwargs)
