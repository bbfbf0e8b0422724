"""Picks the back end that runs a module."""

from __future__ import annotations

import contextlib
import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from anabranch import faults
from anabranch.backends.host import Commit, Runner
from anabranch.errors import BackendError, BuildError, Error
from anabranch.execution.pairs import on_pairs
from anabranch.ir import Module
from anabranch.ir.interface.arrays import to_array, to_tensor
from anabranch.ir.interface.nested import leaves, map_typed, mapped
from anabranch.passes.complex_numbers import split_complex

BACKENDS = ("auto", "native", "torch", "torch-compile")
_warned = False


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"the back end is one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


@contextlib.contextmanager
def _building(backend: str) -> Iterator[None]:
    """A bug in a back end must not look like an exception of the program, which the caller might handle."""
    try:
        yield
    except (Error, Warning):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise BuildError(f"the {backend} back end failed, which is a bug in Anabranch: {cause}") from error


def compile_module(module: Module, backend: str, arrays: str) -> tuple[Runner, str]:
    """A runner of a pure module without marks, on "torch" or "numpy" arrays, and the name of its back end."""
    if backend in ("auto", "native"):
        from anabranch.backends import native

        try:
            with _building("native"):
                return on_pairs(native.compile_module(split_complex(module), arrays=arrays), module), "native"
        except BackendError as error:
            if backend == "native" or importlib.util.find_spec("torch") is None:
                raise
            _announce_fallback(error)
        backend = "torch"
    if importlib.util.find_spec("torch") is None:
        raise BackendError(f"the back end {backend!r} needs PyTorch, which is not installed")
    from anabranch.backends import torch as executor

    with _building(backend):
        runner = executor.compile_module(module, compile_regions=backend == "torch-compile")
    return runner if arrays == "torch" else _on_numpy(runner, module), backend


def _announce_fallback(error: BackendError) -> None:
    """A failure is reported, a missing compiler is mentioned once, and a program that native code lacks is neither."""
    from anabranch.backends.native.build.compiler import NoCompilerError

    global _warned
    if isinstance(error, BuildError):
        faults.report("native code could not be built, so a program runs on PyTorch's kernels, which is slower", error)
    elif isinstance(error, NoCompilerError) and not _warned:
        _warned = True
        warnings.warn(f"Anabranch runs on PyTorch's kernels, which is slower: {error}", stacklevel=3)


def _on_numpy(runner: Runner, module: Module) -> Runner:
    from anabranch.backends.torch.tensors import version

    def run(inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        def converted(stores: dict[int, Any]) -> None:
            if commit is not None:
                commit({slot: mapped(to_array, value) for slot, value in stores.items()})

        tensors = [map_typed(to_tensor, x, param.type) for x, param in zip(inputs, module.main.params, strict=True)]
        try:
            return mapped(to_array, list(runner(tensors, converted)))
        finally:
            for array, tensor in zip(leaves(list(inputs)), leaves(tensors), strict=True):
                if version(tensor) > 0 and tensor.data_ptr() != array.ctypes.data:  # A copy, as on another device.
                    array[...] = to_array(tensor)

    return run
