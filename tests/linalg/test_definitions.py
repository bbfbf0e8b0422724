"""Linear algebra beyond the samples of `op_db`: higher derivatives, errors, strides, rows, files, ONNX and C."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from c_export import exported
from torch import linalg

import anabranch as ab


def matrix(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def spread(a):
    return a @ a.mT + torch.eye(a.shape[-2], dtype=a.dtype)


SMOOTH = {
    "solvers": lambda a: [linalg.solve(spread(a), a), linalg.det(spread(a)), linalg.slogdet(spread(a)).logabsdet],
    "triangles": lambda a: [torch.cholesky_solve(a, linalg.cholesky(spread(a))), *linalg.lu(a)[1:]],
    "orthogonal": lambda a: [*linalg.qr(a), *linalg.svd(a, full_matrices=False)],
    "spectra": lambda a: [linalg.pinv(a), linalg.lstsq(a, a.cos()).solution, *linalg.eigh(spread(a.cos()) + a @ a.mT)],
}


@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives_are_eagers(name):
    def curvature(a):
        (slope,) = torch.autograd.grad(sum(y.sin().sum() for y in SMOOTH[name](a)), a, create_graph=True)
        return slope, torch.autograd.grad(slope.sin().sum(), a)[0]

    compiled = ab.jit(curvature, backend="torch")
    for shape in [(4, 3), (3, 4)]:
        a = matrix(*shape).requires_grad_()
        torch.testing.assert_close(compiled(a), curvature(a), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("function", [linalg.det, linalg.svdvals, linalg.eigvalsh, linalg.pinv, linalg.matrix_exp])
def test_gradients_where_values_repeat_or_vanish(function):
    compiled = ab.jit(lambda a: function(a), backend="torch")
    for a in (torch.eye(3), torch.zeros(1, 1), torch.ones(2, 2)):
        got, want = (torch.autograd.grad(f(a.requires_grad_()).sum(), a) for f in (compiled, function))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [linalg.cholesky, linalg.inv, lambda a: linalg.solve(a, a), torch.cholesky_inverse, lambda a: linalg.svd(a / a)],
)
def test_a_bad_matrix_raises_eagers_error(function):
    for a in (torch.zeros(2, 2), torch.stack([torch.ones(2, 2) + torch.eye(2), torch.zeros(2, 2)])):
        with pytest.raises(linalg.LinAlgError) as want:
            function(a)
        with pytest.raises(linalg.LinAlgError) as got:
            ab.jit(lambda a: function(a), backend="torch")(a)
        assert str(got.value) == str(want.value)


def results(a, b):
    solutions = linalg.solve(spread(a), b), linalg.solve(spread(a), b.mT, left=False), linalg.inv(spread(a))
    return *solutions, linalg.cholesky(spread(a)), *linalg.qr(a), *linalg.lu(a), linalg.det(spread(a))


def test_results_have_eagers_strides():
    def more(a, b):
        return *results(a, b), *linalg.svd(a), *torch.svd(a), *linalg.eigh(spread(a)), linalg.pinv(a)

    a, b = matrix(2, 4, 3), matrix(2, 4, 5)
    assert [x.stride() for x in ab.jit(more, backend="torch")(a, b)] == [x.stride() for x in more(a, b)]


def test_rows_with_their_own_matrix_and_with_a_shared_one():
    shared = spread(matrix(4, 4))

    def row(a, b):
        return *results(a, b), linalg.svdvals(a), linalg.solve(shared, b), torch.cholesky_solve(b, shared)

    a, b = matrix(5, 4, 3), matrix(5, 4, 2)
    want = [torch.stack(parts) for parts in zip(*map(row, a, b), strict=True)]
    torch.testing.assert_close(list(ab.jit(ab.batch(row), backend="torch")(a, b)), want)


def test_onnx_has_the_factorisations_that_take_a_fixed_number_of_steps(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    ab.capture(results, matrix(2, 4, 3), matrix(2, 4, 5)).to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for shape in [(2, 4, 3), (1, 3, 5)]:
        a, b = matrix(*shape), matrix(*shape[:2], 2)
        for got, want in zip(session.run(None, {"a": a.numpy(), "b": b.numpy()}), results(a, b), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-9)
    with pytest.raises(ab.ExportError, match=r"(?s)(?=.*no operator for singular values)(?=.*test_definitions.py:\d+)"):
        ab.capture(lambda a: linalg.svdvals(a), matrix(3, 3)).to_onnx(tmp_path / "other.onnx")


def shifted(a):
    shift = 0.0
    while True:
        try:
            factor = linalg.cholesky(a + shift * torch.eye(len(a)))
            return factor, shift, linalg.svdvals(a), linalg.inv(a)
        except linalg.LinAlgError:
            if shift > 4:
                linalg.inv(a * 0)
            shift += 1.5


WITHOUT_PYTORCH = """
import sys
sys.modules["torch"] = None
import numpy as np, anabranch as ab
program = ab.load(sys.argv[1])
print(program(np.array([[1, 2], [2, 1]], np.float32))[1])
try:
    program(-9 * np.eye(2, dtype=np.float32))
except RuntimeError as error:
    print(type(error).__name__)
"""


@pytest.mark.slow
def test_a_handler_ships_in_a_file_and_as_c(tmp_path):
    program, a, hopeless = ab.capture(shifted, torch.eye(3)), torch.tensor([[1.0, 2], [2, 1]]), -9 * torch.eye(2)
    program.save(tmp_path / "model.abp")
    with pytest.raises(linalg.LinAlgError):
        ab.load(tmp_path / "model.abp", backend="torch")(hopeless)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_PYTORCH, tmp_path / "model.abp"], capture_output=True, text=True
    )
    assert done.stdout.split() == ["1.5", "_LinAlgError"], done.stderr
    folder = exported.build(program, tmp_path / "c", "CFLAGS=-O0")
    exported.assert_same(exported.outputs(exported.run(folder, [a]))[-4:], shifted(a))
    assert "LinAlgError: linalg.inv: The diagonal element 1 is zero" in exported.run(folder, [hopeless]).stdout
