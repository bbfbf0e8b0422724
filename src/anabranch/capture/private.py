"""Every use that capture makes of PyTorch's private names."""

from __future__ import annotations

from typing import Any

import torch
from torch._higher_order_ops import map as _map
from torch.nn.modules import module as _module

SET_GRAD_ENABLED = torch._C._set_grad_enabled
ANY_AUTOCAST = torch._C._is_any_autocast_enabled
FUNCTION_MODES = torch._C._len_torch_function_stack
MODULE_CALL = torch.nn.Module._wrapped_call_impl
MODULE_GLOBALS: dict[str, Any] = vars(_module)
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Objects whose attributes are found by name and never change.
NAMESPACES = (
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
    torch._ops._OpNamespace,
    type(torch.ops),
    type(torch._VF),
)
# Probes that eager answers in one way, and calls that only keep statistics.
ANSWERS: dict[Any, Any] = {
    torch._C._log_api_usage_once: None,
    torch._C._get_tracing_state: None,
    torch._C._is_tracing: False,
    torch._C._has_torch_function: False,
    torch._C._has_torch_function_unary: False,
    torch._C._has_torch_function_variadic: False,
    torch._C._are_functorch_transforms_active: False,
    torch._C._is_torch_function_mode_enabled: False,
    torch._C._functorch.is_batchedtensor: False,
    torch._is_functional_tensor: False,
    torch._C._len_torch_dispatch_stack: 0,
}
CHECKS = {
    torch._check: RuntimeError,
    torch._check_index: IndexError,
    torch._check_value: ValueError,
    torch._assert: AssertionError,
}
CHECK_IS_SIZE = torch._check_is_size
MAP = _map


def is_setting(function: Any) -> bool:
    """Whether a built-in function only reports how PyTorch is configured."""
    name = getattr(function, "__name__", "")
    return getattr(torch._C, name, None) is function and name.startswith(
        ("_get_", "_has_", "_is_", "_cuda_getDeviceCount")
    )


def version(tensor: torch.Tensor) -> int:
    """A number that changes with every write that autograd can see."""
    return -1 if tensor.is_inference() else tensor._version
