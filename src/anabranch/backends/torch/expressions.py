"""The Python expression for each operation that has no region and changes nothing in place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from anabranch.backends.torch import linalg
from anabranch.errors import BackendError
from anabranch.ir import DType, Node, Value, ops, sizes
from anabranch.ir.ops.movement import INDEX_ERRORS
from anabranch.ir.ops.scalars import FUNCTIONS

_RENAMED = {
    "floordiv": "floor_divide",
    "mod": "remainder",
    "not": "bitwise_not",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "shl": "bitwise_left_shift",
    "shr": "bitwise_right_shift",
}
_SCALAR_OPERATORS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "floordiv": "{} // {}"},
    **{"mod": "{} % {}", "neg": "-{}", "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "not {}"},
    **{"eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "where": "{1} if {0} else {2}"},
}
# The kernels that take a Python number on the right, and those that take one on the left.
_NUMBER_RIGHT = {name: name for name in "add sub mul div eq ne lt le pow fmod".split()}
_NUMBER_RIGHT |= {"floordiv": "floor_divide", "mod": "remainder", "maximum": "clamp_min", "minimum": "clamp_max"}
_NUMBER_LEFT = {"add": "add", "mul": "mul", "sub": "rsub", "eq": "eq", "ne": "ne", "lt": "gt", "le": "ge"}
_NUMBER_LEFT |= {"maximum": "clamp_min", "minimum": "clamp_max"}
_TEMPLATES = {
    "permute": "{0}.permute({dims})",
    "unsqueeze": "{0}.unsqueeze({axis})",
    "select": "{0}.select({axis}, {1})",
    "flip": "{0}.flip({axes})",
    "concat": "torch.cat([{all}], {axis})",
    "clone": "{0}.clone()",
    "nonzero": "{0}.nonzero()",
    "matmul": "{0}.matmul({1})",
    "size": "{0}.shape[{axis}]",
    "item": "{0}.item()",
    "cast": "{0}.to({dtype})",
    "to_device": "{0}.to({device})",
    "iota": "torch.arange({0}, device={device})",
    "bernoulli": "torch.bernoulli({0})",
    "sample": "kernels.SAMPLERS[{kind}]({all})",
    "silu": "F.silu({0})",
    "gelu_slope": "torch.ops.aten.gelu_backward(torch.ones_like({0}), {0})",
    "logsumexp": "{0}.logsumexp({axis}, True)",
    "linear": "F.linear({all})",
    "attention": "kernels.attention({all}, causal={causal})",
    "max_pool": "kernels.max_pool({0}, {kernel}, {stride}, {padding}, {dilation})",
    "real": "{0}.real.clone()",
    "imag": "{0}.imag.clone()",
    "conj": "{0}.conj_physical()",
    "modulus": "{0}.abs()",
    "to_pairs": "kernels.as_pairs({0})",
    "from_pairs": "kernels.as_complex({0})",
    "fft": "kernels.fft({0}, {1}, {kind})",
    "max_pool_gradient": "kernels.max_pool_gradient({all}, {kernel}, {stride}, {padding}, {dilation})",
    "conv_transpose": "kernels.conv_transpose({all}, geometry=({stride}, {padding}, {dilation}, {groups}))",
    "conv_weight_gradient": "kernels.conv_weight_gradient({all}, geometry=({stride}, {padding}, {dilation}, {groups}))",
    "normalise": "kernels.normalise({all})",
    "list_len": "len({0})",
    "list_get": "{0}[{1}]",
    "list_slice": "kernels.list_slice({all})",
    "list_stack": "torch.stack({0})",
    "list_cat": "torch.cat({0}, {axis})",
}


def filling(value: Value) -> Value | None:
    """The number behind a tensor of rank 0, if a kernel converts it to the tensor's dtype as `full` does."""
    if value.node is None or value.node.op is not ops.full or value.rank:
        return None
    number, dtype = value.node.operands[0], value.dtype
    if dtype.is_float:
        return number
    if number.type.kind is not int or not dtype.is_integer:
        return None
    return number if dtype is DType.int64 or (number.constant is not None and 0 <= number.constant < 128) else None


