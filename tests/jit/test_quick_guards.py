"""The guards in C give what their Python gives, and seldom need it."""

import gc
import logging
import sys
import tracemalloc
import weakref

import pytest
import torch
from torch import nn

import anabranch as ab
from anabranch.capture import Plan, capture_call
from anabranch.jit import quick_guards
from anabranch.jit.quick_guards import QuickGuards

X = torch.ones(2, 3)
TICKS = 0


class Both:
    """Asks the C and the Python, and counts the calls in which the C had to ask the Python."""

    def __init__(self, target, *args, **kwargs):
        self.guards, self.asked = capture_call(target, args, kwargs, Plan()).guards, 0
        self.quick = QuickGuards(self.guards._replace(enter=self._count))
        assert self(*args, **kwargs) and self(*args, **kwargs)
        self.asked = 0

    def _count(self, args, kwargs):
        self.asked += 1
        return self.guards.enter(args, kwargs)

    def __call__(self, *args, **kwargs):
        got, want = self.quick.enter(args, kwargs), self.guards.enter(args, kwargs)
        if type(want) is not tuple:
            assert got == want
            return False
        assert [list(map(id, part)) for part in got] == [list(map(id, part)) for part in want]
        return True


@pytest.fixture(params=[True, False], ids=["versions", "no versions"], autouse=True)
def versions(request, monkeypatch):
    monkeypatch.setattr(quick_guards, "_HAS_VERSIONS", request.param and quick_guards._HAS_VERSIONS)


def test_a_model_needs_no_python_while_unrelated_things_change(monkeypatch):
    model = nn.TransformerEncoderLayer(4, 2, 8).eval()
    both = Both(lambda x: model(x) + helper(x), torch.ones(3, 4))
    for tick in range(5):
        monkeypatch.setitem(globals(), "TICKS", tick)
        model.note = tick
        assert both(torch.ones(tick + 1, 4))
    assert both.asked == 0
    model.norm1.eps = 0.5
    assert not both(torch.ones(3, 4))


def helper(x, scale=2, *, shift=1):
    logging.getLogger(__name__).debug("never shown")
    return x * scale + shift if torch.get_num_threads() else x


def test_arguments_are_checked():
    both = Both(lambda x, pair, *, name: x * pair[0] + len(name), X, (2.0, None), name="ab")
    assert both(nn.Parameter(torch.ones(5, 1)), (3.5, None), name="ab") and both.asked == 0
    others = [X.double(), X[0], X.to("meta"), X.numpy(), None, X.to(torch.complex64)]
    assert not any(both(x, (2.0, None), name="ab") for x in others)
    assert not any(both(X, pair, name="ab") for pair in [(2, None), (2.0, 1), (2.0,), [2.0, None]])
    assert not both(X, (2.0, None), name="abc") and not both(X, (2.0, None)) and not both(X, name="ab")
    with torch.no_grad():
        assert not both(X, (2.0, None), name="ab")


def test_defaults_cells_lists_and_classes_are_watched(monkeypatch):
    factor, sizes, layer = 2, [1, 2], nn.Linear(3, 3)
    both = Both(lambda x: helper(layer(x)) * factor + sum(sizes), X)
    for name, value in [("__defaults__", (3,)), ("__kwdefaults__", {"shift": 2})]:
        with monkeypatch.context() as patch:
            patch.setattr(helper, name, value)
            assert not both(X)
        assert both(X)
    factor = 3
    assert not both(X)
    del factor
    assert not both(X)
    factor, sizes[1] = 2, 5
    assert not both(X)
    sizes[1] = 2
    assert both(X)
    layer.bias.__class__ = type("Other", (nn.Parameter,), {})
    assert not both(X)
    layer.bias.__class__ = nn.Parameter
    layer.bias.data = layer.bias.data.double()
    assert not both(X)


def test_a_store_that_the_interpreter_has_specialised_is_seen():
    class Options:
        pass

    options = Options()
    options.flag = True
    both = Both(lambda x: x if options.flag else -x, X)
    for step in range(300):
        options.flag = step % 3 == 0
        assert both(X) == options.flag


def test_what_is_replaced_is_fetched_from_then_on_and_let_go():
    layer = nn.Linear(3, 3)
    both, first = Both(layer, X), weakref.ref(layer.weight)
    for _ in range(20):
        layer.weight = nn.Parameter(torch.ones(3, 3))
        assert both(X)
    gc.collect()
    assert both.asked == 1 and first() is None


def test_ever_new_changes_end_in_a_table_that_assumes_nothing():
    layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(20)))
    both = Both(layers, X)
    for layer in layers:
        layer.weight = nn.Parameter(torch.ones(3, 3))
        assert both(X)
    assert both.asked < 10


def test_the_table_of_a_large_model_takes_little_memory_to_make():
    layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(150)))
    quick = QuickGuards(capture_call(layers, (X,), {}, Plan()).guards)
    tracemalloc.start()
    quick.enter((X,), {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert quick.tables == 1 and peak < 6e6


def test_no_reference_is_lost_or_kept():
    layer = nn.Linear(3, 3)
    both, x = Both(layer, X), torch.ones(1, 3)
    objects = x, layer.weight, vars(layer), torch.Tensor
    before = list(map(sys.getrefcount, objects))
    for _ in range(50):
        assert both(x) and not both(x, x)
    assert list(map(sys.getrefcount, objects)) == before


def test_a_warm_native_function_uses_them_and_reads_tensors_of_any_layout():
    compiled = ab.jit(lambda x: x + 1, backend="native")
    negated = torch.tensor([1 + 2j]).conj().imag
    for x in [X[0], X[0, :0], torch.arange(6.0)[::2], torch.arange(6.0)[3:], X[0, :1].expand(4), negated]:
        assert torch.equal(compiled(x), x + 1)
    assert compiled._dispatcher.newest.enter.__module__ is None
