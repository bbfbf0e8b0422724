"""What `torch.autocast` does to the operands of each operator. The lists follow the `torch.amp` reference."""

from __future__ import annotations

import functools
from typing import Any

from anabranch.ir import DType, Value, current
from anabranch.torchlib import private
from anabranch.torchlib.arguments import is_tensor, map_leaves, values_in
from anabranch.torchlib.context import MODE, Decline
from anabranch.torchlib.convert import to_dtype
from anabranch.torchlib.promotion import cast

_LOWER = """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution matmul __matmul__
    __rmatmul__ mm bmm addmm addbmm baddbmm linear prelu scaled_dot_product_attention vecdot"""
_LOSSES = """binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div l1_loss
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss_nd poisson_nll_loss
    smooth_l1_loss soft_margin_loss triplet_margin_loss cdist"""
# Operators made of others that autocast treats differently. PyTorch itself runs these, as opaque nodes.
_MIXED = """einsum tensordot inner multi_dot matrix_power bilinear cov corrcoef lstm gru rnn_tanh rnn_relu lstm_cell
    gru_cell rnn_tanh_cell rnn_relu_cell cross_entropy_loss index_copy pinv"""
_RULES = {
    "cpu": {
        "lower": f"{_LOWER} {private.FUSED_ATTENTION} {private.FUSED_ENCODER_LAYER}",  # By way of their products.
        "float32": f"""{_LOSSES} binary_cross_entropy avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d
            max_unpool2d max_unpool3d grid_sample grid_sampler prod quantile nanquantile trace""",
        "mixed": _MIXED,
    },
    "cuda": {
        "lower": f"{_LOWER} mv addmv addr",
        "float32": f"""{_LOSSES} acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow
            __pow__ __rpow__ __rtruediv__ softplus layer_norm group_norm rms_norm cosine_similarity dist pdist renorm
            logsumexp softmax log_softmax softmin sum prod cumsum cumprod norm normalize""",
        "mixed": f"""{_MIXED} binary_cross_entropy interpolate addcdiv addcmul atan2 cross dot vdot grid_sample
            index_put scatter_add""",
    },
}
_POLICIES = {
    device: {name: policy for policy, names in rules.items() for name in names.split()}
    for device, rules in _RULES.items()
}


def _is_eligible(device: str, x: Value) -> bool:
    on_device = is_tensor(x) and x.device.partition(":")[0] == device
    return on_device and x.dtype.is_float and x.dtype is not DType.float64


def _convert(device: str, dtype: DType, x: Value) -> Value:
    if not _is_eligible(device, x):
        return x
    converted = cast(x, dtype)
    if x.dtype is DType.float32 and dtype is not DType.float32 and converted.node is not None:
        current().under_autocast.add(converted.node)
    return converted


def apply(name: str, arguments: Any) -> Any:
    """The arguments as the operator gets them."""
    for device, lower in MODE.get().autocast:
        if not any(_is_eligible(device, x) for x in values_in(arguments)):
            continue
        policy = _POLICIES[device].get(name) if device in _POLICIES else "mixed"
        if policy == "mixed":
            raise Decline
        if policy is not None:
            dtype = to_dtype(lower) if policy == "lower" else DType.float32
            arguments = map_leaves(functools.partial(_convert, device, dtype), arguments)
    return arguments
