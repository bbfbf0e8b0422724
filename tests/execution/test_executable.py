"""What a call does around the graph: writes to inputs, overlapping arguments, and the aliasing of results."""

import gc
import sys
import warnings

import numpy as np
import pytest
import torch
from fuzz.compare import compare

import anabranch as ab
from anabranch.capture import capture_call
from anabranch.execution import Executable, choice
from anabranch.ir import INT, Builder, DType, TensorType, structure
from anabranch.ir.limits import raised_limits


def add_then_read(target, source):
    target += 1
    return source * 2, target


def overlapping():
    base = torch.arange(12.0)
    grid = base.view(3, 4)
    pairs = [(base[:3], base[6:]), (base, base), (base[1:], base[:-1]), (base[::2], base[1::2]), (grid[:, 1], grid[1])]
    return [*pairs, (base[:0], base[:0]), (base[2:5], base[3].expand(4))]


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_overlapping_arguments(backend):
    assert compare(lambda: add_then_read, backend, overlapping(), overlapping()) is None


def test_overlap_needs_no_new_capture_and_keeps_gradients():
    compiled, found = ab.jit(add_then_read, backend="torch"), []
    for run in (compiled, add_then_read):
        x = torch.arange(4.0, requires_grad=True)
        run((x * 1)[1:], (x * 1)[1:])
        y = x * x
        found.append(torch.autograd.grad(run(y[1:], y[:-1])[0].sum() + y.prod(), x))
    torch.testing.assert_close(*found)
    assert compiled.captures == 1


def scale_all(items, factor):
    for item in items:
        item.mul_(factor.sum())
    return items[0]


def lists():
    a, b = torch.ones(2), torch.arange(3.0)
    return [([a, b], torch.ones(2)), ([a, a, b[1:], b], torch.ones(3)), ([b, a], a)]


def test_lists_of_written_tensors():
    assert compare(lambda: scale_all, "torch", lists(), lists()) is None


def aliases(x, n: int):
    y, rows = x * 2, []
    for i in range(n):
        x = x[1:]
        y = y + 1
        rows += [y, y[1:], y.clone()]
    return x, x.clone(), x + 0, y, rows, torch.ones(()), torch.ones(()), (x * 3).chunk(1)[0][1:]


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_results_alias_as_in_eager(backend):
    calls = lambda: [(torch.arange(8.0)[::step], n) for step, n in [(1, 0), (1, 2), (2, 1), (1, 0)]]
    assert compare(lambda: aliases, backend, calls(), calls()) is None


def test_an_input_comes_back_as_itself():
    x = torch.ones(2)
    assert ab.jit(add_then_read, backend="torch")(x, torch.ones(1))[1] is x


def test_versions_and_leaves():
    def sometimes(x, n: int):
        if n:
            x.add_(1)
        return x * 2

    compiled, x = ab.jit(sometimes, backend="torch"), torch.ones(2)
    assert [compiled(x, n) is not None and x._version for n in (0, 1)] == [0, 1]
    compiled(x.requires_grad_(), 0)
    for call in (lambda: compiled(x, 1), lambda: ab.jit(add_then_read, backend="torch")(x, torch.ones(1))):
        with pytest.raises(RuntimeError, match="leaf"):
            call()
    with torch.no_grad():
        compiled(x, 1)
    assert x.tolist() == [3, 3]


def test_numpy_arrays():
    module = capture_call(add_then_read, (torch.ones(2), torch.ones(3)), {}).module
    base = np.arange(4, dtype=np.float32)
    assert Executable(module, "torch")([base[1:], base[:-1]])[0].tolist() == [0, 4, 6]
    assert Executable(module, "torch")([base[::2], base[1::2]])[0].tolist() == [4, 8] and base.tolist() == [1, 2, 4, 4]


def test_auto_says_once_that_the_compiler_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    monkeypatch.setattr(choice, "_warned", False)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert [ab.jit(lambda x: x * 17 + k)(torch.ones(())).item() for k in (1, 2)] == [18, 19]
    assert len(seen) == 1 and "compiler" in str(seen[0].message)


def test_nesting_deeper_than_the_recursion_limit_allows():
    def nest(depth, x, n):
        return structure.branch(n > depth, lambda: nest(depth + 1, x + 1, n), lambda: [x]) if depth < 300 else [x]

    with raised_limits(), Builder() as builder:
        structure.function("main", [TensorType(DType.float32, ()), INT], lambda x, n: nest(0, x, n))
    limit = sys.getrecursionlimit()
    assert Executable(builder.module, "torch")([torch.zeros(()), 299])[0] == 299
    assert sys.getrecursionlimit() == limit and gc.isenabled()


@pytest.mark.parametrize("grad", [False, True])
def test_a_contiguous_result_can_be_viewed(grad):
    x = torch.rand(2, 3, requires_grad=grad)
    assert ab.jit(lambda x: (x * 2).t().contiguous(), backend="torch")(x).view(-1).equal((x * 2).t().flatten())


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_large_copy_of_an_input_is_a_copy(backend):
    calls = lambda: [(torch.ones(2000), [torch.ones(2000)])]
    assert compare(lambda: lambda x, items: (x.clone(), x, [y * 1 for y in items]), backend, calls(), calls()) is None
