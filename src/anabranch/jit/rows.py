"""Control flow per row of a batch.

This is plain PyTorch code. It runs as it is in eager mode, and capture interprets it like the user's own code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anabranch.capture import intrinsics
from anabranch.jit import jit

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def cond_rows(mask: torch.Tensor, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *xs: Any) -> Any:
    """Row `i` of the result is `true_fn`'s where `mask[i]`, and else `false_fn`'s.

    Each function gets only its own rows of every `x`, and is not called when it has none. For an empty batch
    `true_fn` is called on no rows, to give the result its structure.
    """
    _check_chooser("cond_rows", "mask", mask, (torch.bool,), "a bool", xs)
    sides = [("true_fn", true_fn, mask), ("false_fn", false_fn, ~mask)]
    return _route("cond_rows", sides, mask.shape[0], xs)


def switch_rows(index: torch.Tensor, functions: Sequence[Callable[..., Any]], *xs: Any) -> Any:
    """Row `i` of the result is that of `functions[index[i]]`. Otherwise as `cond_rows`."""
    _check_chooser("switch_rows", "index", index, _INDEX_DTYPES, "an integer", xs)
    count, index = len(functions), index.long()
    if count == 0:
        raise ValueError("switch_rows needs at least one function")
    wrong = (index < 0) | (index >= count)
    if wrong.any():
        raise IndexError(f"switch_rows has {count} functions, but the index holds {index[wrong][0].item()}")
    sides = [(f"functions[{k}]", function, index == k) for k, function in enumerate(functions)]
    return _route("switch_rows", sides, index.shape[0], xs)


def batch(fn: Callable[..., Any], in_dims: Any = 0, *, backend: str = "auto") -> Callable[..., Any]:
    """Turn `fn`, written for one example with any control flow, into a function of a batch.

    `in_dims` gives the axis of the rows, for all arguments or for each; None marks an argument that all rows share,
    as keyword arguments do. The results are stacked along a new first axis, and Python numbers become tensors.
    """
    if not callable(fn):
        raise TypeError(f"batch needs a function or a module, not {type(fn).__name__}")
    given = list(in_dims) if isinstance(in_dims, (tuple, list)) else [in_dims]
    if any(axis is not None and type(axis) is not int for axis in given):
        raise TypeError(f"in_dims is an int, or a tuple of ints and None, not {in_dims!r}")

    def over_rows(*args: Any, **kwargs: Any) -> Any:
        axes = list(in_dims) if isinstance(in_dims, (tuple, list)) else [in_dims for _ in args]
        return _over_rows(fn, axes, args, kwargs)

    if intrinsics.capturing():
        return over_rows
    over_rows.__name__ = over_rows.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    over_rows.__doc__ = fn.__doc__
    return jit(over_rows, backend=backend)


def _over_rows(fn: Callable[..., Any], axes: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(axes) != len(args):
        raise TypeError(f"in_dims has {len(axes)} entries, but the call has {len(args)} positional arguments")
    stacked: list[torch.Tensor] = []
    for position, axis in enumerate(axes):
        for x in [] if axis is None else _leaves(args[position]):
            if not isinstance(x, torch.Tensor):
                raise TypeError(f"argument {position} holds {_outline(x)}, which has no rows: give it None in in_dims")
            if not -x.dim() <= axis < x.dim():
                raise ValueError(f"in_dims gives axis {axis} for argument {position}, which has {x.dim()} axes")
            stacked.append(x if axis == 0 else x.movedim(axis, 0))
    if not stacked:
        raise ValueError("batch needs at least one tensor argument with rows")
    for x in stacked:
        if x.shape[0] != stacked[0].shape[0]:
            raise ValueError(f"batch needs one number of rows, not {stacked[0].shape[0]} and {x.shape[0]}")

    def one_row(*row: torch.Tensor) -> Any:
        rest = list(row)
        own = [x if axes[at] is None else _map(lambda _: rest.pop(0), x) for at, x in enumerate(args)]
        return fn(*own, **kwargs)

    if intrinsics.capturing():
        return intrinsics.map_rows(one_row, tuple(stacked), tuple([True for _ in stacked]))
    if stacked[0].shape[0] == 0:
        raise ValueError("an empty batch needs compiled code, to know the shapes of the results")
    return _map(_stack, *[one_row(*row) for row in zip(*stacked, strict=True)])


def _stack(*rows: Any) -> torch.Tensor:
    return torch.stack([torch.as_tensor(x, dtype=torch.float64 if type(x) is float else None) for x in rows])


def _check_chooser(caller: str, name: str, chooser: Any, dtypes: tuple[Any, ...], kind: str, xs: Any) -> None:
    if not isinstance(chooser, torch.Tensor) or chooser.dtype not in dtypes:
        raise TypeError(f"the {name} of {caller} is {kind} tensor, not {_describe(chooser)}")
    for x in _leaves(xs):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{caller} splits tensors, not {_describe(x)}: let the functions close over shared values")
        if chooser.dim() != 1 or x.dim() == 0 or x.shape[0] != chooser.shape[0]:
            raise ValueError(
                f"{caller} needs one {name} entry per row: the {name} is {_describe(chooser)}, "
                f"and an input is {_describe(x)}"
            )
    if not _leaves(xs):
        raise TypeError(f"{caller} needs at least one tensor to split")


def _route(caller: str, sides: list[tuple[str, Callable[..., Any], torch.Tensor]], count: int, xs: Any) -> Any:
    places = [mask.nonzero()[:, 0] for _, _, mask in sides]
    # Every side runs before the first merge, so that a scheduler finds them independent.
    parts = [_run(sides[k][1], rows, xs, k == 0 and count == 0) for k, rows in enumerate(places)]
    merged = None
    for k, part in enumerate(parts):
        if part is not None:
            merged = _merge(caller, sides[k][0], merged, part[0], places[k], count)
    if merged is None:
        raise AssertionError("some side has run")
    return merged[0]


def _run(function: Callable[..., Any], rows: torch.Tensor, xs: Any, anyway: bool) -> tuple[Any] | None:
    if rows.shape[0] > 0 or anyway:
        return (function(*_map(lambda x: x.index_select(0, rows), xs)),)
    return None


def _merge(caller: str, name: str, merged: tuple[Any] | None, part: Any, rows: torch.Tensor, count: int) -> tuple[Any]:
    for x in _leaves(part):
        if not isinstance(x, torch.Tensor) or x.dim() == 0 or x.shape[0] != rows.shape[0]:
            raise ValueError(f"{name} of {caller} got {rows.shape[0]} rows, but returned {_describe(x)}")
    whole = _map(lambda x: x.new_zeros((count, *x.shape[1:])), part) if merged is None else merged[0]
    if not _agree(whole, part):
        other = "true_fn" if name == "false_fn" else "an earlier function"
        raise ValueError(
            f"the sides of {caller} disagree: {other} returned {_describe(whole, 'rows')}, "
            f"and {name} returned {_describe(part, 'rows')}"
        )
    # The compiler makes the pure form in-place by itself.
    put = torch.Tensor.index_copy if intrinsics.capturing() else torch.Tensor.index_copy_
    return (_map(lambda x, new: put(x, 0, rows, new), whole, part),)


def _children(tree: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, or None for a leaf."""
    if tree is None:
        return {}
    if isinstance(tree, dict):
        return dict(tree.items())
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if not isinstance(tree, (torch.Tensor, int, float)) and dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _leaves(tree: Any) -> list[Any]:
    children = _children(tree)
    return [tree] if children is None else [leaf for child in children.values() for leaf in _leaves(child)]


