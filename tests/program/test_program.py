"""`Program`: its snapshot, its calls and its state, as captured and after a trip through a file."""

import concurrent.futures
import copy
import dataclasses
import enum
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import anabranch as ab
from anabranch.ir import ops

X = torch.tensor([1.0, -2.0, 4.0])


@pytest.fixture(params=["captured", "loaded"])
def capture(request, tmp_path):
    def run(target, *args, **kwargs):
        program = ab.capture(target, *args, **kwargs)
        if request.param == "loaded":
            program.save(tmp_path / "p.abp")
            program = ab.load(tmp_path / "p.abp")
        return program

    return run


def scaled(x, /, scale=2.0, *rest, mode="sum", **named):
    total = x.sum() if mode == "sum" else x.prod()
    return total * scale + sum(rest) + named["shift"]


def test_arguments_bind_as_in_python(capture):
    program = capture(scaled, X, 3.0, shift=1)
    for args, kwargs in [
        ((X,), {"shift": 2}),
        ((X[:2], 0.5), {"shift": 0, "mode": "sum"}),
        ((X,), {"shift": 1, "scale": 4.0}),
    ]:
        torch.testing.assert_close(program(*args, **kwargs), scaled(*args, **kwargs))


def test_a_default_may_precede_star_arguments(capture):
    torch.testing.assert_close(capture(scaled, X, 3.0, 1, shift=1)(X, 0.5, 7, shift=2), scaled(X, 0.5, 7, shift=2))


def test_a_wrong_argument_is_named(capture):
    program = capture(scaled, X, 3.0, shift=1)
    program(X, shift=1)  # From the second call on, generated code checks the arguments first.
    for args, kwargs, message in [
        ((X[None],), {"shift": 1}, "argument x has rank 2"),
        ((X.double(),), {"shift": 1}, "argument x has dtype float64, not float32"),
        (([1.0],), {"shift": 1}, "argument x is of type list, not a tensor"),
        ((X, 3), {"shift": 1}, r"argument scale is the int 3, not a float \(write 3.0\)"),
        ((X, 3.0, 1), {"shift": 1}, "too many positional arguments"),
        ((X,), {"shift": 1, "mode": "prod"}, "argument mode is the str 'prod', not 'sum'"),
        ((X,), {"shift": True}, "argument shift is the bool True"),
        ((), {}, "missing a required argument: 'x'"),
    ]:
        with pytest.raises(ab.InputError, match=message):
            program(*args, **kwargs)


@pytest.mark.parametrize("first", [X, X.numpy()])
def test_tensors_and_arrays_may_alternate(first):
    program = ab.capture(lambda x, n=1: (x * n, None) if n > 0 else n, X)
    for x in (first, first, X, X.numpy()):
        assert type(program(x, 2)[0]) is type(x) and program(x)[0].tolist() == X.tolist() and program(x, -3) == -3


def test_a_pinned_value_is_named(capture):
    program = capture(lambda x, axis: x.sum(axis), torch.ones(2, 3), 1)
    assert program(torch.ones(4, 5), 1).tolist() == [5] * 4
    with pytest.raises(ab.InputError, match="axis"):
        program(torch.ones(2, 3), 0)


def remember(x, history):
    x.mul_(2)
    history.append(x + 1)
    if len(history) > 2:
        raise OverflowError("full")
    return x, len(history)


def test_arrays_in_give_arrays_out_and_arguments_change(capture):
    program = capture(remember, X.clone(), [X])
    for x in (X.numpy().copy(), X.clone()):
        history = [x * 0]
        same, length = program(x, history)
        assert same is x and length == 2 and type(history[1]) is type(x) and history[1].tolist() == [3, -3, 9]
        with pytest.raises(OverflowError):
            program(x, history)
        assert x.tolist() == [4, -8, 16] and len(history) == 3
    with pytest.raises(ab.InputError, match="x is read-only"):
        program(np.broadcast_to(np.float32(1), 3), [])
    records = np.ones(3, [("value", "f4"), ("tag", "i2")])
    with pytest.raises(ab.InputError, match="packed record array"):
        program(records["value"], [])
    assert records.tolist() == [(1, 1)] * 3


