"""NumPy's views, copies and reductions over tensors, with NumPy's classes of errors.

Each public function takes tensors for the arrays. It gives a tensor, or None for a call that is left to NumPy.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import replaces


def _ints(given: tuple[Any, ...]) -> list[int]:
    return [int(size) for size in (given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given)]


def _unravelled(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([position // math.prod(shape[axis + 1 :]) % shape[axis] for axis in range(len(shape))])


@replaces(np.ndindex)
def _ndindex(*given: Any) -> Iterator[tuple[int, ...]]:
    shape = tuple(_ints(given))
    if min([0, *shape]) < 0:
        raise ValueError("negative dimensions are not allowed")
    return (_unravelled(position, shape) for position in range(math.prod(shape)))


@replaces(np.ndenumerate)
def _ndenumerate(arr: Any) -> Iterator[Any]:
    array = np.asarray(arr)
    return ((index, array[index]) for index in _ndindex(array.shape))


MAX_UNROLLED = 64


def _elements(array: Any, shape: tuple[int, ...]) -> list[Any]:
    """Many numbers make a loop of the graph, also if they are constants."""
    flat = np.broadcast_to(array, shape).ravel()
    is_large = intrinsics.certainly_same(flat.size > MAX_UNROLLED, True) and flat.dtype.kind in "bif"
    return (torch.tensor(flat) if is_large else flat).tolist()


def _type_code(value: Any) -> str:
    intrinsics.require(value is not None, "the function of `np.vectorize` returns None")
    return np.asarray(0 if value is None else value).dtype.char


@replaces(np.vectorize.__call__)
def _vectorized(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function of the program, which may read what changes and have effects."""
    if self.signature is not None or self.cache:
        intrinsics.refuse("`np.vectorize` has a `signature` or a `cache`")
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    arrays = {key: np.asarray(value) for key, value in given.items() if key not in (self.excluded or ())}

    def call(row: Sequence[Any]) -> Any:
        values = {**given, **dict(zip(arrays, row, strict=True))}
        return self.pyfunc(*[values[place] for place in range(len(args))], **{name: values[name] for name in kwargs})

    first = None if self.otypes else call([array.flat[0] for array in arrays.values()])
    codes = self.otypes or [_type_code(part) for part in (first if isinstance(first, tuple) else (first,))]
    shape = np.broadcast_shapes(*[array.shape for array in arrays.values()])
    results = [call(row) for row in zip(*[_elements(array, shape) for array in arrays.values()], strict=True)]
    if len(codes) == 1:
        return np.array(results, dtype=codes[0]).reshape(shape)
    return tuple([np.array([row[at] for row in results], dtype=code).reshape(shape) for at, code in enumerate(codes)])


@replaces(np.vectorize)
def _vectorize(
    pyfunc: Any, otypes: Any = None, doc: Any = None, excluded: Any = None, cache: bool = False, signature: Any = None
) -> Any:
    made = types.SimpleNamespace(pyfunc=pyfunc, otypes=otypes, excluded=excluded, cache=cache, signature=signature)
    return functools.partial(_vectorized, made)


class Flat:
    """`array.flat`. This one takes the array itself."""

    def __init__(self, base: Any) -> None:
        self.base, self.index = base, 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Flat:
        return self

    def __next__(self) -> Any:
        if self.index >= self.base.size:
            raise StopIteration
        self.index += 1
        return self.base[_unravelled(self.index - 1, self.base.shape)]

    def _place(self, key: Any) -> tuple[int, ...]:
        if not -self.base.size <= key < self.base.size:
            raise IndexError(f"index {key} is out of bounds for size {self.base.size}")
        return _unravelled(int(key) % self.base.size, self.base.shape)

    def __getitem__(self, key: Any) -> Any:
        self.index = 0
        return self.base[self._place(key)] if _is_int(key) else self.base.flatten()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if not _is_int(key):
            intrinsics.refuse("`flat` of a NumPy array is written with an index that is no int")
        self.index, self.base[self._place(key)] = 0, value

    def __eq__(self, other: Any) -> Any:
        return self.base.flatten() == other


