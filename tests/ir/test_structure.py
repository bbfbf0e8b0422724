"""The types that loops settle on."""

from anabranch.ir import INT, DType, ScalarType, TensorType, sizes, structure
from anabranch.ir.types import instantiate


def test_a_size_and_an_int_that_change_together_settle():
    first, varying = sizes.symbol(), structure.Varying()

    def one_pass():
        params = varying.types([TensorType(DType.float32, (first,)), ScalarType(int, first)])
        new = instantiate(INT).value  # Of unknown sign, as a size that was computed from data.
        return varying.settle(params, [TensorType(DType.float32, (new,)), ScalarType(int, new)])

    assert [one_pass() for _ in range(4)][-1]
