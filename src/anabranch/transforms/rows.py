"""Control flow per row of a batch.

This is plain PyTorch code. It runs as it is in eager mode, and capture interprets it like the user's own code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anabranch.capture import intrinsics
from anabranch.jit import jit

_HOLE = "\0"
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def cond_rows(mask: torch.Tensor, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *xs: Any) -> Any:
    """Row `i` of the result is `true_fn`'s where `mask[i]`, and else `false_fn`'s.

    Each function gets only its own rows of every `x`, and is not called when it has none. For an empty batch
    `true_fn` is called on no rows, to give the result its structure.
    """
    inputs = _flatten(xs)
    _check_chooser("cond_rows", "mask", mask, (torch.bool,), "a bool", inputs)
    sides = [("true_fn", true_fn, mask), ("false_fn", false_fn, ~mask)]
    return _route("cond_rows", sides, mask.shape[0], inputs)


def switch_rows(index: torch.Tensor, functions: Sequence[Callable[..., Any]], *xs: Any) -> Any:
    """Row `i` of the result is that of `functions[index[i]]`. Otherwise as `cond_rows`."""
    inputs = _flatten(xs)
    _check_chooser("switch_rows", "index", index, _INDEX_DTYPES, "an integer", inputs)
    count, index = len(functions), index.long()
    if count == 0:
        raise ValueError("switch_rows needs at least one function")
    wrong = (index < 0) | (index >= count)
    if wrong.any():
        raise IndexError(f"switch_rows has {count} functions, but the index holds {index[wrong][0].item()}")
    sides = [(f"functions[{k}]", function, index == k) for k, function in enumerate(functions)]
    return _route("switch_rows", sides, index.shape[0], inputs)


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
    trees = [None if axis is None else _flatten(args[at]) for at, axis in enumerate(axes)]
    stacked: list[torch.Tensor] = []
    for at, tree in enumerate(trees):
        for x in () if tree is None else tree.leaves:
            if not isinstance(x, torch.Tensor):
                raise TypeError(f"argument {at} holds {_describe(x)}, which has no rows: give it None in in_dims")
            if not -x.dim() <= axes[at] < x.dim():
                raise ValueError(f"in_dims gives axis {axes[at]} for argument {at}, which has {x.dim()} axes")
            stacked.append(x if axes[at] == 0 else x.movedim(axes[at], 0))
    if not stacked:
        raise ValueError("batch needs at least one tensor argument with rows")
    for x in stacked:
        if x.shape[0] != stacked[0].shape[0]:
            raise ValueError(f"batch needs one number of rows, not {stacked[0].shape[0]} and {x.shape[0]}")

    def one_row(*row: torch.Tensor) -> Any:
        rest = list(row)
        return fn(*[args[at] if tree is None else _build(tree.plan, rest) for at, tree in enumerate(trees)], **kwargs)

    if intrinsics.capturing():
        return intrinsics.map_rows(one_row, tuple(stacked), (True,) * len(stacked))
    return _stack([_flatten(one_row(*row)) for row in zip(*stacked, strict=True)])


def _stack(rows: list[_Flat]) -> Any:
    """The eager meaning of `batch`, for when compilation is switched off."""
    if not rows:
        raise ValueError("an empty batch needs compiled code, to know the shapes of the results")
    if any(row.form != rows[0].form for row in rows):
        raise ValueError("batch cannot stack results whose structure differs from row to row")
    tensors = [[torch.as_tensor(x, dtype=torch.float64 if type(x) is float else None) for x in r.leaves] for r in rows]
    return _build(rows[0].plan, [torch.stack(column) for column in zip(*tensors, strict=True)])


def _check_chooser(caller: str, name: str, chooser: Any, dtypes: tuple[Any, ...], kind: str, xs: _Flat) -> None:
    if not isinstance(chooser, torch.Tensor) or chooser.dtype not in dtypes:
        raise TypeError(f"the {name} of {caller} is {kind} tensor, not {_describe(chooser)}")
    if not xs.leaves:
        raise TypeError(f"{caller} needs at least one tensor to split")
    for x in xs.leaves:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{caller} splits tensors, not {_describe(x)}: let the functions close over shared values")
        if chooser.dim() != 1 or x.dim() == 0 or x.shape[0] != chooser.shape[0]:
            raise ValueError(
                f"{caller} needs one {name} entry per row: the {name} is {_describe(chooser)}, "
                f"and an input is {_describe(x)}"
            )


def _route(caller: str, sides: list[tuple[str, Callable[..., Any], torch.Tensor]], count: int, xs: _Flat) -> Any:
    places = [mask.nonzero()[:, 0] for _, _, mask in sides]
    # Every side runs before the first merge, so that a scheduler finds them independent.
    parts = [_run(caller, sides[k], rows, xs, k == 0 and count == 0) for k, rows in enumerate(places)]
    merged = None
    for k, part in enumerate(parts):
        if part is not None:
            merged = _merge(caller, sides[k][0], merged, part, places[k], count)
    if merged is None:
        raise AssertionError("some side has run")
    return _build(merged.plan, list(merged.leaves))


def _run(caller: str, side: tuple[Any, ...], rows: torch.Tensor, xs: _Flat, anyway: bool) -> _Flat | None:
    if rows.shape[0] == 0 and not anyway:
        return None
    part = _flatten(side[1](*_build(xs.plan, [x.index_select(0, rows) for x in xs.leaves])))
    for x in part.leaves:
        if not isinstance(x, torch.Tensor) or x.dim() == 0 or x.shape[0] != rows.shape[0]:
            raise ValueError(f"{side[0]} of {caller} got {rows.shape[0]} rows, but returned {_describe(x)}")
    return part


def _merge(caller: str, name: str, merged: _Flat | None, part: _Flat, rows: torch.Tensor, count: int) -> _Flat:
    if merged is None:
        return _put(tuple([x.new_zeros((count, *x.shape[1:])) for x in part.leaves]), part, rows)
    if merged.form != part.form or not _agree(merged.leaves, part.leaves):
        other = "true_fn" if name == "false_fn" else "an earlier function"
        raise ValueError(
            f"the sides of {caller} disagree: {other} returned {_describe_rows(merged)}, "
            f"and {name} returned {_describe_rows(part)}"
        )
    return _put(merged.leaves, part, rows)


def _put(wholes: tuple[Any, ...], part: _Flat, rows: torch.Tensor) -> _Flat:
    # The compiler makes the pure form in-place by itself.
    put = torch.Tensor.index_copy if intrinsics.capturing() else torch.Tensor.index_copy_
    return _Flat(tuple([put(whole, 0, rows, part.leaves[at]) for at, whole in enumerate(wholes)]), part.plan, part.form)


def _agree(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    for a, b in zip(first, second, strict=True):
        if a.dtype != b.dtype or a.device != b.device or a.dim() != b.dim() or a.shape[1:] != b.shape[1:]:
            return False
    return True


class _Flat(NamedTuple):
    """A nest of tuples, lists, dicts and dataclasses, taken apart."""

    leaves: tuple[Any, ...]
    plan: Any  # None for a leaf, else the class, the keys and the plan for each.
    form: str  # The nest in words, with `_HOLE` for each leaf.


def _flatten(tree: Any) -> _Flat:
    if isinstance(tree, (torch.Tensor, int, float)):
        return _Flat((tree,), None, _HOLE)
    keys: tuple[Any, ...]
    if tree is None or isinstance(tree, (tuple, list)):
        keys, children = (), [] if tree is None else list(tree)
    elif isinstance(tree, dict):
        keys, children = tuple(tree), [tree[key] for key in sorted(tree, key=repr)]
    elif dataclasses.is_dataclass(tree):
        keys = tuple([field.name for field in dataclasses.fields(tree)])
        children = [getattr(tree, key) for key in sorted(keys, key=repr)]
    else:
        return _Flat((tree,), None, _HOLE)
    parts, labels = [_flatten(child) for child in children], [f"{key}=" for key in sorted(keys, key=repr)]
    inside = ", ".join([(labels[at] if keys else "") + part.form for at, part in enumerate(parts)])
    form = "None" if tree is None else f"{'' if type(tree) is tuple else type(tree).__name__}({inside})"
    plan = type(tree), keys, tuple([part.plan for part in parts])
    return _Flat(tuple([leaf for part in parts for leaf in part.leaves]), plan, form)


def _build(plan: Any, leaves: list[Any]) -> Any:
    """The nest again. It takes its leaves off the front of the list."""
    if plan is None:
        return leaves.pop(0)
    cls, keys, plans = plan
    children = [leaves.pop(0) if inner is None else _build(inner, leaves) for inner in plans]
    if cls is type(None) or issubclass(cls, (tuple, list)):
        return None if cls is type(None) else cls(*children) if hasattr(cls, "_fields") else cls(children)
    order = sorted(keys, key=repr)
    named = {key: children[order.index(key)] for key in keys}
    return named if cls is dict else cls(**named) if hasattr(cls, "__dataclass_fields__") else cls(named)


def _describe(x: Any, first: str = "") -> str:
    """Such as `float32[8, 3]`. With `first`, that word stands for the first size."""
    if not isinstance(x, torch.Tensor):
        return f"a value of type {type(x).__name__}"
    sizes = [first if first and axis == 0 else f"{x.shape[axis]}" for axis in range(x.dim())]
    return f"{str(x.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"


def _describe_rows(flat: _Flat) -> str:
    pieces = flat.form.split(_HOLE)
    return "".join([pieces[at] + _describe(x, "rows") for at, x in enumerate(flat.leaves)]) + pieces[-1]
