"""`cond_rows` and `switch_rows`, eager and compiled, against a Python loop over the rows."""

import collections
import dataclasses

import pytest
import torch
from torch import nn

import anabranch as ab

Pair = collections.namedtuple("Pair", "big count")
WAYS = ["eager", "torch", "native"]


def prepared(target, way):
    return target if way == "eager" else ab.jit(target, backend=way)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))

    def expensive(self, x, n):
        return {"y": ab.switch_rows(n, self.experts, x), "extra": Pair(x[:, 0] > 1, n + 1)}

    def cheap(self, x, n):
        return {"y": (-x[:, :2]).sqrt(), "extra": Pair(x[:, 0] < -1, n)}

    def forward(self, mask, x, n):
        return ab.cond_rows(mask, self.expensive, self.cheap, x, n)

    def one_by_one(self, mask, x, n):
        return torch.stack([self.experts[k](row) if on else (-row[:2]).sqrt() for on, row, k in zip(mask, x, n)])


@pytest.mark.parametrize("way", WAYS)
def test_values_and_gradients(way):
    torch.manual_seed(0)
    model = Router()
    run = prepared(model, way)
    for mask in [torch.rand(11) < 0.5, torch.ones(4).bool(), torch.zeros(4).bool(), torch.ones(1).bool()]:
        x = (torch.rand(len(mask), 3) * 2 + 0.1) * torch.where(mask, 1, -1)[:, None]
        n = torch.randint(3, (len(mask),))
        inputs = [x.requires_grad_(), *model.parameters()]
        got, want = run(mask, x, n), model.one_by_one(mask, x, n)
        torch.testing.assert_close(got["y"], want)
        assert type(got["extra"]) is Pair
        torch.testing.assert_close(tuple(got["extra"]), (x[:, 0].abs() > 1, n + mask))
        grads = [torch.autograd.grad(y.sin().sum(), inputs, materialize_grads=True) for y in (got["y"], want)]
        torch.testing.assert_close(*grads)
    empty = run(mask[:0], x[:0], n[:0])
    assert empty["y"].shape == (0, 2) and empty["extra"].big.dtype == torch.bool
    assert way == "eager" or run.captures == 1


@pytest.mark.parametrize("way", WAYS[:2])
def test_each_side_sees_only_its_rows(way, capsys):
    def loud(x):
        print("rows", x.shape[0])
        return x

    run = prepared(lambda mask, x: ab.cond_rows(mask, loud, torch.neg, x), way)
    assert run(torch.tensor([True, False, True]), torch.arange(3)).tolist() == [0, -1, 2]
    assert run(torch.tensor([False, False]), torch.arange(2)).tolist() == [0, -1]
    assert capsys.readouterr().out == "rows 2\n"


@dataclasses.dataclass
class Output:
    value: torch.Tensor
    nothing: None = None


@pytest.mark.parametrize("way", WAYS[:2])
def test_dataclasses_and_nested_inputs(way):
    run = prepared(lambda m, xs: ab.cond_rows(m, lambda d: Output(d["a"]), lambda d: Output(d["b"]), xs), way)
    got = run(torch.tensor([True, False]), {"a": torch.zeros(2), "b": torch.ones(2)})
    assert type(got) is Output and got.value.tolist() == [0, 1] and got.nothing is None


MASK = torch.tensor([True, False])


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize(
    "mask, other, kind, message",
    [
        (MASK.float(), torch.neg, TypeError, r"bool tensor, not float32\[2\]"),
        (MASK[:1], torch.neg, ValueError, r"bool\[1\].*float32\[2, 3\]"),
        (MASK[:, None], torch.neg, ValueError, r"bool\[2, 1\].*float32\[2, 3\]"),
        (MASK, lambda x: x.long(), ValueError, r"float32\[rows, 3\].*int64\[rows, 3\]"),
        (MASK, lambda x: x[:, :1], ValueError, r"float32\[rows, 3\].*float32\[rows, 1\]"),
        (MASK, lambda x: (x, x), ValueError, r"float32\[rows, 3\].*\(float32\[rows, 3\], float32\[rows, 3\]\)"),
        (MASK, lambda x: x.sum(0), ValueError, r"got 1 rows, but returned float32\[3\]"),
    ],
)
def test_errors_show_both(way, mask, other, kind, message):
    with pytest.raises(kind, match=message):
        prepared(lambda m, x: ab.cond_rows(m, torch.abs, other, x), way)(mask, torch.ones(2, 3))


@pytest.mark.parametrize("way", WAYS[:2])
def test_index_out_of_range(way):
    run = prepared(lambda index, x: ab.switch_rows(index, [torch.abs, torch.neg], x), way)
    for wrong in -1, 2:
        with pytest.raises(IndexError, match=f"holds {wrong}"):
            run(torch.tensor([0, wrong]), torch.ones(2))


def test_saves_and_exports(tmp_path):
    import onnxruntime

    def one(x):
        while x.sum() < 5:
            x = x * 2 + 1
        return x

    def both(x):
        return ab.cond_rows(x[:, 0] > 0.5, ab.batch(one), torch.neg, x)

    program = ab.capture(both, torch.rand(4, 3))
    program.save(tmp_path / "rows.abp")
    program.to_onnx(tmp_path / "rows.onnx")
    loaded = ab.load(tmp_path / "rows.abp", backend="torch")
    session = onnxruntime.InferenceSession(str(tmp_path / "rows.onnx"))
    torch.manual_seed(0)
    for x in torch.rand(9, 3), torch.ones(2, 3), torch.zeros(2, 3), torch.zeros(0, 3):
        want = torch.stack([one(row) if row[0] > 0.5 else -row for row in x]) if len(x) else x
        torch.testing.assert_close(loaded(x), want)
        torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), want)
