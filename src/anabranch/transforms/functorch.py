"""`torch.func` inside captured code, as plain PyTorch code over the graph's own gradients and batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import builtin, replaces, unwraps
from anabranch.capture.interpreter.machine import Machine
from anabranch.capture.interpreter.values import Attributes
from anabranch.torchlib import private
from anabranch.transforms.gradients import ArgumentNumbers, argument_places, detached, differentiate, map_tree, variable

Function = Callable[..., Any]


def _transform(public: Function) -> Callable[[Function], Function]:
    """It stands for the transform, and for the functions that the transform has made outside the captured code."""
    return lambda function: replaces(public)(unwraps(public(len))(function))


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(found.append, tree)
    return found


def _like(tree: Any, leaves: Any) -> Any:
    rest = list(leaves)
    return map_tree(lambda _: rest.pop(0), tree)


def _outward(tree: Any) -> Any:
    return tree if torch.is_grad_enabled() else map_tree(detached, tree)


def _pull(outputs: list[Any], inputs: list[Any], cotangents: list[Any]) -> Any:
    if [(y.shape, y.is_complex()) for y in outputs] != [(g.shape, g.is_complex()) for g in cotangents]:
        raise RuntimeError("the tangents or cotangents differ in number or shape from the tensors that they belong to")
    with torch.enable_grad():
        seeds = [g.to(y.dtype) for y, g in zip(outputs, cotangents, strict=True)]
        return torch.autograd.grad(outputs, inputs, seeds, create_graph=True, materialize_grads=True)


def _forward(func: Function, args: Any, places: list[int], has_aux: bool) -> tuple[Any, Any, Any]:
    """The variables for the arguments at these places, the result, and what goes with it."""
    arguments = list(args)
    with torch.enable_grad():
        for place in places:
            arguments[place] = map_tree(variable, args[place])
        inputs = map_tree(lambda x: x, tuple([arguments[place] for place in places]))
        result = func(*arguments)
        intrinsics.require_unwritten(tuple(_leaves(inputs)))
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError("with has_aux=True, the function must return a pair (output, aux)")
    outputs, aux = result if has_aux else (result, None)
    for y in _leaves(outputs) or [None]:
        if not isinstance(y, torch.Tensor) or not (y.is_floating_point() or y.is_complex()):
            raise RuntimeError("a function that is differentiated must return floating-point tensors")
    return inputs, outputs, aux


def _in_forward_mode(func: Function, places: list[int]) -> Function:
    def marked(*args: Any) -> Any:
        return intrinsics.in_forward_mode(tuple(_leaves([args[place] for place in places])), func, *args)

    return marked


def _transposed(outputs: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """A pullback is linear in its cotangents, so its own pullback is the forward derivative."""
    cotangents = [intrinsics.watch(torch.zeros_like(y)) for y in outputs]
    return list(_pull(outputs, inputs, cotangents)), cotangents


@_transform(torch.func.grad_and_value)
def _grad_and_value(func: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    return lambda *args, **kwargs: differentiate(func, argnums, has_aux, args, kwargs)[::-1]


@_transform(torch.func.grad)
def _grad(func: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Function:
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = differentiate(func, argnums, has_aux, args, kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


@replaces(torch.func.vjp)
def _vjp(func: Function, *primals: Any, has_aux: bool = False) -> Any:
    inputs, outputs, aux = _forward(func, primals, list(range(len(primals))), has_aux)
    ys, xs = _leaves(outputs), _leaves(inputs)

    def pullback(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        found = _like(inputs, _pull(ys, xs, _matched(outputs, cotangents)))
        return _outward(found) if create_graph is None else found if create_graph else map_tree(detached, found)

    return (_outward(outputs), pullback, _outward(aux)) if has_aux else (_outward(outputs), pullback)


@replaces(torch.func.jvp)
def _jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> Any:
    if not isinstance(primals, tuple) or not isinstance(tangents, tuple):
        raise RuntimeError("jvp(f, primals, tangents): the primals and the tangents must be tuples")
    if strict:
        intrinsics.refuse("`torch.func.jvp` with `strict=True` is not supported")
    places = list(range(len(primals)))
    inputs, outputs, aux = _forward(_in_forward_mode(func, places), primals, places, has_aux)
    pushed = _like(outputs, _pull(*_transposed(_leaves(outputs), _leaves(inputs)), _matched(inputs, tangents)))
    return _outward((outputs, pushed, aux) if has_aux else (outputs, pushed))


def _matched(tree: Any, other: Any, repeats: bool = False) -> list[Any]:
    """What `other` has for each leaf of `tree`. If it `repeats`, one of its leaves may stand for a whole branch."""
    if not isinstance(other, (tuple, list, dict)) and (repeats or not isinstance(tree, (tuple, list, dict))):
        return [other for _ in _leaves(tree)]
    if isinstance(tree, dict) and isinstance(other, dict) and sorted(tree) == sorted(other):
        if list(tree) != list(other):
            intrinsics.refuse("two dicts that `torch.func` matches have their keys in different orders")
        return [leaf for key in tree for leaf in _matched(tree[key], other[key], repeats)]
    if isinstance(tree, (tuple, list)) and isinstance(other, (tuple, list)) and len(tree) == len(other):
        return [leaf for pair in zip(tree, other, strict=True) for leaf in _matched(*pair, repeats)]
    raise (ValueError if repeats else RuntimeError)("two nests of tensors that belong together differ in structure")


def _blocks(y: torch.Tensor, inputs: list[Any]) -> Any:
    """The derivative of `y` by each input, with the axes of `y` first."""
    if y.dim() == 0:
        return _pull([y], inputs, [torch.ones_like(y)])
    places = torch.arange(y.numel(), device=y.device).view(y.shape)
    blocks = [x.new_zeros((y.numel(), *x.shape)) for x in inputs]
    for place in range(y.numel()):
        for block, row in zip(blocks, _pull([y], inputs, [places == place]), strict=True):
            block[place] = row
    return [block.view((*y.shape, *x.shape)) for block, x in zip(blocks, inputs, strict=True)]


def _jacobian(func: Function, argnums: ArgumentNumbers, has_aux: bool, is_forward: bool) -> Function:
    def jacobian(*args: Any) -> Any:
        places = argument_places(argnums, len(args))
        inputs, outputs, aux = _forward(_in_forward_mode(func, places) if is_forward else func, args, places, has_aux)
        ys, xs = _leaves(outputs), _leaves(inputs)
        if any([x.is_complex() for x in (*xs, *ys)]):  # noqa: C419
            raise RuntimeError("a Jacobian is taken of real tensors only")
        with torch.enable_grad():
            if is_forward:
                pulled, cotangents = _transposed(ys, xs)
                columns = [_blocks(g, cotangents) for g in pulled]
                rows = [
                    [_first_axes_last(column[at], x.dim()) for column, x in zip(columns, xs, strict=True)]
                    for at, _ in enumerate(ys)
                ]
            else:
                rows = [_blocks(y, xs) for y in ys]
        found = _like(outputs, [_like(inputs if isinstance(argnums, tuple) else inputs[0], row) for row in rows])
        return _outward((found, aux) if has_aux else found)

    return jacobian


def _first_axes_last(x: torch.Tensor, count: int) -> torch.Tensor:
    return x.permute((*range(count, x.dim()), *range(count)))


@_transform(torch.func.jacrev)
def _jacrev(func: Function, argnums: ArgumentNumbers = 0, *, has_aux: bool = False, chunk_size: Any = None) -> Function:
    return _jacobian(func, argnums, has_aux, False)


@_transform(torch.func.jacfwd)
def _jacfwd(func: Function, argnums: ArgumentNumbers = 0, has_aux: bool = False, *, randomness: str = "error") -> Any:
    return _jacobian(func, argnums, has_aux, True)


@replaces(torch.func.hessian)
def _hessian(func: Function, argnums: ArgumentNumbers = 0) -> Function:
    """Eager's outer derivative is in forward mode."""

    def first(*args: Any) -> Any:
        return _in_forward_mode(_jacrev(func, argnums), argument_places(argnums, len(args)))(*args)

    return _jacrev(first, argnums)


