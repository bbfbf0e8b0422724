"""The torch executor: a pure module as generated Python that calls PyTorch's kernels, on any device."""

from anabranch.backends.torch.runner import TorchRunner, compile_module

__all__ = ["TorchRunner", "compile_module"]
