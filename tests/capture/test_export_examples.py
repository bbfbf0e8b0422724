"""PyTorch's own examples of what `torch.export` can and cannot take: each matches eager, or is refused."""

import copy

import pytest
from observe import observe, require_same
from torch._export.db.examples import all_examples

import anabranch as ab

REFUSED = {"tensor_setattr"}


@pytest.mark.parametrize("name", all_examples())
def test_example(name):
    case = all_examples()[name]

    def run(model):
        args, kwargs = copy.deepcopy((case.example_args, case.example_kwargs))
        return observe(lambda *args: model(*args, **kwargs), args)

    want, got = run(copy.deepcopy(case.model)), run(ab.jit(copy.deepcopy(case.model), backend="torch"))
    if name in REFUSED:
        assert isinstance(got.error, ab.CaptureError)
        return
    assert type(got.error) is type(want.error), got.error
    require_same((got.result, got.arguments), (want.result, want.arguments), 1e-5, name)
