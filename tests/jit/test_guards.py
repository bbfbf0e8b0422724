"""`jit` never answers from stale state, and captures again only when it must."""

import copy
import dataclasses
import inspect
import pickle
import threading

import pytest
import torch
from support import agree, vectors
from torch import nn

import anabranch as ab
from anabranch.backends.native.build import link
from anabranch.capture import driver
from anabranch.guards import native

SCALE = 2.0
TABLE = {"shift": 1}
COUNT = 0
X = torch.tensor([[1.0, -2.0], [0.5, 3.0]])


def helper(x):
    return x + 1


class Net(nn.Module):
    gain = 1

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        self.drop, self.options, self.offset = nn.Dropout(1.0), {"sizes": [1, 2]}, torch.ones(2)

    def forward(self, x):
        y = self.drop(self.layers(x)) * SCALE * self.gain + TABLE["shift"] + sum(self.options["sizes"])
        return helper(y) + self.offset + getattr(self, "extra", 0)


def double_output(module, args, output):
    return output * 2


CHANGES = {
    "weight in place": (lambda net, patch: net.layers[0].weight.data.mul_(3), 1),
    "weight data replaced": (lambda net, patch: setattr(net.layers[0].bias, "data", torch.ones(2)), 1),
    "parameter replaced": (lambda net, patch: setattr(net.layers[0], "bias", nn.Parameter(torch.ones(2))), 1),
    "state dict": (lambda net, patch: net.load_state_dict(Net().state_dict()), 1),
    "tensor attribute of another size": (lambda net, patch: setattr(net, "offset", torch.tensor([5.0])), 1),
    "training flag": (lambda net, patch: net.train(), 2),
    "submodule": (lambda net, patch: net.layers.__setitem__(1, nn.Tanh()), 2),
    "appended layer": (lambda net, patch: net.layers.append(nn.Sigmoid()), 2),
    "hook": (lambda net, patch: net.layers[0].register_forward_hook(double_output), 2),
    "nested list": (lambda net, patch: net.options["sizes"].append(4), 2),
    "new attribute": (lambda net, patch: setattr(net, "extra", 7), 2),
    "shadowed class attribute": (lambda net, patch: setattr(net, "gain", 7), 2),
    "class attribute": (lambda net, patch: patch.setattr(Net, "gain", 5), 2),
    "global": (lambda net, patch: patch.setitem(globals(), "SCALE", 3.0), 2),
    "entry of a global": (lambda net, patch: patch.setitem(TABLE, "shift", 9), 2),
    "function": (lambda net, patch: patch.setitem(globals(), "helper", torch.sin), 2),
    "code of a function": (lambda net, patch: patch.setattr(helper, "__code__", (lambda x: x - 5).__code__), 2),
    "method": (lambda net, patch: patch.setattr(nn.ReLU, "forward", lambda self, x: -x), 2),
    "namespace": (lambda net, patch: setattr(net, "__dict__", {**vars(net), "gain": 3}), 2),
    "weight of another shape": (lambda net, patch: setattr(net.layers[0].bias, "data", torch.ones(1)), 2),
    "order of layers": (lambda net, patch: net.layers._modules.update({"0": net.layers._modules.pop("0")}), 2),
    "shadowed builtin": (lambda net, patch: patch.setitem(globals(), "sum", max), 2),
}


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_an_outside_change_is_seen(name, quick, monkeypatch):
    torch.manual_seed(0)
    net = Net().eval()
    compiled = ab.jit(net, backend="torch")
    before = compiled(X)
    if quick:
        entry = compiled._dispatcher.newest
        entry.enter = native.checker(entry.guards, entry.enter, link.load_shared("guards.c"))
        for _ in range(3):
            assert torch.equal(compiled(X), before)
    change, captures = CHANGES[name]
    change(net, monkeypatch)
    assert not torch.equal(net(X), before)
    torch.testing.assert_close(compiled(X), net(X))
    assert compiled.captures == captures