def number_place(node: Node) -> int | None:
    """Which operand of an elementwise node goes to the kernel as a Python number, and so is never put on a device."""
    name = node.op.name
    places = (2, 1) if name == "where" else (1,) * (name in _NUMBER_RIGHT) + (0,) * (name in _NUMBER_LEFT)
    for place in places:
        number = filling(node.operands[place])
        if number is None:
            continue
        known, dtype = number.constant, node.operands[place].dtype
        if name in ("where", "maximum", "minimum", "pow"):  # These refuse a number that the dtype cannot hold.
            if known is None or math.isnan(known) or 6e4 < abs(known) < math.inf:
                continue
            if name == "pow" and known < 0 and not dtype.is_float:
                continue
        return place
    return None


class Expressions:
    """Users' objects and text never enter the source: `bind` puts them in the namespace, under a made-up name."""

    def __init__(self, name: Callable[[Value], str], bind: Callable[[Any], str]) -> None:
        self.name, self.bind = name, bind

    def of(self, node: Node) -> str:
        operands = [self.name(operand) for operand in node.operands]
        method = getattr(self, f"_{node.op.name}", None)
        if method is not None:
            return method(node, *operands, **node.attrs)
        if node.op.name in _TEMPLATES:
            attrs = {name: self.attribute(name, value) for name, value in node.attrs.items()}
            return _TEMPLATES[node.op.name].format(*operands, all=", ".join(operands), **attrs)
        if node.op in ops.linalg.PRIMITIVES:
            options = (f"{name}={self.attribute(name, value)}" for name, value in node.attrs.items())
            return f"{self.bind(getattr(linalg, node.op.name))}({', '.join([*operands, *options])})"
        if node.op.elementwise:
            return self.elementwise(node, operands)
        raise BackendError(f"the torch executor takes pure modules without marks, and this one has `{node.op.name}`")

    def attribute(self, name: str, value: Any) -> str:
        if name == "device":
            return self.bind(torch.device(value))
        if isinstance(value, DType):
            return f"torch.{value}"
        if isinstance(value, tuple):
            return repr(tuple(map(int, value)))
        return repr(value) if type(value) in (int, bool) else self.bind(value)

    def options(self, value: Value) -> str:
        return f"dtype=torch.{value.dtype}, device={self.attribute('device', value.device)}"

    def shape(self, operands: list[Value]) -> str:
        text = f"({''.join(self.name(size) + ', ' for size in operands)})"
        return text if all(sizes.at_most(0, size.type.value) for size in operands) else f"kernels.sizes{text}"

    def window(self, node: Node, x: str, bounds: list[Value]) -> str:
        picks = [":"] * (max(node.attrs["axes"], default=0) + 1)
        for place, axis in enumerate(node.attrs["axes"]):
            start, count, step = map(self.name, bounds[3 * place : 3 * place + 3])
            if node.fallible:
                x = f"kernels.window({x}, {axis:d}, {start}, {count}, {step})"
            picks[axis] = f"{start}:{start} + {count}" + ("" if step == "1" else f" * {step}:{step}")
        return x if node.fallible or not bounds else f"{x}[{', '.join(picks)}]"

    def indexing(self, node: Node) -> str:
        return f"{node.attrs['wrap']:d}, {self.bind(INDEX_ERRORS[node.attrs['error']])}"

    def elementwise(self, node: Node, operands: list[str]) -> str:
        name, place = node.op.name, number_place(node)
        if place is not None:
            tensor = node.operands[place]
            number = filling(tensor)
            assert number is not None
            operands[place] = self.name(number)
            if tensor.dtype.is_float and number.type.kind is bool:
                operands[place] = f"float({operands[place]})"
            if name != "where":
                name, operands = (_NUMBER_RIGHT[name], operands) if place else (_NUMBER_LEFT[name], operands[::-1])
        return f"torch.{_RENAMED.get(name, name)}({', '.join(operands)})"

    def _scalar(self, node: Node, *operands: str, fn: str) -> str:
        if fn in _SCALAR_OPERATORS:
            return _SCALAR_OPERATORS[fn].format(*operands)
        return f"{self.bind(FUNCTIONS[fn][0])}({', '.join(operands)})"

    def _full(self, node: Node, value: str, *shape: str, dtype: DType, device: str) -> str:
        return f"kernels.full({self.shape(node.operands[1:])}, {value}, {self.options(node.result)})"

    def _random(self, node: Node, a: str, b: str, *shape: str, kind: str, dtype: DType, device: str) -> str:
        extent, options = self.shape(node.operands[2:]), self.options(node.result)
        return f"kernels.random({self.bind(kind)}, {a}, {b}, {extent}, {options})"

    def _reshape(self, node: Node, x: str, *shape: str) -> str:
        return f"{x}.reshape({self.shape(node.operands[1:])})"

    def _expand(self, node: Node, x: str, *shape: str) -> str:
        return f"{x}.expand({self.shape(node.operands[1:])})"

    def _sum_to(self, node: Node, x: str, *shape: str) -> str:
        return f"{x}.sum_to_size({self.shape(node.operands[1:])}).to(torch.{node.result.dtype})"

    def _slice(self, node: Node, x: str, *bounds: str, axes: tuple[int, ...]) -> str:
        return self.window(node, x, node.operands[1:])

    def _index(self, node: Node, x: str, *indices: str, wrap: bool, error: str) -> str:
        if wrap and error == "IndexError":
            return f"{x}[{', '.join(indices)}]"
        return f"kernels.index({x}, ({', '.join(indices)},), {self.indexing(node)})"

    def _reduce(self, node: Node, x: str, *, fn: str, axes: tuple[int, ...]) -> str:
        if not axes:
            return x
        dims = self.attribute("axes", axes)
        if fn == "prod":
            return f"kernels.product({x}, {dims})"
        if fn == "sum":
            return f"{x}.sum({dims}, dtype=torch.{node.result.dtype})"
        return f"{x}.{ {'max': 'amax', 'min': 'amin', 'any': 'any', 'all': 'all'}[fn] }({dims})"

    def _arg_reduce(self, node: Node, x: str, *, fn: str, axis: int) -> str:
        return f"{x}.{'max' if fn == 'max' else 'min'}({axis:d})"

    def _scan(self, node: Node, x: str, *, fn: str, axis: int) -> str:
        if fn == "rounded_sum":
            return f"kernels.rounded_sum({x}, {axis:d})"
        if fn in ("max", "min"):
            return f"{x}.cum{fn}({axis:d})[0]"
        return f"{x}.{'cumsum' if fn == 'sum' else 'cumprod'}({axis:d}, dtype=torch.{node.result.dtype})"

    def _gelu(self, node: Node, x: str, *, approximate: bool) -> str:
        return f"F.gelu({x}, approximate={'tanh' if approximate else 'none'!r})"

    def _softmax(self, node: Node, x: str, *, axis: int, log: bool) -> str:
        return f"{x}.{'log_softmax' if log else 'softmax'}({axis:d})"

    def _layer_norm(self, node: Node, x: str, *affine: str, eps: float) -> str:
        return f"F.layer_norm({', '.join([x, f'{x}.shape[-1:]', *affine])}, eps={self.bind(eps)})"

    def _argsort(self, node: Node, x: str, count: str, axis: int, descending: bool, ties: str = "stable") -> str:
        return f"kernels.argsort({x}, {count}, {axis:d}, {bool(descending)}, {self.bind(ties)})"

    def _conv(self, node: Node, x: str, weight: str, bias: str = "None", **attrs: Any) -> str:
        geometry = ", ".join(self.attribute(name, attrs[name]) for name in ("stride", "padding", "dilation", "groups"))
        return f"F.conv{node.result.rank - 2}d({x}, {weight}, {bias}, {geometry})"

    def _list_new(self, node: Node, *items: str, item: Any) -> str:
        return f"[{', '.join(items)}]"

    def _list_tensor(self, node: Node, items: str, *, dtype: DType, device: str) -> str:
        wide = "float64" if node.operands[0].type.item.kind is float else "int64"
        return f"kernels.list_tensor({items}, torch.{wide}, {self.options(node.result)})"
