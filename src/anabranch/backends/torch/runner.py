"""Loads the generated Python, and runs it apart from the caller's grad, inference and autocast modes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from anabranch.backends.host import Commit
from anabranch.backends.torch.generate import Generator
from anabranch.backends.torch.kernels import Stores
from anabranch.ir import Module


class TorchRunner:
    def __init__(self, module: Module, compile_regions: bool = False) -> None:
        generator = Generator(module, compile_regions)
        self.source = generator.source()
        exec(compile(self.source, "<anabranch graph>", "exec"), generator.namespace)
        self._main = generator.namespace[generator.functions["main"]]
        self._devices = sorted({device.partition(":")[0] for device in generator.devices} - {"meta"})

    def __call__(self, inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        if torch.is_inference_mode_enabled() or any(map(torch.is_autocast_enabled, self._devices)):
            with contextlib.ExitStack() as stack:
                # Inference mode does not link a view to its base, which is how `kernels.ALONE` sees sharing.
                stack.enter_context(torch.inference_mode(False))
                for device in self._devices:
                    stack.enter_context(torch.autocast(device, enabled=False))
                return self(inputs, commit)
        stores, grad = Stores(), torch.is_grad_enabled()
        stores.commit = commit
        if grad:
            torch.set_grad_enabled(False)
        try:
            return self._main(list(inputs), stores)
        except BaseException:
            stores.flush()
            raise
        finally:
            if grad:
                torch.set_grad_enabled(True)


def compile_module(module: Module, *, compile_regions: bool = False) -> TorchRunner:
    """A runner for a pure module without marks. `compile_regions` hands straight-line code to `torch.compile`."""
    return TorchRunner(module, compile_regions)
