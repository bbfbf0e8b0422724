"""Every use that Anabranch makes of PyTorch's private APIs."""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch
from torch._higher_order_ops import map as _map
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.nn.modules import module as _module
from torch.utils._python_dispatch import TorchDispatchMode

NN: Any = torch._C._nn
FUNCTIONS: Any = torch._C._VariableFunctions
WEIGHT_NORM = "_weight_norm"  # What `weight_norm` parametrisations call.
BINDINGS = (FUNCTIONS, NN, torch._C.TensorBase)
_MODULES = {"torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"}
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ANY_AUTOCAST = torch._C._is_any_autocast_enabled
FUNCTION_MODES = torch._C._len_torch_function_stack
MODULE_CALL = torch.nn.Module._wrapped_call_impl
# A Python class method up to PyTorch 2.13, and a built-in one after it.
_APPLY = vars(torch.autograd.Function)["apply"]
FUNCTION_APPLY = getattr(_APPLY, "__func__", _APPLY)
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
BASE = "_base"  # The attribute of a view that holds the tensor that it is a view of.


def is_builtin_operator(function: Any) -> bool:
    if isinstance(function, (types.MethodDescriptorType, types.WrapperDescriptorType)):
        return function.__objclass__ is torch._C.TensorBase
    if isinstance(function, types.BuiltinFunctionType):
        return function.__module__ in _MODULES or getattr(FUNCTIONS, function.__name__, None) is function
    return False


def library_name(function: Any) -> str | None:
    """`namespace::name` for a member of `torch.ops` or a `torch.library.custom_op`, else None."""
    if isinstance(function, CustomOpDef):
        return function._qualname
    if isinstance(function, OpOverload):
        return function._schema.name
    return function._qualified_op_name if isinstance(function, OpOverloadPacket) else None


def spellings(function: Any) -> list[Any]:
    """The objects through which a program can call what `function` calls."""
    if isinstance(function, CustomOpDef):
        return [function, function._opoverload, function._opoverload.overloadpacket]
    if isinstance(function, OpOverloadPacket):
        return [function, *(getattr(function, name) for name in function.overloads())]
    if isinstance(function, OpOverload) and len(function.overloadpacket.overloads()) == 1:
        return [function, function.overloadpacket]
    return [function]


def gives_one_tensor(function: Any) -> bool:
    overloads = [each for each in spellings(function) if isinstance(each, OpOverload)]
    results = [[str(result.type) for result in overload._schema.returns] for overload in overloads]
    return ["Tensor"] in results and not any(len(each) > 1 or each == ["List[Tensor]"] for each in results)


def overload_of(function: Any) -> Any:
    return function._opoverload if isinstance(function, CustomOpDef) else function


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


class Watcher(TorchDispatchMode):
    """Notes what the kernels under a call do besides giving results."""

    def __init__(self) -> None:
        super().__init__()
        self.has_effect = False
        self.written: list[torch.Tensor] = []
        self.untracked: list[torch.Tensor] = []  # Those of the written tensors that get no gradient history.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first use imports Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = func._schema, kwargs or {}
        # Nothing is known of what a custom operator does inside.
        self.has_effect |= torch.Tag.nondeterministic_seeded in func.tags or func.namespace not in ("aten", "prims")
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        for argument in schema.arguments:
            declared = argument.alias_info is not None and argument.alias_info.is_write
            # The batch norm kernels update their statistics without saying so.
            statistic = argument.name in ("running_mean", "running_var")
            if declared or (statistic and given.get("training")):
                value = given.get(argument.name)
                values = value if isinstance(value, (list, tuple)) else [value]
                tensors = [item for item in values if isinstance(item, torch.Tensor)]
                self.written += tensors
                self.untracked += tensors if statistic else []
        return func(*args, **kwargs)


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return -1 if tensor.is_inference() else tensor._version


def keeps_graph() -> bool:
    """Whether the backward pass that is running was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_setting(function: Any) -> bool:
    """Whether a built-in function only reports how PyTorch is configured."""
    name = getattr(function, "__name__", "")
    return getattr(torch._C, name, None) is function and name.startswith(
        ("_get_", "_has_", "_is_", "_cuda_getDeviceCount")
    )


def without_tracking(function: types.FunctionType) -> Any:
    """Once `torch.compile` has run, `Module.__init__` is wrapped in bookkeeping that no program can see."""
    if function.__module__ == "torch._dynamo.mutation_guard" and function.__name__ == "patched_init":
        return inspect.getclosurevars(function).nonlocals["init"]
    return function


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return getattr(tensor, BASE)


def places_in_memory(tensor: torch.Tensor) -> list[int]:
    """The cache lines that describe a tensor. They are only ever prefetched, so a wrong one does no harm."""
    storage = tensor.untyped_storage()._cdata
    return [*range(tensor._cdata, tensor._cdata + 193, 64), storage + 16]
