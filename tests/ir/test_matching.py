"""Taking Python values apart by patterns."""

import collections
import dataclasses
import re

import numpy as np
import pytest
import torch

from anabranch.ir import FLOAT, INT, DType, ListType, ScalarType, TensorType, sizes
from anabranch.ir.interface import patterns
from anabranch.ir.interface.matching import Mismatch, apply_update, flatten, size_check
from anabranch.ir.interface.patterns import MISSING, Choice, ClassRef, Const, Leaf, Object, Repeated, sequence

ROWS = TensorType(DType.float32, (None, 2))


@dataclasses.dataclass
class Box:
    item: object


def row_of(pattern, value, types, **options):
    row = ["unset"] * len(types)
    flatten(pattern, value, types, row, "arg", **options)
    return row


def test_flatten_inverts_build():
    optional = Choice(0, (Const(MISSING), Leaf(1)))
    entries = Repeated(sequence(tuple, [Leaf(2), Choice(3, (Const(None), Leaf(4)))]))
    box = Object(ClassRef.of(Box), (), (("item", sequence(torch.Size, [Leaf(5)])),))
    pattern = sequence(dict, [Const("a"), optional, Const("b"), entries, Const("c"), box])
    types = [INT, FLOAT, ListType(INT), ListType(INT), ListType(FLOAT), INT]
    for row in ([0, None, [], [], [], 3], [1, 0.5, [7, 8], [1, 0], [2.5, None], 0]):
        assert row_of(pattern, patterns.build(pattern, row), types) == row


@pytest.mark.parametrize(
    ("pattern", "type_", "value", "message"),
    [
        (Leaf(0), INT, True, "arg is the bool True, not an int"),
        (Leaf(0), FLOAT, 2, "not a float (write 2.0)"),
        (Leaf(0), ScalarType(int, 3), 4, "arg is 4, not 3"),
        (Leaf(0), ROWS, torch.zeros(2), "rank 1"),
        (Leaf(0), ROWS, np.zeros((1, 2)), "dtype float64, not float32"),
        (Leaf(0), ROWS, np.zeros((1, 2), ">f4"), "dtype >f4"),
        (Leaf(0), ROWS, torch.zeros(1, 3), "size 3 in dimension 1, not 2"),
        (Leaf(0), ROWS, torch.zeros(1, 2, device="meta"), "is on meta"),
        (Leaf(0), ROWS, torch.zeros(1, 2).to_sparse(), "not a dense tensor"),
        (Repeated(Leaf(0)), ListType(INT), [1, "2"], "arg[1] is the str '2'"),
        (Repeated(Leaf(0)), ListType(INT), (1,), "not a list"),
        (Const(1), INT, True, "not the int 1"),
        (Const(0.0), INT, -0.0, "not 0.0"),
        (Const((1,)), INT, (1.0,), "not (1,)"),
        (Const(torch.zeros(1)), INT, torch.zeros(1), "as at capture"),
        (sequence(tuple, [Leaf(0)]), INT, torch.Size([1]), "not of type tuple"),
        (sequence(tuple, [Leaf(0), Leaf(0)]), ROWS, (torch.zeros(1, 2), torch.zeros(1, 2)), "the same object"),
        (sequence(dict, [Const("a"), Leaf(0), Const("b"), Const(0)]), INT, {"b": 0, "a": 1}, "in that order"),
        (Object(ClassRef.of(Box), (), (("item", Leaf(0)),)), INT, Box(None), "arg.item is None"),
        (Object(ClassRef.of(Box)), INT, Box(None), "new attribute 'item'"),
        (Choice(0, (Const(None), Const("a"))), INT, "b", "none of the forms"),
    ],
)
def test_a_mismatch_names_its_place_and_cause(pattern, type_, value, message):
    with pytest.raises(Mismatch, match=re.escape(message)):
        row_of(pattern, value, [type_])


def test_arrays_pass_for_tensors_only_on_request():
    array = np.zeros((0, 2), np.float32)
    assert row_of(Leaf(0), array, [ROWS])[0] is array
    with pytest.raises(Mismatch, match="not a tensor"):
        row_of(Leaf(0), array, [ROWS], numpy=False)


def test_shared_symbols_and_bounds():
    n = sizes.symbol(1)
    assert size_check([ROWS.with_shape((sizes.symbol(), 2)), ScalarType(int, sizes.symbol(None))], "ab") is None
    check = size_check([ROWS.with_shape((n + 1,)), ROWS.with_shape((n,)), ScalarType(int, n)], "abc")
    check([np.zeros(3), np.zeros(2), 2])
    with pytest.raises(Mismatch, match="c is 3, but it must be 2 to go with b"):
        check([np.zeros(3), np.zeros(2), 3])
    with pytest.raises(Mismatch, match="a has size 2 in dimension 0, but it must be 3"):
        check([np.zeros(2), np.zeros(2), 2])
    with pytest.raises(Mismatch, match="at least 1"):
        check([np.zeros(1), np.zeros(0), 0])


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    item: int


@pytest.mark.parametrize(
    ("target", "new"),
    [
        ([1, 2], [3]),
        ({"a": 1}, {"b": 2}),
        (collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=1, a=2)),
        ({1}, {2}),
        (Box(1), Box(2)),
        (Slotted(1), Slotted(2)),
    ],
)
def test_an_update_replaces_the_contents(target, new):
    apply_update(target, new)
    assert target == new
