"""`Program.to_onnx`: the inputs and outputs of a model, and what it refuses."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import anabranch as ab

X = torch.tensor([1.0, -2.0, 4.0])


@pytest.fixture
def export(tmp_path):
    def run(program, **options):
        program.to_onnx(tmp_path / "m.onnx", **options)
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
        return onnxruntime.InferenceSession(tmp_path / "m.onnx")

    return run


def run(session, **inputs):
    return session.run(
        None, {name: value if type(value) is list else np.asarray(value) for name, value in inputs.items()}
    )


def test_inputs_are_named_after_the_parameters(export):
    def mix(batch, n, gain, history, flag):
        return {"sum": batch["a"] * gain + batch["b"][0] + n, "count": len(history) if flag else 0}

    session = export(ab.capture(mix, {"a": X, "b": (X + 1,)}, 2, 0.5, [X + 2, X + 3], True))
    assert [(slot.name, slot.type) for slot in session.get_inputs()] == [
        ("batch.a", "tensor(float)"),
        ("batch.b.0", "tensor(float)"),
        ("n", "tensor(int64)"),
        ("gain", "tensor(double)"),
        ("history", "seq(tensor(float))"),
    ]
    assert [slot.name for slot in session.get_outputs()] == ["output.sum", "output.count"]
    total, count = run(session, **{"batch.a": X[:2], "batch.b.0": X[:1]}, n=1, gain=2.0, history=[X.numpy()])
    assert total.tolist() == [4, -2] and count == 1


def test_a_default_that_the_example_left_out_is_built_in(export):
    session = export(ab.capture(lambda x, gain=2.0, shift=1: x * gain + shift, X, shift=1))
    assert [slot.name for slot in session.get_inputs()] == ["x", "shift"]
    assert run(session, x=X, shift=0)[0].tolist() == [2, -4, 8]


def test_named_sizes_are_dynamic_axes_and_must_agree(export):
    specs = ab.Spec(("batch", 3), torch.float32), ab.Spec(("batch", None), torch.float32)
    session = export(ab.capture(lambda x, y: x * y.sum(1, keepdim=True), *specs))
    assert [slot.shape for slot in session.get_inputs()] == [["batch", 3], ["batch", "y_dim1"]]
    assert session.get_outputs()[0].shape == ["batch", 3]
    with pytest.raises(Exception, match="a size of y does not match"):
        run(session, x=torch.ones(2, 3), y=torch.ones(1, 5))


def test_a_pinned_number_is_still_an_input_and_is_checked(export):
    session = export(ab.capture(lambda x, axis: x.sum(axis), torch.ones(2, 3), 1))
    assert run(session, x=torch.ones(1, 4), axis=1)[0].tolist() == [4]
    with pytest.raises(Exception, match="InputError.*axis"):
        run(session, x=torch.ones(1, 4), axis=0)


def test_paths_share_outputs_and_leave_the_others_empty(export):
    def several(x):
        if x.sum() > 10:
            return None
        if x.sum() > 0:
            return x + 1, [(i, value, 7) for i, value in enumerate(x) if value > 0]
        return (x - 1,)

    session = export(ab.capture(several, X))
    assert run(session, x=X * 9) == [None] * 4
    first, *rest = run(session, x=-X)
    assert first.tolist() == [-2, 1, -5] and rest == [None] * 3
    assert [np.array(output).tolist() for output in run(session, x=X)] == [[2, -1, 5], [0, 2], [1, 4], [7, 7]]


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.total += x
        x.zero_()
        return self.total / self.calls


def test_state_and_written_arguments_are_further_inputs_and_outputs(export):
    program, eager = ab.capture(Running(), X.clone()), Running()
    session, state = export(program), program.state
    for _ in range(3):
        outputs = dict(zip((slot.name for slot in session.get_outputs()), run(session, x=X, **state)))
        state = {name: outputs[f"{name}.next"] for name in state}
        np.testing.assert_allclose(outputs["output"], eager(X.clone()))
        assert not outputs["x.next"].any()


def test_prints_and_strings_are_dropped_with_a_warning_and_a_raise_fails_the_run(export):
    def noisy(x):
        print(x)
        if x.sum() < 0:
            raise ValueError("negative sum")
        return x * 2, "label"

    with pytest.warns(UserWarning) as caught:
        session = export(ab.capture(noisy, X))
    assert "test_models.py" in str(caught[0].message) and "'label'" in str(caught[1].message)
    assert run(session, x=X)[0].tolist() == [2, -4, 8]
    with pytest.raises(Exception, match="ValueError: negative sum"):
        run(session, x=-X)


def test_a_failure_that_can_be_foreseen_can_be_handled(export):
    def pick(x, i, n):
        try:
            return x[i] * (7 // n)
        except IndexError:
            return x.sum()
        except ZeroDivisionError:
            return x.min()

    session = export(ab.capture(pick, X, 1, 1))
    for i, n in [(1, 2), (-3, -2), (3, 0), (-4, 1), (0, 0)]:
        assert run(session, x=X, i=i, n=n)[0] == pick(X, i, n).item()


def halve(x):
    return x if x.abs().max() < 1 else halve(x / 2) + 1


def test_every_blocker_is_reported_with_its_line(tmp_path):
    def blocked(x):
        runs = [[]]
        for value in x:
            runs.append([value])
        try:
            x = x.view(2, -1).flatten()
        except RuntimeError:
            pass
        return torch.histogram(halve(x), 2).hist, runs

    with pytest.raises(ab.ExportError) as caught:
        ab.capture(blocked, X).to_onnx(tmp_path / "m.onnx")
    for part in ("recursive", "halve(x / 2) + 1", "histogram", "list of lists", "`except`", "test_models.py:"):
        assert part in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("asked", [True, False])
def test_large_weights_go_to_a_file_beside_the_model(export, tmp_path, monkeypatch, asked):
    layer = nn.Linear(3, 4000)
    if not asked:
        monkeypatch.setattr("anabranch.backends.onnx.graph.MAX_INLINE_BYTES", 1000)
    session = export(ab.capture(layer, X), **({"external_data": True} if asked else {}))
    assert (tmp_path / "m.onnx").stat().st_size < 10_000 < (tmp_path / "m.onnx.data").stat().st_size
    assert len(list(tmp_path.iterdir())) == 2
    np.testing.assert_allclose(run(session, input=X)[0], layer(X).detach(), atol=1e-5)


def test_arguments_that_were_one_tensor_must_be_equal(export):
    session = export(ab.capture(lambda query, key: query * 2 if query is key else query - key, X, X))
    assert run(session, query=X, key=X.clone())[0].tolist() == [2, -4, 8]
    for key in (X + 1, X[:1]):
        with pytest.raises(Exception, match="query and key must be equal"):
            run(session, query=X, key=key)
