"""Arguments that are neither tensors nor plain data. Each call must use its own."""

import collections
import copy
import functools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anabranch as ab


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def draw_until_full(generator):
    total = torch.zeros(1)
    while total < 2:
        total = total + torch.rand(1, generator=generator)
    return total


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_a_new_generator_for_each_call(backend):
    compiled = ab.jit(draw_until_full, backend=backend)
    for seed in range(6):
        ours, eagers = seeded(seed), seeded(seed)
        torch.testing.assert_close(compiled(ours), draw_until_full(eagers))
        assert torch.equal(ours.get_state(), eagers.get_state())
    assert len(compiled.recaptures) == 1


def test_a_generator_under_two_names_is_one_stream():
    def f(a, b):
        return torch.rand(1, generator=a), torch.rand(1, generator=b), torch.rand(1)

    compiled = ab.jit(f, backend="torch")
    for seed in range(6):
        found = []
        for function in (f, compiled):
            default, own = torch.manual_seed(seed), seeded(seed + 10)
            found.append(function(own, {4: own, 5: default}.get(seed, seeded(seed + 20))))
        assert found[0] == found[1]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda pattern: bool(pattern.match("ab")), [re.compile("a"), re.compile("b")]),
        (lambda match: match.end(), [re.match("a*", "a"), re.match("a*", "aa")]),
        (lambda limits: limits.eps, [torch.finfo(torch.float32), torch.finfo(torch.float16)]),
        (lambda view: sum(view), [{"a": 1}.values(), {"a": 2, "b": 3}.values(), {4: 5}.keys()]),
        (lambda view: list(view), [collections.OrderedDict(a=n).items() for n in (1, 2)]),
    ],
)
def test_an_argument_that_python_computes_with(function, arguments):
    compiled = ab.jit(function, backend="torch")
    assert list(map(compiled, arguments)) == list(map(function, arguments))


@pytest.mark.parametrize(
    ("functions", "operands"),
    [
        ((np.sin, np.cos), [0.5]),
        ((np.sum, np.mean), [np.arange(3.0)]),
        ((torch.Tensor.sin, torch.Tensor.cos), [torch.ones(1)]),
        ((F.max_pool1d, F.max_pool2d), [torch.rand(2, 4, 4), 2]),
        ((int.__neg__, int.__abs__), [3]),
        ((functools.cache(lambda n: n + 1), functools.cache(lambda n: n + 2)), [1]),
        ((ab.eager(lambda x: x + 1), ab.eager(lambda x: x + 2)), [torch.ones(1)]),
    ],
)
def test_a_function_that_is_not_interpreted(functions, operands):
    compiled = ab.jit(lambda function, *operands: function(*operands), backend="torch")
    for function in (functions[0], *functions):
        torch.testing.assert_close(compiled(function, *operands), function(*operands))


def test_a_deep_copy_of_each_new_argument_shares_what_that_one_shares():
    def f(batch):
        made = copy.deepcopy(batch)
        made["a"].append(2)
        return made

    compiled = ab.jit(f, backend="torch")
    for _ in range(3):
        assert compiled({"a": [1], "b": [1]}) == {"a": [1, 2], "b": [1]}
    assert compiled.captures == 1
    assert compiled(dict.fromkeys("ab", [1])) == {"a": [1, 2], "b": [1, 2]}


def test_masked_arrays_that_differ_only_in_their_masks():
    compiled = ab.jit(lambda a: a.count(), backend="torch")
    masks = [[False, False], [True, False]]
    assert [compiled(np.ma.array([1.0, 1.0], mask=mask, fill_value=1.0)) for mask in masks] == [2, 1]


def test_an_array_as_the_example_of_a_program():
    a = np.array([1.0, 3.0])
    assert ab.capture(lambda a: a.std(), a)(a) == 1.0
    assert ab.capture(lambda x: x.relu().std(), a)(a) == pytest.approx(2**0.5)
    assert ab.capture(lambda x: sum([F.softmax(item, 0) for item in x[None]]), a)(a).sum() == pytest.approx(1)
    layer = torch.nn.Linear(2, 1).double()
    assert ab.capture(layer, a)(a) == pytest.approx(layer(torch.from_numpy(a)).item())


def test_an_outside_generator_is_seeded_on_some_paths():
    def f(generator, x):
        if x.sum() > 0:
            generator.manual_seed(3)
        return torch.rand(2, generator=generator)

    ours, eagers = seeded(0), seeded(0)
    compiled = ab.jit(functools.partial(f, ours), backend="torch")
    for x in torch.tensor([-1.0, 1.0, -1.0, 1.0]):
        assert torch.equal(compiled(x), f(eagers, x))
        assert torch.equal(ours.get_state(), eagers.get_state())


def test_a_write_to_a_deep_copy_of_views_is_refused():
    def f(batch):
        made = copy.deepcopy(batch)
        made["all"] += 1
        return made["row"].item()

    compiled, x = ab.jit(f, backend="torch"), torch.zeros(2, 1)
    assert compiled({"all": x, "row": x[0].clone()}) == 0
    with pytest.raises(ab.CaptureError, match="share memory"):
        compiled({"all": x, "row": x[0]})
