"""Tensors in returned lists of lists have eager's identity, sharing, strides and gradients."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import anabranch as ab


def twice(x, count, rows):
    return [[x * i] * 2 for i in range(count)]


def patches(x, count, rows):
    return [[x[i : i + 1, j:] if j else None for j in range(count)] for i in range(count)]


def transposed(x, count, rows):
    return [[(x * j).T for j in range(i)] for i in range(count)]


def views_of_nested_arguments(x, count, rows):
    return [[item[1:] for item in row] for row in rows], rows[0][0], x * 2


def one_row_many_times(x, count, rows):
    row = [x * i for i in range(count)]
    return [row[:] for _ in range(count)], row


def observe(function, requires_grad):
    torch.manual_seed(0)
    x, rows = torch.randn(3, 4, requires_grad=requires_grad), [list(torch.randn(n, 2).clone()) for n in (2, 1, 3)]
    results = [each for each in tree_leaves(function(x, 3, rows)) if each is not None]
    tensors = [x, *tree_leaves(rows), *results]
    storages = [each.untyped_storage().data_ptr() for each in tensors]
    if requires_grad:
        sum(each.sum() * weight for weight, each in enumerate(results)).backward()
    return {
        "identity": [list(map(id, tensors)).index(id(each)) for each in tensors],
        "sharing": list(map(storages.index, storages)),
        "strides": [each.stride()[-1] for each in results],
        "values": [each.tolist() for each in results],
        "gradient": requires_grad and x.grad.tolist(),
    }


@pytest.mark.parametrize(("backend", "requires_grad"), [("torch", False), ("torch", True), ("native", False)])
@pytest.mark.parametrize("function", [twice, patches, transposed, views_of_nested_arguments, one_row_many_times])
def test_as_eager(function, backend, requires_grad):
    assert observe(ab.jit(function, backend=backend), requires_grad) == observe(function, requires_grad)
