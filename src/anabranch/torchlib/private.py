"""Every use that Anabranch makes of PyTorch's private APIs.

Any release may drop one of these names, so each is looked up with `find`. A missing one must cost only its own feature:
what capture merely recognises is then never met, and what we call has a public substitute or raises an `Error`.
"""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
import types
from typing import Any

import torch

from anabranch.errors import Error

missing: list[str] = []  # The names that this PyTorch lacks.


def find(path: str, feature: str = "this call", otherwise: Any = None) -> Any:
    """The object at "module:attribute.attribute" in PyTorch, or else `otherwise`, or else a stand-in.

    The stand-in is a class, so that it can be a key, a base or a test for `isinstance`. Calling it raises.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.append(path)

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise Error(
            f"{feature} needs `{path.replace(':', '.')}`, which PyTorch {torch.__version__} does not have\n"
            "hint: upgrade Anabranch, or install an earlier PyTorch"
        )

    return type("Missing", (), {"__new__": refuse}) if otherwise is None else otherwise


_CustomOpDef = find("torch.library:CustomOpDef")
_OpOverload = find("torch._ops:OpOverload")
_OpOverloadPacket = find("torch._ops:OpOverloadPacket")
_TensorBase = torch.Tensor.__base__
_DispatchMode: Any = find("torch.utils._python_dispatch:TorchDispatchMode", "an operator without a definition")

NN = find("torch._C:_nn")
FUNCTIONS = find("torch._C:_VariableFunctions", otherwise=torch)
WEIGHT_NORM = "_weight_norm"  # What `weight_norm` parametrisations call.
GROUPED_PRODUCT = "_grouped_mm"  # What `F.grouped_mm` calls.
FUSED_ATTENTION = "_native_multi_head_attention"
FUSED_ENCODER_LAYER = "_transformer_encoder_layer_fwd"
IS_LEFT_ALIGNED = "_nested_tensor_from_mask_left_aligned"
PACK_PADDED, PAD_PACKED = "_pack_padded_sequence", "_pad_packed_sequence"
LU_WITH_INFO, FUNCTIONAL_BATCH_NORM = "_lu_with_info", "_native_batch_norm_legit"
SAFE_SOFTMAX, SOFTMAX_BACKWARD = "_safe_softmax", "_softmax_backward_data"
# What `torch.distributions` calls.
IS_ALL_TRUE, IS_ANY_TRUE = "_is_all_true", "_is_any_true"
STANDARD_GAMMA, SAMPLE_DIRICHLET, DIRICHLET_GRAD = "_standard_gamma", "_sample_dirichlet", "_dirichlet_grad"
INFER_SIZE = find("torch._C:_infer_size")
NESTED_FROM_MASK = find("torch:_nested_tensor_from_mask")
BINDINGS = (FUNCTIONS, NN, _TensorBase)
_MODULES = {"torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"}
SET_GRAD_ENABLED = find("torch._C:_set_grad_enabled", otherwise=lambda mode: torch.set_grad_enabled(mode))
# Quick tests of whether a slower, public one is needed.
ANY_AUTOCAST = find("torch._C:_is_any_autocast_enabled", otherwise=lambda: True)
FUNCTION_MODES = find("torch._C:_len_torch_function_stack", otherwise=lambda: 1)
SAVED_TENSOR_HOOKS_ARE_ALLOWED = find("torch._C._autograd:_saved_tensors_hooks_is_enabled", otherwise=lambda: True)
NEXT_NODE_NUMBER = find("torch._C._autograd:_get_sequence_nr", otherwise=lambda: None)
MODULE_CALL = torch.nn.Module.__call__
MODULE_CALL_BODY = find("torch.nn:Module._call_impl", "calling a module")  # What that calls.
# A Python class method up to PyTorch 2.13, and a built-in one after it.
_APPLY = inspect.getattr_static(torch.autograd.Function, "apply")
FUNCTION_APPLY = getattr(_APPLY, "__func__", _APPLY)
_SCRIPTED = find("torch.jit._state:_jit_caching_layer", otherwise={})
FX_CALL = find("torch.fx.graph_module:_WrappedCall.__call__")
COLLATE_SCALARS = find("torch.utils.data._utils.collate:collate_numpy_scalar_fn")
INITIALISE_LAZY = find("torch.nn.modules.lazy:LazyModuleMixin._infer_parameters")
PARSE_CONVERSION = find("torch._C._nn:_parse_to")  # Gives the device and the dtype for `Module.to`.
MODULE_CONVERSION = "_apply"  # The method through which `to`, `float` and their like reach each module.
MODULE_GLOBALS: dict[str, Any] = vars(torch.nn.modules.module)
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Objects whose attributes are found by name and never change.
NAMESPACES = (_OpOverload, _OpOverloadPacket, type(torch.ops.aten), type(torch.ops), find("torch._VF:__class__"))
# Probes that eager answers in one way, and calls that only keep statistics.
ANSWERS: dict[Any, Any] = {
    find("torch._C:_log_api_usage_once"): None,
    find("torch._C:_get_tracing_state"): None,
    find("torch._C:_is_tracing"): False,
    find("torch._C:_has_torch_function"): False,
    find("torch._C:_has_torch_function_unary"): False,
    find("torch._C:_has_torch_function_variadic"): False,
    find("torch._C:_are_functorch_transforms_active"): False,
    find("torch._C:_is_torch_function_mode_enabled"): False,
    find("torch._C:_functorch.is_batchedtensor"): False,
    find("torch._C:_functorch.is_functorch_wrapped_tensor"): False,
    find("torch._C:_functorch.is_gradtrackingtensor"): False,
    find("torch:_is_functional_tensor"): False,
    find("torch._C:_len_torch_dispatch_stack"): 0,
}
# From PyTorch 2.16, a decorator such as `no_grad()` renames its wrapper's code, for tracebacks.
ANSWERS[getattr(find("torch.utils:_contextlib"), "_set_stack_frame_name", object())] = None
CHECKS = {
    find("torch:_check"): RuntimeError,
    find("torch:_check_index"): IndexError,
    find("torch:_check_value"): ValueError,
    find("torch:_assert"): AssertionError,
}
CHECK_IS_SIZE = find("torch:_check_is_size")
RESHAPE_FROM_TENSOR, SHAPE_AS_TENSOR = find("torch:_reshape_from_tensor"), find("torch:_shape_as_tensor")
VERSION = "_version"
# What `sdpa_kernel` calls: for each kernel of attention, a function that tells if it is allowed and one that sets that.
ATTENTION_SWITCHES = {
    name: (find(f"torch._C:_get_{name}_sdp_enabled"), find(f"torch._C:_set_sdp_use_{name}"))
    for name in ("flash", "math", "mem_efficient", "cudnn", "overrideable")
}
AttentionKernel = find("torch._C:_SDPBackend")
ANSWERS[find("torch._C:_set_sdp_priority_order")] = None
MAP = find("torch._higher_order_ops:map")

# Training inside a graph.
TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
FOR_EACH = {
    getattr(torch, name): name.removeprefix("_foreach_") for name in vars(torch) if name.startswith("_foreach_")
}
GROUP_TENSORS = find("torch._C:_group_tensors_by_device_and_dtype")
CAPTURE_CHECKS = [
    function for name, function in vars(torch.optim.Optimizer).items() if name.endswith("_graph_capture_health_check")
]
WRAP_STEP = find("torch.optim:Optimizer._patch_step_function")  # The first optimiser of a class does this to it.
# A scheduler wraps its optimiser's `step`, to see that it is called. These mark the wrapper and the optimiser.
IS_WATCHED_STEP, HAS_STEPPED = "_wrapped_by_lr_sched", "_opt_called"
hidden_from_dynamo = find("torch:_disable_dynamo", otherwise=lambda function: lambda: function)
_DelayedError = find("torch._C:_functions.DelayedError", "returning a loss after its `backward()`")


def has_own_call(module: torch.nn.Module) -> bool:
    """Whether code of its class comes between a call and `forward`, and so may read the arguments in another way."""
    cls = type(module)
    return cls.__call__ is not MODULE_CALL or getattr(cls, MODULE_CALL_BODY.__name__) is not MODULE_CALL_BODY


def gathers_as_stock(optimiser_class: type) -> bool:
    """Whether a stock `step` would call no code of a subclass."""
    return getattr(getattr(optimiser_class, "_init_group", None), "__module__", "").startswith("torch.optim.")


def with_failing_backward(leaf: torch.Tensor, message: str) -> torch.Tensor:
    """An alias whose backward pass is a `RuntimeError`."""
    return _DelayedError(message, 1)(leaf)


share_storage = find("torch._C:_is_alias_of", "an operator without a definition")
# Whether the backward pass that is running was started with `retain_graph`. Keeping it is always right.
keeps_graph = find("torch._C:_autograd._get_current_graph_task_keep_graph", otherwise=lambda: True)


def is_builtin_operator(function: Any) -> bool:
    if isinstance(function, (types.MethodDescriptorType, types.WrapperDescriptorType)):
        return function.__objclass__ is _TensorBase
    if isinstance(function, types.BuiltinFunctionType):
        return function.__module__ in _MODULES or getattr(FUNCTIONS, function.__name__, None) is function
    return False


def checks_exported_inputs(module: Any) -> bool:
    """By name, since importing the class would import Dynamo, which takes seconds."""
    return (type(module).__module__, type(module).__name__) == ("torch.export._unlift", "GuardsFn")


def python_behind(scripted: Any) -> Any:
    """The function that `torch.jit.script` was given, or None for one that was traced or loaded."""
    function = getattr(scripted, "_torchdynamo_inline", None)
    return function if function and _SCRIPTED.get(function) == scripted.qualified_name else None


def library_name(function: Any) -> str | None:
    """`namespace::name` for a member of `torch.ops` or a `torch.library.custom_op`, else None."""
    if isinstance(function, _CustomOpDef):
        return function._qualname
    if isinstance(function, _OpOverload):
        return function._schema.name
    return function._qualified_op_name if isinstance(function, _OpOverloadPacket) else None


def spellings(function: Any) -> list[Any]:
    """The objects through which a program can call what `function` calls."""
    if isinstance(function, _CustomOpDef):
        return [function, function._opoverload, function._opoverload.overloadpacket]
    if isinstance(function, _OpOverloadPacket):
        return [function, *(getattr(function, name) for name in function.overloads())]
    if isinstance(function, _OpOverload) and len(function.overloadpacket.overloads()) == 1:
        return [function, function.overloadpacket]
    return [function]


def gives_one_tensor(function: Any) -> bool:
    overloads = [each for each in spellings(function) if isinstance(each, _OpOverload)]
    results = [[str(result.type) for result in overload._schema.returns] for overload in overloads]
    return ["Tensor"] in results and not any(len(each) > 1 or each == ["List[Tensor]"] for each in results)


def overload_of(function: Any) -> Any:
    return function._opoverload if isinstance(function, _CustomOpDef) else function


class _ConvertsNothing(_DispatchMode):
    class Stop(Exception):
        pass

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._to_copy.default and args[0].numel():
            raise self.Stop
        return operator(*args, **kwargs or {})


def without_conversions(function: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors for which a call of the function converts nothing. Any other call is stopped before it does."""
    found = []
    for x in tensors:
        with contextlib.suppress(_ConvertsNothing.Stop), _ConvertsNothing():
            function(x)
            found.append(x)
    return found


