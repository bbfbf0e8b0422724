"""What ONNX Runtime would round, optimise away or refuse to load, if the model were the obvious one."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import anabranch as ab


@pytest.fixture
def session(tmp_path):
    def make(function, *example):
        ab.capture(function, *example).to_onnx(tmp_path / "m.onnx")
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(tmp_path / "m.onnx", options)

    return make


def long_sums(x):
    v = x[:, 0]
    return {
        "sum": x.sum(0),
        "all": x.sum(),
        "mean": x.mean(0),
        "cumsum": v.cumsum(0)[-1],
        "cumprod": (1 + v * 1e-5).cumprod(0)[-1],
        "var": x.var(0),
        "norm": x.norm(dim=0),
        "softmax": x.softmax(0)[0],
        "last softmax": v.softmax(0)[0],
        "logsumexp": x.logsumexp(0),
        "layer_norm": F.layer_norm(v, v.shape)[0],
        "dot": v @ v,
        "gram": x.T @ x,
        "linear": F.linear(v, x.T),
        "pool": F.adaptive_avg_pool1d(x.T, 1),
    }


@pytest.mark.parametrize("is_fixed", [False, True])
def test_long_sums(is_fixed, session):
    x = torch.full((1_000_000, 2), 0.1)
    x[::2] = 0.3
    model = session(long_sums, ab.Spec(x.shape if is_fixed else ("n", 2), x.dtype))
    for given in [x] if is_fixed else [x, x[:6]]:
        wanted = long_sums(given.double()) | {"cumprod": long_sums(given)["cumprod"]}
        for got, (name, want) in zip(model.run(None, {"x": given.numpy()}), wanted.items(), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5 if name != "layer_norm" else 1e-4, err_msg=name)


def test_rows_far_from_zero_are_normalised(session):
    x = torch.arange(64.0).view(2, 32) % 7 + 3e4
    got = session(lambda x: F.layer_norm(x, (32,)), x).run(None, {"x": x.numpy()})[0]
    np.testing.assert_allclose(got, F.layer_norm(x.double(), (32,)), atol=2e-3)


SCALE, TINY = torch.tensor([3.0, 5.0], dtype=torch.float64), torch.full((1, 1), 1e-200, dtype=torch.float64)


def fine_constants(x):
    near_one, zeros, y = 1 + 1e-9, x - x.detach().abs(), x
    while y.sum() < 20:
        y = y * near_one + x
    return {
        "add": (zeros + 1e-300).log(),
        "sub": (zeros - 1e-60).abs().log(),
        "buffer": (zeros + TINY).log(),
        "folded": (zeros + SCALE.sum() * 2.0**-100 * 2.0**-100).log(),
        "mul": (x * near_one).exp(),
        "div": (x / near_one).exp(),
        "reciprocal": (near_one / x * x).exp(),
        "scaled product": (x @ x * 0.1).exp(),
        "divided product": (x @ x / 3).exp(),
        "by a size": (x @ x / math.sqrt(x.shape[0])).exp(),
        "by a norm": ((x / SCALE.norm()) @ x).exp(),
        "gate": x * (1.702 * x).sigmoid(),
        "layer_norm": F.layer_norm(x * 1e-3, (2,), eps=1e-5),
        "gelu": F.gelu(x) + F.gelu(x, approximate="tanh"),
        "clamp": x.relu().clamp(0.2, 0.3),
        "narrowed": x.float().double().exp(),
        "halved": x.half().double().exp(),
        "negative zero": x / -0.0,
        "loop": y,
    }


def test_float64_constants_keep_every_digit(session):
    x = torch.tensor([[0.1, 0.7], [1.3, 0.4]], dtype=torch.float64)
    results = session(fine_constants, ab.Spec((2, 2), x.dtype)).run(None, {"x": x.numpy()})
    pairs = zip(results, fine_constants(x).items(), strict=True)
    assert [name for got, (name, want) in pairs if not np.allclose(got, want, rtol=1e-13, atol=0)] == []


def lists(x, n, dtype):
    x = x.to(dtype)
    every, some, changed, flags = [x], [], [x, x], []
    for i in range(n):
        x = x.flip(0)
        every.append(x)
        flags.append(i > 0)
        if i % 2:
            some.append(x)
        changed.insert(1, x)
        changed[0] = changed[-2]
    widened = [[item.double() for item in items] for items in (every, some, changed[::2])]
    return *widened, flags, torch.stack(every).double(), torch.cat(changed).double()


@pytest.mark.parametrize("name", "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split())
def test_lists_of_every_dtype(name, session):
    x, dtype = torch.tensor([0.0, 3, 100]), getattr(torch, name)
    model = session(lambda x, n: lists(x, n, dtype), x, 2)
    for n in 0, 4:
        for got, want in zip(model.run(None, {"x": x.numpy(), "n": np.array(n)}), lists(x, n, dtype), strict=True):
            assert [item.tolist() for item in got] == [np.asarray(item).tolist() for item in want]


def test_an_optional_of_bfloat16_is_float32(session):
    model = session(lambda x: x.bfloat16() * 2 if x.sum() > 0 else None, torch.ones(2))
    assert model.run(None, {"x": np.full(2, 1.5, np.float32)})[0].tolist() == [3, 3]
    assert model.run(None, {"x": -np.ones(2, np.float32)}) == [None]
