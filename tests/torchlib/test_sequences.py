"""Packed sequences, CTC, strided views, and special functions far from the samples of `op_db`."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import agree
from torch import nn
from torch.nn.utils import rnn

import anabranch as ab


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        packed, last = self.layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        padded, found = rnn.pad_packed_sequence(packed, batch_first=True, padding_value=-1.0, total_length=x.shape[1])
        return padded, found, last


def sentences():
    lengths = [[2, 5, 3], [1], [4, 4, 1, 2], [3, 0]]
    return [(torch.randn(len(each), 5, 3), torch.tensor(each)) for each in lengths]


@pytest.mark.parametrize("make", [lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), lambda: nn.GRU(3, 4)])
def test_packed_sequences_of_any_lengths(make):
    model = Reader(make())
    compiled, given = agree(model, sentences), sentences()[0]
    got, want = (torch.autograd.grad(f(*given)[0].sin().sum(), list(model.parameters())) for f in (compiled, model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert ab.capture(model, *given).opaque_ops == []


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_repeats_empty_targets_and_impossible_ones(zero_infinity):
    def loss(x, targets, steps, lengths):
        return F.ctc_loss(x, targets, steps, lengths, reduction="none", zero_infinity=zero_infinity)

    x = torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0)).log_softmax(2).requires_grad_()
    given = x, torch.tensor([[1, 1, 2], [2, 0, 0], [1, 1, 1], [2, 1, 0]]), torch.tensor([6, 3, 4, 2])
    got, want = (f(*given, torch.tensor([3, 0, 3, 2])) for f in (ab.jit(loss, backend="torch"), loss))
    torch.testing.assert_close(got, want)
    gradients = [torch.autograd.grad(each.sum(), x) for each in (got, want)]
    torch.testing.assert_close(*gradients, equal_nan=True, rtol=1e-4, atol=1e-5)


def test_strided_views_frame_shift_and_write():
    def framed(x):
        frames = x.as_strided((len(x) - 1, 2), (x.stride(0), x.stride(-1)))
        square = torch.outer(x, x + 1)
        shifted = square.as_strided((len(x), 1), (square.stride(0) - 1, 1), len(x) - 1)
        shifted.mul_(2)
        return frames.sum(1), square, torch.as_strided_scatter(x, x[:1] * 0, (1,), (1,))

    agree(framed)
    with pytest.raises(ab.CaptureError, match="contiguous"):
        ab.jit(lambda x: (x.t() + 1).as_strided((2,), (1,), 1), backend="torch")(torch.ones(2, 2))
    with pytest.raises(ab.CaptureError, match="reaches beyond"):
        ab.jit(lambda x: x[0].as_strided((3,), (1,)), backend="torch")(torch.ones(2, 2))


EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-30, -1.0, 1.0, 2.0]
BESSEL = [f"{name}{order}" for name in ("bessel_j", "bessel_y", "modified_bessel_k") for order in (0, 1)]


@pytest.mark.parametrize("name", [*BESSEL, "scaled_modified_bessel_k1", "airy_ai"])
def test_bessel_functions_on_both_sides_of_each_seam(name):
    x, function = torch.tensor([*EDGES, *torch.linspace(-30, 60, 500)]), getattr(torch.special, name)
    got = ab.jit(lambda x: function(x), backend="torch")(x)
    torch.testing.assert_close(got, function(x.double()).float(), equal_nan=True, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("function", [torch.igamma, torch.igammac])
def test_incomplete_gamma_from_tiny_to_huge(function):
    sizes = torch.tensor([*EDGES, 0.01, 0.7, 3, 19, 21, 300, 320, 2e4, 2.01e4, 3e6, 3.001e6], dtype=torch.float64)
    got = ab.jit(lambda a, x: function(a, x), backend="torch")(sizes[:, None], sizes)
    torch.testing.assert_close(got, function(sizes[:, None], sizes), equal_nan=True, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_parts_and_neighbours_of_floats_are_exact(dtype):
    def parts(x):
        return *torch.frexp(x), torch.nextafter(x[:, None], x)

    limits = torch.finfo(dtype)
    x = [
        *EDGES,
        limits.max,
        -limits.max,
        limits.tiny,
        limits.tiny * limits.eps,
        1 - limits.eps / 2,
        3 * limits.tiny / 4,
    ]
    x = torch.tensor(x, dtype=dtype)
    torch.testing.assert_close(ab.jit(parts, backend="torch")(x), parts(x), equal_nan=True, rtol=0, atol=0)
