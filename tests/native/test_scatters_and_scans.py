"""Scatters, scans and selections that are large enough for threads, and for another layout."""

import pytest
import torch
import torch.nn.functional as F

import anabranch as ab


def agree(function, *calls, tolerance=1e-4):
    """In values and in the gradient of the first argument, on general and on specialised code."""
    compiled = ab.jit(function, backend="native")
    for x, *rest in calls:
        x = x.clone().requires_grad_(x.is_floating_point())
        want = function(x, *rest)
        seed = torch.randn(want.shape, dtype=want.dtype) if want.requires_grad else None
        for _ in range(3):
            got = compiled(x, *rest)
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
            if want.requires_grad:
                found, expected = (torch.autograd.grad(y, x, seed, retain_graph=True) for y in (got, want))
                torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
            ab.wait_for_compilation()
    return compiled


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.pad(x, (2, 3, 1, 0), mode="reflect"),
        lambda x: F.unfold(x, 3, padding=1),
        lambda x: F.avg_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)[..., ::2, ::2],
        lambda x: x.unfold(2, 4, 3).unfold(3, 5, 2) * 2,
    ],
)
def test_gradients_of_windows(function):
    agree(function, [torch.randn(4, 9, 30, 41)], [torch.randn(1, 2, 9, 7)])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_repeated_places_keep_their_order(axis):
    def scattered(x, places, everywhere):
        added = x.index_add(axis, places, x * 2).index_add(axis, places.flip(0), x)
        return added + x.scatter_add(axis, everywhere, x) + x.detach().index_copy(axis, places, x.detach())

    x = torch.randint(9, (50, 50, 50)).float()
    places = torch.randint(5, (50,)), torch.randint(5, x.shape)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Or eager itself would leave open which copy comes last.
    try:
        want = scattered(x, *places)
    finally:
        torch.set_num_threads(threads)
    assert ab.jit(scattered, backend="native")(x, *places).equal(want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_scans_along_each_axis(dtype):
    def running(x):
        return x.cumsum(0) + x.cumsum(1) + x.cumsum(2) + x.sign().cumprod(1)

    agree(running, *([(torch.randn(shape) * 3).to(dtype)] for shape in [(37, 41, 43), (1, 5, 1), (3, 0, 2)]))


@pytest.mark.parametrize("largest", [False, True])
def test_a_large_selection_is_eagers(largest):
    x = torch.stack([torch.randn(5000), torch.randint(7, (5000,)).float(), torch.zeros(5000), torch.randn(5000).exp()])
    x[3, :60], x[0, 7] = torch.nan, -torch.inf
    compiled = ab.jit(lambda x, k: x.topk(k, largest=largest).indices, backend="native")
    for k in (49, 700, 3300):
        assert compiled(x, k).equal(x.topk(k, largest=largest).indices)


def test_a_window_as_large_as_its_tensor_serves_every_size():
    def pooled(x):
        rows, (height, width) = x.flatten(2), x.shape[2:]
        strips = F.max_pool2d(x, (height, 1)) + F.avg_pool2d(x, (1, width), 1)
        return strips + F.max_pool1d(rows, rows.size(2))[..., None] + F.avg_pool2d(x, x.size()[2:], x.size()[2:])

    assert agree(pooled, *([torch.randn(2, 3, n, n + 2)] for n in (3, 4, 9))).captures == 1


def test_the_last_nan_of_such_a_window_gets_the_gradient():
    x = torch.tensor([[[[1, torch.nan], [2, torch.nan]], [[3, 1], [3, 0]]]], requires_grad=True)
    ab.jit(lambda x: F.max_pool2d(x, x.shape[2:]))(x).sum().backward()
    assert x.grad.flatten().tolist() == [0, 0, 0, 1, 1, 0, 0, 0]
