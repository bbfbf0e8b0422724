"""The guards in C give what their Python gives, and seldom need it."""

import gc
import logging
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import anabranch as ab
from anabranch.backends.native.build import link
from anabranch.capture import Plan, capture_call
from anabranch.guards import native, python

X = torch.ones(2, 3)
TICKS = 0


class Both:
    """Asks the C and the Python, and counts the calls in which the C had to ask the Python."""

    def __init__(self, target, *args, **kwargs):
        guards, self.asked = capture_call(target, args, kwargs, Plan()).guards, 0
        self.in_python = python.checker(guards)
        self.in_c = native.checker(guards, self._count, link.load_shared("guards.c"))
        assert self(*args, **kwargs) and self(*args, **kwargs)

    def _count(self, args, kwargs):
        self.asked += 1
        return self.in_python(args, kwargs)

    def __call__(self, *args, **kwargs):
        got, want = self.in_c(args, kwargs), self.in_python(args, kwargs)
        if type(want) is not tuple:
            assert got == want
            return False
        assert [list(map(id, part)) for part in got] == [list(map(id, part)) for part in want]
        return True


@pytest.fixture(params=[True, False], ids=["versions", "no versions"], autouse=True)
def versions(request, monkeypatch):
    monkeypatch.setattr(native, "HAS_VERSIONS", request.param and native.HAS_VERSIONS)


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


def test_a_replaced_weight_is_let_go_at_once_and_needs_no_python():
    layer = nn.Linear(3, 3)
    both = Both(layer, X)
    gc.collect()
    for _ in range(3):
        old = weakref.ref(layer.weight)
        layer.weight = nn.Parameter(torch.ones(3, 3))
        assert old() is None and both(X)
    assert both.asked == 0


def test_dtypes_and_devices_that_native_code_lacks_are_checked_too():
    x = torch.ones(2, dtype=torch.complex64)
    both = Both(lambda x: x + 1, x)
    assert both(x) and both.asked == 0 and not both(x.to(torch.complex128)) and not both(x.to("meta"))
    both = Both(lambda x: x + 1, X.to("meta"))
    assert both(X.to("meta")) and not both(X)


def test_another_thread_may_swap_a_weight():
    """Without the GIL, this frees whatever the C has only borrowed."""
    layer, results = nn.Linear(3, 3, bias=False), set()
    layer.weight = nn.Parameter(torch.zeros(3, 3))
    compiled = ab.jit(layer, backend="native")

    @torch.no_grad()
    def call():
        results.update(float(compiled(X).sum()) for _ in range(1000))

    call()
    threads = [threading.Thread(target=call) for _ in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        layer.weight = nn.Parameter(torch.ones(3, 3))
    assert results <= {0.0, 18.0} and compiled.captures == 1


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
