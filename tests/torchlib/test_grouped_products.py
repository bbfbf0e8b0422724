"""`F.grouped_mm`, which the mixtures of experts in `transformers` call."""

import pytest
import torch
import torch.nn.functional as F
from torchlib.compare import Options, Status, compare

import anabranch as ab


def experts(x, weights, ends):
    return F.grouped_mm(x, weights.transpose(1, 2), offs=ends)


def arguments(ends, dtype=torch.float32):
    torch.manual_seed(0)
    x, weights = torch.randn(ends[-1], 16, dtype=dtype), torch.randn(len(ends), 8, 16, dtype=dtype)
    return x.requires_grad_(), weights.requires_grad_(), torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ends", [[3, 4, 9], [0, 5, 5, 6]])
def test_values_and_gradients(ends, dtype, backend):
    outcome = compare(experts, arguments(ends, dtype), {}, Options(backend, grad=True))
    assert outcome.status is Status.graph, outcome


@torch.no_grad()
def test_it_is_saved_and_takes_other_groups(tmp_path):
    ab.capture(experts, *arguments([3, 4, 9])).save(tmp_path / "experts.abp")
    x, weights, ends = arguments([1, 1, 2, 7])
    got = ab.load(tmp_path / "experts.abp")(torch.cat([x, x]), weights, ends)
    assert got.shape == (14, 8)  # Eager leaves the rows after the last group unset.
    torch.testing.assert_close(got[:7], experts(x, weights, ends))


def test_offsets_that_fall_are_refused():
    with pytest.raises(ab.CaptureError, match="must not fall"):
        ab.jit(experts)(*arguments([5, 2, 9]))
