"""The kernels of the C runtime, called directly on PyTorch's tensors."""

import ctypes
import functools

import torch

from anabranch.backends.native.build import link
from anabranch.ir.ops.reductions import TIES

ACTIVATIONS = [
    lambda x: x,
    torch.relu,
    torch.nn.functional.gelu,
    functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    torch.nn.functional.silu,
    torch.tanh,
    torch.sigmoid,
]
FILES = {f"ab_{verb}_{dtype}": f"matmul_{dtype}.c" for verb in ("matmul", "pack") for dtype in ("f32", "f64")}
FILES |= {f"ab_{method}": f"conv_{method}.c" for method in ("indirect", "depthwise", "winograd", "scatter")}
FILES |= {"ab_max_pool_gradient": "pool_gradient.c", "ab_max_pool": "pool.c", "ab_argsort": "sort.c"}
FILES |= {f"ab_{name}": f"{name}.c" for name in ("conv", "attention", "random")}
ELEMENTS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64]


@functools.cache
def function(name, header):
    file = next(file for start, file in FILES.items() if name.startswith(start))
    library = link.load([link.Unit(f'#include "{header}"\nvoid *used = (void *){name};', calls=(file,))])
    return getattr(library, name)


def thread_pool():
    return link.load_shared("thread_pool.c")


def address(tensor):
    return 0 if tensor is None else tensor.data_ptr()


def words(*values):
    """A C structure whose fields all lie 8 bytes apart."""
    return (ctypes.c_int64 * len(values))(*(value if isinstance(value, int) else address(value) for value in values))


def arguments(*values):
    return [ctypes.c_int64(word) for word in words(*values)]


def pack(b):
    packer = function("ab_pack_f32" if b.dtype == torch.float32 else "ab_pack_f64", "matmul.h")
    packer.restype = ctypes.c_void_p
    return packer(*arguments(0, b, *b.shape, *b.stride()))


def prepare_matmul(a, b, bias=None, addend=None, activation=0, packed=0):
    """A call that computes the product, and the tensor that it writes. The leading axes of both are the same."""
    (*batch, m, k), n = a.shape, b.shape[-1]
    c = torch.full((*batch, m, n), 77, dtype=a.dtype)
    axes = words(*(word for axis, size in enumerate(batch) for word in (size, a.stride(axis), b.stride(axis))))
    operands = (a, *a.stride()[-2:], b, *b.stride()[-2:], c, n)
    product = words(m, n, k, *operands, bias, addend, activation, packed, len(batch), ctypes.addressof(axes))
    product.keep = axes, a, b, bias, addend
    return functools.partial(function(f"ab_matmul_f{8 * a.element_size()}", "matmul.h"), product), c


def matmul(*operands, **options):
    call, c = prepare_matmul(*operands, **options)
    assert call() == 0
    return c


def _windows(x, kernel, stride, padding, dilation):
    geometry = zip(x.shape[2:], kernel, stride, padding, dilation, strict=True)
    output = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in geometry]
    fields = [(x.shape[2:], 1), (output, 1), (kernel, 1), (stride, 1), (padding, 0), (dilation, 1)]
    return output, [size for each, absent in fields for size in (*each[-2:], each[0] if len(each) > 2 else absent)]


def prepare_conv(x, weight, stride, padding, dilation, groups, scale=None, bias=None, addend=None, activation=0):
    output, windows = _windows(x, weight.shape[2:], stride, padding, dilation)
    y = torch.full((len(x), len(weight), *output), 77.0)
    convolution = words(*x.shape[:2], len(weight), groups, *windows, x, weight, scale, bias, addend, activation, y)
    return functools.partial(function("ab_conv_f32", "kernels.h"), convolution), y


def convolve(name, x, weight, geometry, groups, first, second, like, *epilogue):
    """A kernel of conv.h for the convolution of `x` by `weight`, on two operands."""
    y, windows = torch.full_like(like, 77), _windows(x, weight.shape[2:], *geometry)[1]
    convolution = words(*x.shape[:2], len(weight), groups, *windows, first, second, *(epilogue or [0] * 4), y)
    assert function(f"ab_{name}_f32", "conv.h")(convolution) == 0
    return y


def max_pool_gradient(g, x, *geometry):
    y, windows = torch.full_like(x, 77), words(*_windows(x, *geometry)[1])
    assert function("ab_max_pool_gradient_f32", "conv.h")(windows, *arguments(x.shape[0] * x.shape[1], g, x, y)) == 0
    return y


def max_pool(x, *geometry):
    output, windows = _windows(x, *geometry)
    y = torch.full((*x.shape[:2], *output), 77.0)
    assert function("ab_max_pool_f32", "kernels.h")(words(*windows), *arguments(x.shape[0] * x.shape[1], x, y)) == 0
    return y


def prepare_attention(q, k, v, mask, causal, scale):
    y = torch.full((*q.shape[:3], v.shape[3]), 77.0)
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    operands = [word for x in (q, k, v, mask) for word in (x, *((0,) * 4 if x is None else x.stride()))]
    flags = (mask is not None and mask.dtype == torch.bool) | causal << 32
    scale_bits = torch.tensor(scale).view(torch.int32).item()
    attention = words(
        *q.shape[:3], k.shape[2], q.shape[3], v.shape[3], *operands, flags, scale_bits, y, *y.stride()[:3]
    )
    return functools.partial(function("ab_attention_f32", "kernels.h"), attention), y


def argsort(x, count, descending):
    positions = torch.full((x.shape[0], count, x.shape[2]), -1)
    operands = arguments(ELEMENTS.index(x.dtype), x, *x.shape, count, descending, TIES.index("stable"), positions)
    assert function("ab_argsort", "kernels.h")(*operands) == 0
    return positions