def test_tensors_print_as_in_pytorch(capture, capsys):
    def show(x):
        print("x is", x)
        return x + 1

    assert type(capture(show, X)(X.numpy()[::-1])) is np.ndarray
    assert capsys.readouterr().out == f"x is {X.flip(0)}\n"


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((3,), 2.0))
        self.register_buffer("total", torch.zeros(3))
        self.calls, self.last = 0, None

    def forward(self, x):
        self.calls += 1
        self.total += x * self.gain
        if x.sum() < 0:
            raise ValueError("negative")
        change = x if self.last is None else x - self.last
        self.last = x.clone()
        return self.total + change, self.calls


def test_state_is_kept_also_when_a_call_fails(capture):
    model, eager = Counter(), Counter()
    program = capture(model, X)
    with torch.no_grad():
        model.gain.zero_(), model.total.fill_(9)
        for x, as_array in [(X, False), (-X, True), (X * 3, True), (-X, False), (X, False)]:
            if x.sum() < 0:
                for run, argument in ((program, x.numpy() if as_array else x), (eager, x)):
                    with pytest.raises(ValueError):
                        run(argument)
            else:
                total, calls = program(x.numpy() if as_array else x)
                torch.testing.assert_close((torch.as_tensor(total), calls), eager(x))
    assert (model.calls, model.last, model.total.tolist()) == (0, None, [9] * 3)


def test_copies_and_files_have_the_state_of_their_moment(tmp_path):
    program = ab.capture(Counter(), X)
    program(X)
    program.save(tmp_path / "p.abp")
    others = [ab.load(tmp_path / "p.abp"), copy.deepcopy(program), pickle.loads(pickle.dumps(program))]
    want = program(X * 2)
    for other in others:
        torch.testing.assert_close(other(X * 2), want)


def test_threads_take_turns_at_the_state():
    program = ab.capture(Counter(), X)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: program(X)[1], range(200))) == list(range(1, 201))