def test_a_number_that_keeps_changing_becomes_an_input():
    rate = 0.0
    compiled = ab.jit(lambda x: x * rate, backend="torch")
    for rate in (0.5, 0.25, 2.0, 3.0):
        torch.testing.assert_close(compiled(X), X * rate)
    assert compiled.captures == 2
    assert compiled.recaptures == ["`rate` has another value"]


def test_captures_are_bounded_and_explained():
    compiled = ab.jit(lambda x, name: x * len(name), backend="torch")
    with pytest.warns(UserWarning, match="8 times; this time `name` has another value"):
        for count in range(64):
            compiled(X, "a" * count)
    with pytest.raises(ab.CaptureError, match="the limit"):
        compiled(X, "b")
    torch.testing.assert_close(compiled(X, "aa"), X * 2)


def test_spellings_of_one_call_share_a_capture():
    def scaled(x, n=2, *, shift=0.5):
        return x * n + shift

    compiled = ab.jit(scaled, backend="torch")
    for args, kwargs in [((X,), {}), ((X, 3), {}), ((), {"shift": 1.0, "n": 4, "x": X[0:1]})]:
        torch.testing.assert_close(compiled(*args, **kwargs), scaled(*args, **kwargs))
    assert compiled.captures == 1
    with pytest.raises(TypeError):
        compiled()


def test_the_sign_of_a_complex_zero_is_guarded():
    compiled = ab.jit(lambda z: str(z.imag), backend="torch")
    assert [compiled(complex(1, zero)) for zero in (0.0, -0.0)] == ["0.0", "-0.0"]


def test_a_pinned_axis_captures_again():
    compiled = agree(lambda x, axis: x.sum(axis), lambda: [(X, 0), (X[:1], 0), (X, 1)], captures=2)
    assert "axis" in compiled.recaptures[0]


def test_a_side_that_cannot_be_captured_is_pinned_away():
    def small_or_refused(x):
        return x * x.data_ptr() if len(x) > 4 else x * 2

    compiled = ab.jit(small_or_refused, backend="torch")
    torch.testing.assert_close(compiled(X), X * 2)
    with pytest.raises(ab.CaptureError, match="data_ptr"):
        compiled(torch.ones(5, 2))


def test_globals_cells_and_class_attributes_are_state(monkeypatch):
    monkeypatch.setitem(globals(), "COUNT", 0)
    monkeypatch.setattr(Net, "gain", 1)
    log, last = [], None

    @ab.jit(backend="torch")
    def record(x):
        global COUNT
        nonlocal last
        COUNT += 1
        Net.gain *= 2
        if x.sum() > 0:
            last = x.max()
            log.append(COUNT)
        return log

    assert all(record(*call) is log for call in vectors())
    assert (COUNT, Net.gain, log, float(last), record.captures) == (5, 32, [1, 3, 4, 5], 4.0, 1)