class Watcher(_DispatchMode):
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


def versions(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return [x._version for x in tensors]
    except RuntimeError:  # An inference tensor has none.
        return list(map(version, tensors))


_STORAGE_USERS = find("torch._C:_storage_Use_Count", otherwise=lambda storage: None)


def is_only_user_of_memory(x: torch.Tensor) -> bool:
    """Whether no other tensor, array or process can see it. The storage's Python object counts as a second user."""
    storage = x.untyped_storage()
    is_private = storage.resizable() and not (x.is_cpu and storage.is_shared())
    return is_private and _STORAGE_USERS(getattr(storage, "_cdata", 0)) == 2


def is_setting(function: Any) -> bool:
    """Whether a built-in function only reports how PyTorch is configured."""
    name = getattr(function, "__name__", "")
    return getattr(torch._C, name, None) is function and name.startswith(
        ("_get_", "_has_", "_is_", "_cuda_getDeviceCount")
    )


def without_tracking(function: types.FunctionType) -> Any:
    """`torch.compile` wraps some methods of modules and optimisers in bookkeeping that no program can see."""
    if function.__module__ == "torch._dynamo.mutation_guard" and function.__name__.startswith("patched_"):
        return inspect.getclosurevars(function).nonlocals[function.__name__.removeprefix("patched_")]
    while function.__globals__.get("__name__") == "torch._dynamo.eval_frame" and function.__code__.co_name == "_fn":
        inner = inspect.getclosurevars(function).nonlocals.get("fn")
        if type(inner) is not types.FunctionType or not hasattr(function, "_torchdynamo_disable"):
            break
        function = inner
    return function


def was_made_since(x: torch.Tensor, number: int | None) -> bool:
    """Whether its `grad_fn` is certainly newer than this answer of `NEXT_NODE_NUMBER`, on this thread."""
    return number is not None and x.grad_fn is not None and x.grad_fn._sequence_nr() >= number


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


_set_creation_meta = find("torch._C:_autograd._set_creation_meta", otherwise=lambda tensor, meta: None)
_PLAIN_VIEW = find("torch._C:_autograd.CreationMeta.DEFAULT")


def allow_writes_to_view(tensor: torch.Tensor) -> None:
    """Without this, PyTorch raises at a write to a view that an `autograd.Function` has returned, or to its base."""
    _set_creation_meta(tensor, _PLAIN_VIEW)


def address_of_generator(generator: torch.Generator) -> int | None:
    """Of the C++ object. Without it, native code calls PyTorch for each draw."""
    return getattr(generator, "_cdata", None)


# Autograd's engine, as the nodes of a call with several results need it.
BACKWARD_PASS = find("torch._C:_current_graph_task_id", "a call with several results that require grad")
after_backward = find(
    "torch.autograd:Variable._execution_engine.queue_callback", "a call with several results that require grad"
)
_takes_all_gradients = find("torch.autograd:_is_checkpoint_valid", otherwise=lambda: False)
_RUN_BACKWARD = getattr(find("torch.autograd.graph:_engine_run_backward"), "__code__", None)
_active_ddp = find("torch.nn.parallel:DistributedDataParallel._get_active_ddp_module", otherwise=lambda: None)


def requested_nodes() -> set[Any] | None:
    """The nodes of the `inputs` of the backward pass that is running. None on a thread that did not start it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _RUN_BACKWARD:
        frame = frame.f_back
    if frame is None:
        return set() if _takes_all_gradients() else None
    _, _, _, inputs, *_ = frame.f_locals["args"]
    return {x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in inputs or ()}


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def note_hooks(function: Any, attribute: str) -> None:
    """A node of this `autograd.Function` sets the attribute on itself when it is given a hook."""

    def noting(register: Any) -> Any:
        def note_and_register(node: Any, hook: Any) -> Any:
            setattr(node, attribute, True)
            return register(node, hook)

        return note_and_register

    for name in ("register_hook", "register_prehook"):
        setattr(function._backward_cls, name, noting(getattr(function._backward_cls, name)))


def awaits_all_gradients() -> bool:
    """Whether this runs in the forward pass of a `DistributedDataParallel` that does not look for unused parameters."""
    wrapper = _active_ddp()
    return wrapper is not None and not wrapper.find_unused_parameters


# PyTorch's tools that watch or transform each operation.
DISPATCH_MODES = find("torch._C:_len_torch_dispatch_stack", otherwise=int)
TRANSFORMS = find("torch._C:_are_functorch_transforms_active", otherwise=bool)
TRACING = find("torch._C:_is_tracing", otherwise=torch.jit.is_tracing)
FORWARD_MODE = vars(torch.autograd.forward_ad), "_current_level"  # A slot that holds -1 outside a `dual_level`.
_function_modes = find("torch.overrides:_get_current_function_mode_stack", otherwise=list)
_DeviceContext = find("torch.utils._device:DeviceContext")
is_batched_gradient = find("torch._C:_functorch.is_legacy_batchedtensor", otherwise=lambda tensor: False)
_FRAMES = find("torch._C:_dynamo.eval_frame", otherwise=False)


def active_tool() -> str | None:
    """The name of a tool that must see each operation of this thread, if there is one."""
    if TRANSFORMS():
        return "a `torch.func` transform"
    if TRACING():
        return "`torch.jit.trace`"
    if DISPATCH_MODES():
        return "a `TorchDispatchMode`, such as that of `torch.export`"
    if FUNCTION_MODES() and not all(isinstance(mode, _DeviceContext) for mode in _function_modes()):
        return "a `TorchFunctionMode`"
    return "forward-mode differentiation" if FORWARD_MODE[0].get(FORWARD_MODE[1], -1) >= 0 else None


def hide_from_dynamo(function: Any) -> None:
    """What `torch.compiler.disable` does, without its wrapper at each call and its seconds of imports."""
    function._torchdynamo_disable = True
    if _FRAMES:
        skip = _FRAMES._FrameAction.SKIP
        _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(skip, skip))


_add_suffixes = find("torch._tensor_str:_add_suffixes", "printing a tensor that requires grad")


def with_suffix(text: str, suffix: str) -> str:
    """A tensor's `repr` with one more entry, such as `grad_fn=...`, laid out as PyTorch would."""
    return _add_suffixes(text.removesuffix(")"), [suffix], len("tensor("), False)


COMPILER_HINT = "_dynamo_"  # How the attributes begin with which `mark_static_address` and its kin mark a tensor.