class Borrowing(nn.Module):
    """The second call writes to a buffer, through an attribute that the first call pointed at it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("base", torch.ones(3))
        self.current = torch.zeros(3)

    def forward(self, x):
        self.current.add_(x)
        self.current = self.base
        return x * self.base


def test_a_weight_that_state_comes_to_refer_to_is_state(capture):
    program, eager = capture(Borrowing(), X), Borrowing()
    for _ in range(3):
        torch.testing.assert_close(program(X), eager(X))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(512, 64), nn.Linear(64, 512, bias=False)
        self.head.weight = self.embed.weight
        self.transposed = self.embed.weight.detach().t()
        self.unused = nn.Parameter(torch.zeros(512, 64))

    def forward(self, ids):
        hidden = self.embed(ids)
        return self.head(hidden) + hidden @ self.transposed


def test_tied_weights_are_stored_once(tmp_path):
    model, ids = Tied(), torch.tensor([[3, 500]])
    program = ab.capture(model, ids)
    program.save(tmp_path / "p.abp")
    program.to_onnx(tmp_path / "p.onnx")
    for name in ("p.abp", "p.onnx"):
        assert 1 < (tmp_path / name).stat().st_size / model.embed.weight.nbytes < 1.1
    torch.testing.assert_close(ab.load(tmp_path / "p.abp")(ids), model(ids), rtol=1e-4, atol=1e-4)


def test_a_result_is_no_way_to_write_a_weight(capture):
    weight = torch.ones(20)
    program = capture(lambda x: weight, X)
    for x in (X, X.numpy()):
        program(x)[:] = 0
        assert program(x).tolist() == [1] * 20


class Kind(enum.Enum):
    LOW, HIGH = "low", "high"


@dataclasses.dataclass
class Report:
    kind: Kind
    peak: tuple
    facts: tuple


class TooBig(KeyError):
    pass


def report(x, floor):
    if x.max() > 100:
        raise TooBig("peak", int(x.argmax()))
    kind = Kind.HIGH if x.sum() > 0 else floor.kind
    return Report(kind, x.max(0), (x.shape, x.dtype, x.device, b"\0raw", None))


def test_classes_come_back_with_their_names_fields_and_bases(capture):
    floor = Report(Kind.LOW, None, None)
    program = capture(report, X, floor)
    for x in (X, -X[:1]):
        got, want = program(x, floor), report(x, floor)
        assert dataclasses.is_dataclass(got) and repr(got) == repr(want)
        assert type(got.peak) is torch.return_types.max and type(got.facts[0]) is torch.Size
    with pytest.raises(KeyError) as caught:
        program(X * 100, floor)
    assert (type(caught.value).__name__, caught.value.args) == ("TooBig", ("peak", 2))


def test_what_a_file_cannot_hold_is_listed_at_once(tmp_path):
    def unportable(x):
        return torch.histogram(x, 2).hist, len

    program = ab.capture(unportable, X)
    assert len(program.opaque_ops) == 1 and "histogram" in program.opaque_ops[0]
    np.testing.assert_allclose(program(X.numpy())[0], torch.histogram(X, 2).hist)
    with pytest.raises(
        ab.ExportError, match=r"(?s)test_program.py:\d+: .*histogram.*return torch.histogram.*no portable"
    ):
        program.save(tmp_path / "p.abp")
    assert not list(tmp_path.iterdir())
    assert all(any("histogram" in why for _, why in found) for found in program.obstacles().values())


def test_the_text_shows_source_lines_and_weights_are_constants():
    program = ab.capture(Counter(), X)
    assert "self.total += x * self.gain" in str(program)
    assert not any("gain" in name for name in program.state) and any("total" in name for name in program.state)
    assert any(node.op is ops.constant for node in program.module.walk())


def test_gradients_reach_the_arguments(capture):
    layer, x = nn.Linear(3, 2), X.clone().requires_grad_()
    capture(layer, x)(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0))
    assert layer.weight.grad is None


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_warm_program_still_looks_at_its_arguments():
    def scaled(x, n: int):
        return x.sum(0) * n, x.max()

    x = torch.randn(2, 3)
    program = ab.capture(scaled, x, 2)
    for _ in range(8):
        torch.testing.assert_close(program(x, 2), scaled(x, 2))
    nested = torch.nested.nested_tensor([X, X])
    for wrong in (x.double(), x.int(), x.half(), x[0], x.to("meta"), x.to_sparse(), nested, None):
        with pytest.raises(ab.InputError, match="the argument x"):
            program(wrong, 2)
    with pytest.raises((OverflowError, ab.InputError)):
        program(x, 2**70)
    for other in (torch.randn(3, 2).T, torch.randn(4, 3), x[:1].expand(2, 3), nn.Parameter(x, requires_grad=False)):
        torch.testing.assert_close(program(other, 3), scaled(other, 3))
    leaf = x.clone().requires_grad_()
    program(leaf, 5)[0].sum().backward()
    assert leaf.grad.eq(5).all()
    with ab.profile() as report:
        program(x, 2)
    assert report.spans


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_a_warm_program_still_checks_its_arguments_and_takes_any_strides(convert):
    def scaled(x, factor=2.0, *, shift=None):
        return x[:, 0] * factor, x.sum()

    x = torch.arange(6.0).view(2, 3)
    program = ab.capture(scaled, ab.Spec((None, 3)))
    for _ in range(6):
        program(convert(x))
    for other in x, x.repeat(2, 1)[::2], x.T.contiguous().T, x[:1]:
        given = other if convert is torch.clone else convert(other)
        torch.testing.assert_close([*map(torch.as_tensor, program(given, 3.0))], [*scaled(other, 3.0)])
    for wrong, cause in [(x.int(), "dtype int32"), (x[0], "rank 1"), (x.T.contiguous(), "size 2 in dimension 1")]:
        with pytest.raises(ab.InputError, match=cause):
            program(convert(wrong))
    with pytest.raises(ab.InputError, match="not a float"):
        program(convert(x), 3)
    with pytest.raises(ab.InputError, match="too many positional"):
        program(convert(x), 3.0, None)


def test_a_program_inside_captured_code_is_refused_by_name():
    program = ab.capture(lambda x: x + 1, torch.ones(3))
    with pytest.raises(ab.CaptureError, match="a `Program` is called inside"):
        ab.jit(lambda x: program(x) * 2, backend="torch")(torch.ones(3))