@_transform(torch.func.vmap)
def _vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: Any = None
) -> Function:
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = _matched(args, in_dims, repeats=True)
        given, sizes = _leaves(args), []
        for place, axis in enumerate(axes):
            if axis is not None:
                x = given[place]
                if not isinstance(x, torch.Tensor) or not -x.dim() <= axis < x.dim():
                    raise ValueError(f"vmap: an input has no axis {axis} to map over")
                given[place] = x.movedim(axis, 0)
                sizes.append(x.shape[axis])
        if not sizes or any([size != sizes[0] for size in sizes]):  # noqa: C419
            raise ValueError("vmap: Expected all tensors to have the same size in the mapped dimension")

        def one_row(*row: Any) -> Any:
            return map_tree(_tensor, func(*_like(args, row), **kwargs))

        stacked = intrinsics.map_rows(one_row, tuple(given), tuple([axis is not None for axis in axes]))
        is_wrapped = isinstance(stacked, torch.Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1
        places = _matched(stacked, out_dims[0] if is_wrapped else out_dims, repeats=True)
        if None in places:
            intrinsics.refuse("`vmap` with None in `out_dims` is not supported")
        return _like(stacked, [y.movedim(0, axis) for y, axis in zip(_leaves(stacked), places, strict=True)])

    return mapped


def _tensor(y: Any) -> torch.Tensor:
    if not isinstance(y, torch.Tensor):
        raise ValueError("vmap: the function must only return Tensors")
    return y


@replaces(intrinsics.map_rows)
def _row_by_row(function: Function, args: tuple[Any, ...], batched: tuple[bool, ...]) -> Any:
    """For a function that takes a gradient of what was computed outside it."""

    def row(place: int) -> Any:
        return function(*[x[place] if has_rows else x for x, has_rows in zip(args, batched, strict=True)])

    count, first = args[batched.index(True)].shape[0], row(0)
    stacked = [torch.as_tensor(y).expand((count, *torch.as_tensor(y).shape)).contiguous() for y in _leaves(first)]
    for place in range(1, count):
        for whole, y in zip(stacked, _leaves(row(place)), strict=True):
            whole[place] = y
    return _like(first, stacked)


def _swap(table: dict[str, Any], name: str, value: Any) -> Any:
    """Set an entry and give what it held. The caller puts that back, so the entry is no state of the program."""
    old, table[name] = table[name], value
    return old


@builtin(_swap)
def _swap_in_the_heap(m: Machine, table: Any, name: str, value: Any) -> Any:
    owner, key = (table.parts[0], name) if type(table) is Attributes else (table, (name,))
    old = m.heap.read(owner, key)
    m.swapped.setdefault((id(owner), key), old)
    m.heap.put((id(owner), key), value)
    return old


def _table(module: torch.nn.Module, path: str) -> tuple[Any, str]:
    prefix, _, name = path.rpartition(".")
    own = vars(module.get_submodule(prefix))
    for table in private.MODULE_TABLES[:2]:
        if name in own[table]:
            return own[table], name
    return own, name


@replaces(torch.func.functional_call)
def _functional_call(
    module: Any,
    parameter_and_buffer_dicts: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    given = parameter_and_buffer_dicts
    pairs = [pair for each in ([given] if isinstance(given, dict) else given) for pair in each.items()]
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("a name appeared in multiple dictionaries; behavior of functional call is ambiguous")
    own = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    chosen: dict[Any, Any] = {}
    for name, tensor in own.items() if tie_weights else ():
        if name in values and chosen.setdefault(tensor, values[name]) is not values[name]:
            raise ValueError(f"functional_call got multiple values for `{name}` and a tensor that is tied to it")
    values.update({name: chosen[tensor] for name, tensor in own.items() if tie_weights and tensor in chosen})
    if strict and sorted(values) != sorted(own):
        raise RuntimeError("Error(s) in reparametrizing: the names are not those of the parameters and buffers")
    slots = {name: _table(module, name) for name in values}
    originals = {name: _swap(*slot, values[name]) for name, slot in slots.items()}
    try:
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
    finally:
        for name, slot in slots.items():
            last = _swap(*slot, originals[name])
            if isinstance(given, dict) and name in given and not intrinsics.certainly_same(last, values[name]):
                given[name] = last