def _is_count(sections: Any) -> bool:
    return np.isscalar(sections) or (isinstance(sections, np.ndarray) and not sections.ndim)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    """This and the other splits take the array itself."""
    length = ary.shape[axis]
    if _is_count(indices_or_sections):
        count = int(indices_or_sections)
        if count <= 0:
            raise ValueError("number sections must be larger than 0.")
        cuts = [place * (length // count) + min(place, length % count) for place in range(1, count)]
    else:
        cuts = [int(cut) for cut in indices_or_sections]
    before = (slice(None),) * (axis % ary.ndim)
    return [ary[(*before, slice(start, end))] for start, end in zip([0, *cuts], [*cuts, length], strict=True)]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if _is_count(indices_or_sections) and ary.shape[axis] % int(indices_or_sections):
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, indices_or_sections, axis)


def hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return split(ary, indices_or_sections, int(ary.ndim > 1)) if ary.ndim else None


def vsplit(ary: Any, indices_or_sections: Any) -> Any:
    return split(ary, indices_or_sections) if ary.ndim > 1 else None


def swap_error_settings(settings: tuple[Any, ...]) -> tuple[Any, ...]:
    """Set the arguments of the `errstate` blocks that are open, as pairs, and give what they were."""
    raise RuntimeError("`swap_error_settings` has a meaning only under capture")


class ErrorState:
    """What the graph computes itself warns of nothing, so this matters only to the calls that NumPy makes."""

    def __init__(self, **settings: Any) -> None:
        if not all([value in ("ignore", "warn", None) for value in settings.values()]):  # noqa: C419
            intrinsics.refuse("`np.errstate` asks for more than a warning")
        self.settings = tuple([pair for pair in settings.items() if pair[1] is not None])

    def __enter__(self) -> None:
        self.outer = swap_error_settings(())
        swap_error_settings(self.settings if "all" in dict(self.settings) else self.outer + self.settings)

    def __exit__(self, *error: Any) -> None:
        swap_error_settings(self.outer)


replaces(np.errstate)(lambda **settings: ErrorState(**settings))


def _is_int(key: Any) -> bool:
    return type(key) is int or isinstance(key, np.integer)


def reshape(x: torch.Tensor, *shape: Any) -> Any:
    if any([torch.is_tensor(size) for size in shape]):  # noqa: C419
        return None
    sizes = _ints(shape)
    product = math.prod(sizes)
    if (product != x.numel()) if product >= 0 else (x.numel() % -product != 0):
        raise ValueError(f"cannot reshape array of size {x.numel()} into the shape that was asked for")
    return x.reshape(sizes)


def ravel(x: torch.Tensor) -> Any:
    return x.contiguous().view(-1)


def flatten(x: torch.Tensor) -> Any:
    return copy(x).view(-1)


def copy(x: torch.Tensor) -> Any:
    return x.clone(memory_format=torch.contiguous_format)


def transpose(x: torch.Tensor, *axes: Any) -> Any:
    order = _ints(axes) if axes and axes[0] is not None else list(range(x.dim()))[::-1]
    return x.permute(order) if len(order) == x.dim() else None


def swapaxes(x: torch.Tensor, axis1: int, axis2: int) -> Any:
    return x.transpose(axis1, axis2)


def expand_dims(x: torch.Tensor, axis: Any) -> Any:
    return x.unsqueeze(axis) if isinstance(axis, int) else None


def squeeze(x: torch.Tensor, axis: Any = None) -> Any:
    if axis is None:
        return x.squeeze()
    if not isinstance(axis, int):
        return None
    if x.size(axis) != 1:
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return x.squeeze(axis)


def require_broadcast(a: torch.Tensor, b: torch.Tensor) -> None:
    for axis in range(-min(a.dim(), b.dim()), 0):
        if (a.size(axis) != b.size(axis)) & (a.size(axis) != 1) & (b.size(axis) != 1):
            raise ValueError("operands could not be broadcast together")


def assign(target: torch.Tensor, value: torch.Tensor) -> None:
    """The value has no more axes than the target. NumPy reads all of it first, so the two may overlap."""
    for axis in range(-value.dim(), 0):
        if (value.size(axis) != target.size(axis)) & (value.size(axis) != 1):
            raise ValueError("could not broadcast the input array into the shape of the output")
    target.copy_(value.clone())


def reduce(function: Any, dtype: torch.dtype, x: torch.Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    if not x.dim() or axis == ():
        return None
    return function(x.to(dtype), tuple(range(x.dim())) if axis is None else axis, keepdims).to(dtype)


def extreme(function: Any, dtype: torch.dtype, x: torch.Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    if not x.dim() or not (axis is None or isinstance(axis, int)) or x.dtype is torch.bool:
        return None
    if (x.numel() if axis is None else x.size(axis)) == 0:
        raise ValueError("zero-size array to a reduction operation which has no identity")
    return function(x, keepdim=keepdims) if axis is None else function(x, axis, keepdims)
