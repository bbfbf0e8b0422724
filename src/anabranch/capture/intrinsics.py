"""Functions that mean something of their own under capture. Code of the library calls them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

TWO_NANS = "a NaN equals only itself here, and the graph does not know whether these two are one object"


def capturing() -> bool:
    """True when the caller is being captured."""
    return False


def map_rows(function: Callable[..., Any], args: tuple[Any, ...], batched: tuple[bool, ...]) -> Any:
    """Call `function` on each row of the `batched` arguments, and stack the results."""
    raise RuntimeError("`map_rows` has a meaning only under capture")


def watch(x: torch.Tensor) -> torch.Tensor:
    """`x` as a variable of its own for `torch.autograd.grad`, with its history kept."""
    raise RuntimeError("`watch` has a meaning only under capture")


def require_unwritten(variables: tuple[torch.Tensor, ...]) -> None:
    """Refuse the program if it has written to one of these results of `watch`, with gradients on."""


def in_forward_mode(variables: tuple[torch.Tensor, ...], function: Callable[..., Any], *args: Any) -> Any:
    """A call that eager differentiates in forward mode, by these variables."""
    raise RuntimeError("`in_forward_mode` has a meaning only under capture")


def become(x: torch.Tensor, new: torch.Tensor, with_views: bool = False) -> torch.Tensor:
    """Make `x` the tensor `new`, in place. `with_views` says that its views follow it to the new storage."""
    raise RuntimeError("`become` has a meaning only under capture")


def keeps_shape(is_same: bool) -> bool:
    """Whether a `resize_` does nothing. Where the graph cannot follow one, it is the run that refuses any other."""
    return is_same


def afresh(function: Callable[..., Any], *args: Any) -> Any:
    """A call whose loops do not start from the types that they had in earlier calls from this place."""
    return function(*args)


def default_of(table: Any) -> Any:
    """A new value for a `defaultdict`. All count as made where the first was, so that they can share a pool."""
    return table.default_factory()


def of_rank(x: torch.Tensor, rank: int) -> Any:
    """`x` or None. Under capture, a tensor that this gives is known to have that rank."""
    return x if x.dim() == rank else None


def is_plain_data(x: torch.Tensor) -> bool:
    """Whether only a run can tell if this requires grad. A run in which it does cannot copy it, and fails here."""
    raise RuntimeError("`is_plain_data` has a meaning only under capture")


def root_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that this is a view or an alias of, or itself."""
    raise RuntimeError("`root_of` has a meaning only under capture")


def viewed_like(root: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The view of `root` that `x` is of its own."""
    raise RuntimeError("`viewed_like` has a meaning only under capture")


def is_whole(x: torch.Tensor) -> bool:
    """Whether `x` is row-major, and not known to be a part of a larger tensor."""
    raise RuntimeError("`is_whole` has a meaning only under capture")


def certainly_same(a: Any, b: Any) -> bool:
    """`a is b`, which under capture is also false where only a run could tell."""
    return a is b


def may_be_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether only a run could tell if `a is b`."""
    return False


def answer_of(function: Any, *args: Any) -> Any:
    """The result of a function from outside that has no effect. Under capture, the guards call it again."""
    return function(*args)


def has_class(value: Any, classes: tuple[type, ...]) -> bool:
    """Whether it is of one of these very classes. Under capture, that opens no branch."""
    return type(value) in classes


def is_items_view(value: Any) -> bool:
    return isinstance(value, type({}.items()))


def address(value: Any) -> int:
    """`id(value)`, for an object that is kept as a key."""
    return id(value)


def result_of(iterator: Any) -> Any:
    """What an iterator that has just ended returned: the value of `yield from`."""
    raise RuntimeError("`result_of` has a meaning only under capture")


def code_points(text: str) -> list[int]:
    return list(map(ord, text))


def string_of(codes: list[int]) -> str:
    return "".join(map(chr, codes))


def character(code: int) -> str:
    return chr(code)


def sift(kept: list[bool], *others: list[Any]) -> None:
    """Delete from all these lists the positions at which `kept` is false."""
    for items in (*others, kept):
        items[:] = [item for item, is_kept in zip(items, kept, strict=True) if is_kept]


def require(condition: bool, cause: str) -> None:
    """Refuse unless the condition holds. Where only a run can tell, it is the run that refuses."""
    if not condition:
        raise RuntimeError(cause)


def new_hook_key() -> Any:
    """A key that no table of hooks has."""
    raise RuntimeError("`new_hook_key` has a meaning only under capture")


def refuse(cause: str) -> Any:
    """Stop the capture."""
    raise RuntimeError(cause)


def swap_inference(mode: bool | None) -> bool | None:
    """Set inference mode, and give what it was set to. None stands for the mode in which the call began."""
    raise RuntimeError("`swap_inference` has a meaning only under capture")


def caches_weights() -> bool:
    """The `cache_enabled` of the innermost `autocast` block."""
    return torch.is_autocast_cache_enabled()


def open_weight_cache(context: Any, caches: bool) -> Any:
    """An `autocast` block begins. Gives what is needed to close it."""
    raise RuntimeError("`open_weight_cache` has a meaning only under capture")


def close_weight_cache(context: Any, outer: Any) -> None:
    raise RuntimeError("`close_weight_cache` has a meaning only under capture")


def set_autocast(state: tuple[tuple[str, torch.dtype], ...]) -> None:
    """Set the device types on which autocast is on, with their dtypes."""
    raise RuntimeError("`set_autocast` has a meaning only under capture")


def get_autocast() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
