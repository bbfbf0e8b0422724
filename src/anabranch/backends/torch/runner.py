"""Loads the generated Python, and runs it apart from the caller's grad, inference and autocast modes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anabranch import settings
from anabranch.backends import timeline, tracebacks
from anabranch.backends.host import Commit, targets_of
from anabranch.backends.torch.generate import FILE, Generator
from anabranch.backends.torch.inputs import Memory, without_needless_snapshots
from anabranch.backends.torch.kernels import Stores
from anabranch.ir import Module, ops
from anabranch.ir.limits import raised_limits
from anabranch.ir.rewrite import expand_composites


@raised_limits()
def _load(generator: Generator) -> tuple[str, Callable[..., Any]]:
    source = generator.source()
    exec(compile(source, FILE, "exec"), generator.namespace)
    return source, generator.namespace[generator.functions["main"]]


def _add_frames(error: BaseException) -> None:
    """Put the user's frames in place of the generated ones, by the innermost line that has a location."""
    entry = error.__traceback__
    while entry is not None:
        frame, line, entry = entry.tb_frame, entry.tb_lineno, entry.tb_next
        if frame.f_code.co_filename == FILE and (location := frame.f_globals["locations"][line - 1]):
            error.__traceback__ = tracebacks.through(location, entry)


class TorchRunner:
    @raised_limits()
    def __init__(self, module: Module, compile_regions: bool = False) -> None:
        module = without_needless_snapshots(module)
        self._writes = any(node.op in (ops.load, ops.overwrite) for node in module.walk())
        self._module, self._compile_regions = module, compile_regions
        generator = Generator(module, compile_regions)
        self.source, self._main = _load(generator)
        self._devices = sorted({device.partition(":")[0] for device in generator.devices} - {"meta"})

    @functools.cached_property
    def _timed(self) -> Callable[..., Any]:
        return _load(Generator(self._module, self._compile_regions, timed=True))[1]

    def __call__(self, inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        inference = torch.is_inference_mode_enabled()
        if inference or any(map(torch.is_autocast_enabled, self._devices)):
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.inference_mode(False))
                for device in self._devices:
                    stack.enter_context(torch.autocast(device, enabled=False))
                return self._run(inputs, commit, inference)
        return self._run(inputs, commit, False)

    def _run(self, inputs: Sequence[Any], commit: Commit | None, inference: bool) -> Sequence[Any]:
        stores, grad = Stores(), torch.is_grad_enabled()
        stores.commit = commit
        if self._writes:
            stores.memory = Memory(targets_of(inputs, commit), inference)
        threads, allowed = torch.get_num_threads(), settings.get_num_threads()
        if grad:
            torch.set_grad_enabled(False)
        if allowed < threads:
            torch.set_num_threads(allowed)
        try:
            main = self._main if timeline.spans is None else self._timed
            return main(list(inputs), stores)[: len(self._module.main.results)]
        except BaseException as error:
            stores.flush()
            _add_frames(error)
            raise
        finally:
            if grad:
                torch.set_grad_enabled(True)
            if allowed < threads:
                torch.set_num_threads(threads)


def compile_module(module: Module, *, compile_regions: bool = False) -> TorchRunner:
    """A runner for a pure module without marks. `compile_regions` hands straight-line code to `torch.compile`."""
    decomposed = {*ops.linalg.COMPOSITES, ops.attention_gradient}
    decomposed |= {ops.bilinear, ops.bilinear_transpose, ops.bilinear_slopes}
    if any(node.op in decomposed for node in module.walk()):
        module = expand_composites(module, lambda node: node.op not in decomposed)
    return TorchRunner(module, compile_regions)