class LazyHistory(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.stats, self.window = None, {}, []

    def forward(self, x):
        if self.history is None:
            self.history = []
        self.history.append(x.sum())
        self.stats["calls"] = self.stats.get("calls", 0) + 1
        self.window = self.window[-1:] + [len(x)]
        return torch.stack(self.history), x[3]


def test_state_that_starts_empty_needs_one_capture_and_keeps_its_identity():
    module = LazyHistory()
    compiled = agree(module)
    held = module.history
    with torch.no_grad():
        compiled(torch.ones(4))
    assert module.history is held and len(held) == 6


@dataclasses.dataclass
class Tally:
    total: torch.Tensor
    count: int = 0


class Plain:
    def __init__(self, value):
        self.value = value


def test_objects_among_the_arguments_are_matched_by_structure_and_written():
    def add(tally, table, plain, function):
        tally.total, tally.count = function(tally.total) + plain.value, tally.count + 1
        table["seen"] = table["seen"] + 1
        plain.value = plain.value * 2
        return tally

    compiled = ab.jit(add, backend="torch")
    for k in range(3):
        tally, table, plain = Tally(torch.ones(k), k), {"seen": k}, Plain(k + 0.5)
        assert compiled(tally, table, plain, lambda x, k=k: x * k) is tally
        torch.testing.assert_close(tally.total, torch.ones(k) * k + k + 0.5)
        assert (tally.count, table, plain.value) == (k + 1, {"seen": k + 1}, 2 * k + 1)
    assert compiled.captures == 1


def test_two_list_arguments_that_become_one_object():
    def push(a, b):
        a.append(1)
        return len(b)

    compiled, both = ab.jit(push, backend="torch"), [5]
    assert compiled([5], [5]) == 1
    assert compiled(both, both) == 2


def test_identity_of_tensor_arguments_is_guarded():
    compiled = ab.jit(lambda a, b: a if a is b else a + b, backend="torch")
    assert compiled(X, X) is X
    torch.testing.assert_close(compiled(X, X.clone()), 2 * X)


def test_an_optimiser_step_writes_through_a_list_argument():
    def step(weights, grads, rate):
        for weight, grad in zip(weights, grads):
            weight -= rate * grad

    agree(step, lambda: [([torch.ones(2), torch.ones(3)], [torch.ones(2), torch.ones(3)], 0.5) for _ in range(2)])


def test_a_list_argument_that_starts_empty():
    def push(history, x):
        history.append(x)
        return torch.stack(history).sum(0)

    agree(push, lambda: [([torch.ones(2)] * n, torch.ones(2)) for n in (0, 3, 1)])


def test_default_dtype_and_autocast_are_guarded():
    compiled = ab.jit(lambda x: (x @ x, torch.ones(1)))
    assert [y.dtype for y in compiled(X)] == [torch.float32] * 2
    with torch.autocast("cpu"):
        assert compiled(X)[0].dtype == torch.bfloat16
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled(X)[1].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


class Decorated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    @ab.jit(backend="torch")
    def forward(self, x, scale=2):
        """Scales."""
        return self.layer(x) * scale


def test_a_decorated_method_serves_every_instance():
    for module in (Decorated(), Decorated()):
        torch.testing.assert_close(module(X), module.layer(X) * 2)
    assert Decorated.forward.captures == module.forward.captures == 1
    assert module.forward.__doc__ == "Scales."
    assert list(inspect.signature(module.forward).parameters) == ["x", "scale"]
    torch.testing.assert_close(ab.jit(module, backend="torch")(X, 3), module.layer(X) * 3)


def test_a_compiled_module_keeps_pytorch_habits():
    net = Net().eval()
    compiled = ab.jit(net, backend="torch")
    want = compiled(X)
    assert isinstance(compiled, nn.Module) and list(compiled.state_dict()) == list(net.state_dict())
    outer = nn.Sequential(compiled)
    assert list(outer.state_dict()) == list(nn.Sequential(net).state_dict())
    outer.load_state_dict(outer.state_dict())
    torch.testing.assert_close(ab.jit(outer, backend="torch")(X), want)
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        torch.testing.assert_close(twin(X), want)
        twin.layers[0].bias.data.add_(100)
        assert not torch.equal(twin(X), want)
    assert compiled.train() is compiled and net.training and compiled.training
    assert compiled.eval().to(torch.float64) is compiled and net.layers[0].weight.dtype == torch.float64
    torch.testing.assert_close(compiled(X.double()), net(X.double()))


def test_many_threads_share_one_capture():
    compiled, results = ab.jit(lambda x, n: x * n, backend="torch"), {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: compiled(X, n)})) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert compiled.captures == 1 and len(results) == 8
    assert all(torch.equal(result, X * n) for n, result in results.items())


def test_a_capture_for_another_pinned_value_starts_from_the_same_pins(monkeypatch):
    compiled, attempts = ab.jit(lambda x, axis: x.sum(axis), backend="torch"), []
    compiled(X[None].expand(9, 2, 2), 0)
    attempt = driver._attempt
    monkeypatch.setattr(driver, "_attempt", lambda *given: attempts.append(1) or attempt(*given))
    torch.testing.assert_close(compiled(X[None], 2), X[None].sum(2))
    assert (compiled.captures, len(attempts)) == (2, 1)
