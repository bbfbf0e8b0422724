"""The graphs that definitions emit: what they know of sizes, what they leave to check, and what they share."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from anabranch import torchlib
from anabranch.ir import Builder, CertainFailure, DType, Region, TensorType, Value, ops, sizes
from anabranch.torchlib import storage

N, M = sizes.symbol(), sizes.symbol()


@contextlib.contextmanager
def graph(*shapes):
    """Its builder can neither pin nor branch on a run-time value, so a definition that needs to declines."""
    region = Region([Value(TensorType(DType.float32, shape)) for shape in shapes])
    with Builder() as builder, builder.inside(region):
        yield region, *region.params


def call(function, *args, mode=torchlib.Mode(), **kwargs):
    return torchlib.call(function, args, kwargs, mode)


def item(x, key):
    return call(torch.Tensor.__getitem__, x, key)


def names(region, fallible=False):
    return [node.op.name for node in region.walk() if node.fallible or not fallible]


def test_shifted_slices_have_one_size_and_cannot_fail():
    with graph((N,)) as (region, x):
        call(torch.sub, item(x, slice(1, None)), item(x, slice(None, -1)))
        left, middle, right = (item(x, slice(*bounds)) for bounds in [(None, -2), (1, -1), (2, None)])
        call(torch.add, call(torch.add, left, middle), right)
    assert left.type == middle.type == right.type
    assert names(region, fallible=True) == []


def test_an_inferred_size_is_known_and_its_check_is_made_once():
    with graph((N, M, 768)) as (region, x):
        for _ in range(3):
            heads = call(torch.Tensor.view, x, x.size(0), x.size(1), -1, 64)
            rows = call(torch.reshape, x, (-1, 768))
    assert heads.type.shape == (N, M, 12, 64) and rows.type.shape == (N * M, 768)
    assert names(region, fallible=True) == ["check", "check"]


def test_pieces_of_a_known_size_are_a_tuple_and_others_a_list():
    with graph((N, 12)) as (_, x):
        assert [piece.type.shape for piece in call(torch.chunk, x, 3, 1)] == [(N, 4)] * 3
        assert [piece.type.shape for piece in call(torch.split, x, 5, 1)] == [(N, 5), (N, 5), (N, 2)]
        assert call(torch.unbind, x).type.item.shape == (12,)


def test_layers_use_the_composites():
    with graph((N, 8, M), (8, 8), (8, 8, 3), (8,)) as (region, x, matrix, kernel, vector):
        y = call(torch.transpose, call(F.max_pool1d, call(F.conv1d, x, kernel, vector), 2), 1, 2)
        y = call(F.gelu, call(F.linear, call(F.layer_norm, y, (8,), vector, vector), matrix, vector))
        call(F.softmax, call(F.scaled_dot_product_attention, y, y, y, is_causal=y.size(1) > 1), -1)
    assert {"conv", "max_pool", "layer_norm", "linear", "gelu", "attention", "softmax"} <= set(names(region))
    assert "opaque" not in names(region)


@pytest.mark.parametrize(
    "function, args",
    [(torch.Tensor.repeat, (1, 1)), (torch.roll, (0, 0)), (torch.pow, (1,)), (F.pad, ((0, 0),)), (torch.flip, ((),))],
)
def test_a_copy_in_eager_is_no_view(function, args):
    with graph((N, M)) as (_, x):
        assert storage.root(call(function, x, *args)) is not x


def test_no_grad_detaches_operands_and_untracks_writes():
    with graph((N,), (N,)) as (region, x, y):
        assert call(torch.Tensor.add_, x, y, mode=torchlib.Mode(grad=False)) is x
    (add,), (write,) = ([node for node in region.nodes if node.op is op] for op in (ops.add, ops.write))
    assert [operand.node.op for operand in add.operands] == [ops.detach] * 2
    assert write.attrs == {"tracked": False} and storage.root(write.operands[0]) is x


def test_a_mismatch_of_constant_sizes_is_certain():
    with graph((N, 3), (4, M)) as (_, x, y), pytest.raises(CertainFailure) as caught:
        call(torch.matmul, x, y)
    assert caught.value.kind is RuntimeError


def test_an_opaque_result_has_known_sizes_only_if_nothing_varies():
    with graph((N, N), (3, 3)) as (region, x, y):
        assert call(torch.linalg.eigvals, y).type.shape == (3,)
        assert not any(isinstance(dim, int) for dim in call(torch.linalg.eigvals, x).type.shape)
        call(torch.rrelu, y, training=True)
    assert [node.has_effect for node in region.nodes if node.op is ops.opaque] == [False, False, True]


def test_a_trial_run_draws_no_random_number():
    before = torch.get_rng_state()
    with graph():
        call(torch.randn, 3, dtype=torch.complex64)
    assert torch.equal(torch.get_rng_state(), before)


def test_attributes():
    with graph((N, 3)) as (_, x):
        shape = torchlib.attribute(x, "shape", torchlib.Mode())
        assert isinstance(shape[1:] + (2,), torchlib.Size) and shape.numel().type.value == N * 3
        with pytest.raises(AttributeError):
            torchlib.attribute(x, "nothing", torchlib.Mode())
        with pytest.raises(torchlib.Unsupported, match="is_leaf"):
            torchlib.attribute(x, "is_leaf", torchlib.Mode())


def test_what_is_an_operator():
    operators = [torch.add, torch.Tensor.cholesky, torch.linalg.svd, torch.fft.fft, torch.ops.aten.erf.default, F.relu]
    assert all(map(torchlib.is_operator, operators))
    assert not any(map(torchlib.is_operator, [torch.manual_seed, torch.set_num_threads, torch.save, print, [], None]))
