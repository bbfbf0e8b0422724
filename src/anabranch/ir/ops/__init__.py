"""Every operation, by family. A name that is a Python keyword or built-in ends in an underscore."""

# ruff: noqa: F401
from anabranch.ir.op import const
from anabranch.ir.ops import linalg
from anabranch.ir.ops.arithmetic import apply, kind_of, known, like, product
from anabranch.ir.ops.complex_numbers import (
    COMPLEX_OF,
    REAL_OF,
    angle,
    complex_,
    conj,
    fft,
    from_pairs,
    hypot,
    imag,
    modulus,
    pairs_of,
    real,
    to_pairs,
)
from anabranch.ir.ops.composites import (
    attention,
    attention_gradient,
    conv,
    gelu,
    gelu_slope,
    grouped_attention,
    layer_norm,
    linear,
    logsumexp,
    max_pool,
    narrow_matmul,
    relu,
    silu,
    softmax,
    windows,
)
from anabranch.ir.ops.control import PROBED_ERRORS, call, if_, loop, probe
from anabranch.ir.ops.draws import sample
from anabranch.ir.ops.effects import check, emit, opaque, store
from anabranch.ir.ops.elementwise import (
    abs_,
    acos,
    acosh,
    add,
    and_,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cast,
    ceil,
    copysign,
    cos,
    cosh,
    div,
    eq,
    erf,
    erfc,
    exp,
    expm1,
    floor,
    floordiv,
    fmod,
    le,
    lgamma,
    log,
    log1p,
    log2,
    lt,
    maximum,
    minimum,
    mod,
    mul,
    ne,
    neg,
    not_,
    or_,
    pow_,
    round_,
    rsqrt,
    shl,
    shr,
    sigmoid,
    sin,
    sinh,
    sqrt,
    sub,
    tan,
    tanh,
    trunc,
    where,
    xor,
)
from anabranch.ir.ops.images import conv_transpose, conv_weight_gradient, max_pool_gradient, normalise, overlap_add
from anabranch.ir.ops.inputs import load, overwrite, snapshot
from anabranch.ir.ops.lists import (
    list_append,
    list_cat,
    list_concat,
    list_delete,
    list_get,
    list_insert,
    list_len,
    list_new,
    list_set,
    list_slice,
    list_stack,
    list_tensor,
)
from anabranch.ir.ops.memory import arranged, as_strided, clone, contiguous, gather_view, has_order, view, write
from anabranch.ir.ops.movement import (
    concat,
    expand,
    flip,
    index,
    index_put,
    nonzero,
    permute,
    reshape,
    select,
    slice_,
    unsqueeze,
    update,
)
from anabranch.ir.ops.reductions import arg_reduce, argsort, matmul, reduce, scan, sum_to
from anabranch.ir.ops.sampling import bilinear, bilinear_slopes, bilinear_transpose
from anabranch.ir.ops.scalars import scalar
from anabranch.ir.ops.tensors import bernoulli, constant, full, iota, item, random, size, to_device, undefined
from anabranch.ir.ops.transforms import (
    batch_call,
    checkpoint,
    custom_gradient,
    detach,
    gradient,
    keep_history,
    requires_grad,
    tap,
    watch,
)
