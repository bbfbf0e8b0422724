"""`stride` and `as_strided` of tensors that are not row-major."""

import pytest
import torch

import anabranch as ab

LAYOUTS = {
    "row-major": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "with gaps": lambda x: torch.cat([x, x], 2)[..., : x.size(2)],
    "with steps": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda x: x[:1].expand_as(x),
}
VIEWS = {
    "itself": lambda x: x,
    "cropped": lambda x: x[:, 1:, :-1],
    "computed": lambda x: x.transpose(1, 2) * 2,
    "reshaped": lambda x: x.transpose(0, 1).reshape(x.size(1), -1),
    "picked": lambda x: (x.mT + 1 if x.sum() > 0 else x + 1)[1:],
    "by a kernel": lambda x: torch.linalg.inv(x[0, :3, :3].exp() + 9 * torch.eye(3)),
}


def examples():
    torch.manual_seed(0)
    bases = torch.rand(2, 3, 4), -torch.rand(3, 5, 3)
    return [layout(x) for layout in LAYOUTS.values() for x in bases]


@pytest.mark.parametrize("name", VIEWS)
def test_strides_are_eagers(name):
    def strides(x):
        return VIEWS[name](x).stride()

    compiled = ab.jit(strides, backend="torch")
    assert [compiled(x) for x in examples()] == [strides(x) for x in examples()]


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("is_leaf", [False, True])
def test_windows_along_the_last_axis(name, is_leaf):
    def windows(x):
        y = VIEWS[name](x)
        return y.as_strided((*y.shape[:-1], y.size(-1) - 1, 2), (*y.stride(), y.stride(-1))).square()

    compiled = ab.jit(windows, backend="torch")
    for x in (x for x in examples() if not is_leaf or all(x.stride())):
        found, wanted = compiled(x.requires_grad_(is_leaf)), windows(x)
        torch.testing.assert_close(found, wanted)
        if is_leaf:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, wanted)))


def test_a_write_goes_to_the_memory_that_the_strides_name():
    def mark(x):
        y = x.T + 1
        y.as_strided((3,), (1,)).zero_()
        return y

    x = torch.rand(4, 5)
    torch.testing.assert_close(ab.jit(mark)(x), mark(x), check_stride=True)


def test_an_export_follows_strides_that_a_branch_decides(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    def corner(x):
        y = x.T * 2 if x.sum() > 0 else x * 2
        return y.as_strided((2, 2), (1, 2)) + y.stride(0)

    ab.capture(corner, torch.rand(4, 3)).to_onnx(tmp_path / "corner.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "corner.onnx")
    for x in (torch.rand(4, 3), -torch.rand(3, 5)):
        torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), corner(x))


def test_a_place_in_a_gap_is_refused():
    with pytest.raises(ab.CaptureError, match="beyond the tensor"):
        ab.jit(lambda x: x[:, :2].as_strided((3,), (1,)), backend="torch")(torch.rand(4, 5))


def test_strides_that_the_graph_does_not_have_are_refused():
    with pytest.raises(ab.CaptureError, match="strides"):
        ab.jit(lambda x: torch.fft.rfft(x).real.stride(), backend="torch")(torch.rand(4, 5))
    with pytest.raises(ab.InputError, match="expanded leaf"):
        ab.jit(lambda x: x.as_strided((2,), (1,)) * 3, backend="torch")(torch.ones(2).expand(3, 2).requires_grad_())