def _map(change: Callable[..., Any], tree: Any, *others: Any) -> Any:
    children = _children(tree)
    if children is None:
        return change(tree, *others)
    rest: list[Any] = [_children(other) for other in others]
    new = {key: _map(change, child, *[other[key] for other in rest]) for key, child in children.items()}
    if tree is None or type(tree) is dict:
        return None if tree is None else new
    if isinstance(tree, (tuple, list)):
        return type(tree)(*new.values()) if hasattr(tree, "_fields") else type(tree)(list(new.values()))
    return type(tree)(**new) if dataclasses.is_dataclass(tree) else type(tree)(new)


def _agree(a: Any, b: Any) -> bool:
    first, second = _children(a), _children(b)
    if first is None or second is None:
        if first is not second or a.dtype != b.dtype or a.device != b.device or a.dim() != b.dim():
            return False
        return a.shape[1:] == b.shape[1:]
    if type(a) is not type(b) or len(first) != len(second) or any(key not in second for key in first):
        return False
    return all([_agree(child, second[key]) for key, child in first.items()])  # noqa: C419


def _outline(value: Any) -> str:
    return f"a value of type {type(value).__name__}"


def _describe(tree: Any, first: str | None = None) -> str:
    """Such as `(float32[rows, 3], None)`. With `first`, that word stands for the first size."""
    if isinstance(tree, torch.Tensor):
        sizes = [first if first and axis == 0 else f"{tree.shape[axis]}" for axis in range(tree.dim())]
        return f"{str(tree.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"
    children = _children(tree)
    if tree is None or children is None:
        return "None" if tree is None else _outline(tree)
    keyed = not isinstance(tree, (tuple, list))
    parts = [f"{key}={_describe(x, first)}" if keyed else _describe(x, first) for key, x in children.items()]
    return f"{'' if type(tree) is tuple else type(tree).__name__}({', '.join(parts)})"
