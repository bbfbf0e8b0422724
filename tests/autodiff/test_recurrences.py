"""The backward step of a recurrence has no needless branch or copy, and still gives eager's gradients."""

import pytest
import torch

import anabranch as ab
from anabranch import autodiff
from anabranch.ir import ops
from anabranch.passes import optimise


def backward_operations(function, *arguments):
    module = ab.capture(function, *arguments).module
    parts = autodiff.split(optimise(module), [param.is_tensor for param in module.main.params], 0)
    return list(optimise(parts.backward).walk())


def assert_same_gradients(function, *calls):
    for backend in ("torch", "native"):
        compiled = ab.jit(function, backend=backend)
        for arguments in calls:
            inputs = [x.requires_grad_() for x in arguments if isinstance(x, torch.Tensor)]
            found, wanted = (
                torch.autograd.grad(f(*arguments), inputs, allow_unused=True) for f in (compiled, function)
            )
            torch.testing.assert_close(found, wanted)


def gated(x, w):
    h, outputs = torch.zeros(x.shape[1], 4), []
    for t in range(x.shape[0]):
        keep, new = (x[t] + h @ w).chunk(2, 1)
        h = keep.sigmoid() * h + new.tanh()
        outputs.append(h)
    return torch.stack(outputs).square().sum()


def test_a_step_whose_results_are_all_stacked_computes_outside_any_branch():
    calls = [(torch.randn(steps, rows, 8), torch.randn(4, 8)) for steps, rows in ((5, 3), (1, 1), (2, 70))]
    assert_same_gradients(gated, *calls)
    nodes = backward_operations(gated, *calls[0])
    branches = [inner for node in nodes if node.op is ops.loop for inner in node.walk() if inner.op is ops.if_]
    assert ops.mul in {node.op for node in nodes}
    assert ops.mul not in {inner.op for branch in branches for inner in branch.walk()}


def test_an_item_that_is_dropped_or_replaced_passes_no_gradient():
    def roots(x):
        outputs = []
        for t in range(x.shape[0]):
            outputs.append(x[t].sqrt())  # Its slope at zero is infinite.
            if t == 1:
                outputs.pop()
        outputs[0] = x[0] * 2
        return torch.stack(outputs).sum()

    assert_same_gradients(roots, (torch.tensor([0.0, 0.0, 4.0, 9.0]),), (torch.tensor([0.0]),))


PARTS = {
    "chunks": (lambda x: x.chunk(3, 1), True),
    "rows": (lambda x: (x[:, 4:], x[:, :1], x[:, 1:4]), True),
    "a gap": (lambda x: (x[:, :2], x[:, 3:]), False),
    "an overlap": (lambda x: (x[:, :3], x[:, 2:]), False),
    "two axes": (lambda x: (x[:1, :3], x[:, 3:]), False),
    "steps": (lambda x: (x[:, 0:6:2], x[:, 3:]), False),
}


@pytest.mark.parametrize("name", PARTS)
def test_the_gradients_of_parts_are_joined_only_if_they_tile(name):
    take, tiles = PARTS[name]

    def total(x, w):
        return sum((part * (place + 1)).sin().sum() for place, part in enumerate(take(x @ w.view(4, 6))))

    calls = [(torch.randn(rows, 4), torch.randn(24)) for rows in (5, 1, 0)]
    assert_same_gradients(total, *calls)
    used = {node.op for node in backward_operations(total, *calls[0])}
    assert (ops.concat in used, ops.update in used) == (tiles, not tiles)
