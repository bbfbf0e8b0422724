"""The kernels of linear algebra, with PyTorch's LAPACK, with NumPy's, and with none."""

import math

import pytest
import torch
from torch import linalg

import anabranch as ab
from anabranch.backends import native
from anabranch.backends.native.build import link
from anabranch.backends.native.host import lapack
from anabranch.passes import for_backend

SHAPES = [
    (2, 1, 1),
    (1, 2, 2),
    (3, 5, 3),
    (2, 3, 6),
    (1, 19, 19),
    (2, 45, 37),
    (1, 20, 41),
    (0, 3, 3),
    (2, 0, 2),
    (1, 2, 0),
]


def everything(a, b):
    """What is unique, and then what is unique up to signs."""
    spread = a @ a.mT + torch.eye(a.shape[-2], dtype=a.dtype)
    factor, (lu, pivots, _) = linalg.cholesky(spread), linalg.lu_factor_ex(a)
    solved = linalg.solve(spread.flip(-1), b), linalg.solve(spread.flip(-2), b.mT, left=False)
    halves = torch.cholesky_solve(b, factor), linalg.solve_triangular(factor / 50, b, upper=False, unitriangular=True)
    unique = factor, lu, pivots, *solved, *halves, *linalg.qr(a, "complete"), linalg.svdvals(a)
    return (*unique, linalg.eigvalsh(spread), linalg.lstsq(a, b).solution), linalg.eigh(spread, "U"), linalg.svd(a)


@pytest.fixture(scope="module", params=[torch.float32, torch.float64])
def compiled(request):
    function = ab.jit(everything, backend="native")
    function(*operands((2, 4, 3), request.param))
    return function, request.param


@pytest.fixture
def use_lapack(monkeypatch):
    def use(name):
        paths = [path for path in lapack.libraries() if name and name in path]
        if name and not any(map(lapack.table_of, paths)):
            pytest.skip(f"{name} exports no LAPACK here")
        monkeypatch.setattr(lapack, "libraries", lambda: paths)
        lapack.configure(link.load_shared("lapack.c"))

    yield use
    monkeypatch.undo()
    lapack.configure(link.load_shared("lapack.c"))


def operands(shape, dtype):
    generator = torch.Generator().manual_seed(sum(shape))
    return [torch.randn(size, dtype=dtype, generator=generator) for size in (shape, (*shape[:-1], 4))]


def close(got, want, dtype):
    tolerance = 2e-3 if dtype is torch.float32 else 1e-9
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("library", ["libtorch", "_umath_linalg", None])
def test_every_kernel_at_small_large_and_empty_sizes(compiled, use_lapack, library):
    function, dtype = compiled
    use_lapack(library)
    for shape in SHAPES:
        a, b = operands(shape, dtype)
        (unique, (values, vectors), (u, sizes, vh)), want = function(a, b), everything(a, b)
        close((unique, values, sizes), (want[0], want[1][0], want[2][1]), dtype)
        k = sizes.shape[-1]
        close(u[..., :k] * sizes[:, None] @ vh[:, :k], a, dtype)
        close(vectors * values[:, None] @ vectors.mT, a @ a.mT + torch.eye(shape[1]), dtype)
        for basis in (u, vh, vectors):
            close(basis.mT @ basis, torch.eye(basis.shape[-1], dtype=dtype).expand_as(basis), dtype)
        if a.numel() and (library == "libtorch" or (not library and k <= 6 and torch.backends.mkl.is_available())):
            close((u, vh), (want[2].U, want[2].Vh), dtype)


def test_matrices_of_low_rank_and_extreme_scale_without_lapack(compiled, use_lapack):
    function, dtype = compiled
    use_lapack(None)
    tiny = 1e-25 if dtype is torch.float32 else 1e-200
    changes = [lambda a: a[..., :2] @ a[:, :2], torch.zeros_like, torch.ones_like, lambda a: a * tiny]
    for height, change in enumerate(changes, 6):
        a, b = operands((1, height, 5), dtype)
        (unique, _, (u, sizes, vh)), scale = function(a := change(a), b), float(a.abs().max()) or 1.0
        close(u[..., :5] * (sizes / scale)[:, None] @ vh, a / scale, dtype)
        close(u.mT @ u, torch.eye(height, dtype=dtype)[None], dtype)
        close(unique[-1] * scale, linalg.pinv(a / scale) @ b, dtype)


def small(a):
    factor, status = linalg.cholesky_ex(a @ a.mT)
    _, pivots, zero = linalg.lu_factor_ex(a)
    return status, pivots, zero, linalg.qr(a).Q, linalg.eigh(a).eigenvectors, linalg.svd(a).U


def test_what_rounding_decides_is_decided_as_in_eager(use_lapack):
    """Matrices of small whole numbers are often singular, or have pivots of equal size."""
    use_lapack("libtorch")
    function, generator = ab.jit(small, backend="native"), torch.Generator().manual_seed(0)
    for _ in range(300):
        a = torch.randint(-3, 4, (4, 4), generator=generator).float()
        close(function(a), small(a), a.dtype)


def recovering(a, b):
    try:
        return linalg.solve(a, b) + linalg.cholesky(a).sum() + linalg.svdvals(a + b).sum()
    except linalg.LinAlgError:
        return b * 2


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_handler_gets_a_bad_matrix_but_not_a_bad_shape(backend):
    function, eye, ones = ab.jit(recovering, backend=backend), torch.eye(3), torch.ones(3)
    for a, b in [(eye, ones), (eye * 0, ones), (-eye, ones), (eye, ones * math.nan)]:
        torch.testing.assert_close(function(a, b), recovering(a, b), equal_nan=True)
    with pytest.raises(RuntimeError) as caught:
        function(eye, torch.ones(2))
    assert type(caught.value) is RuntimeError


def test_a_small_system_in_a_loop_is_inline_and_on_the_stack():
    def settle(x, rounds: int):
        for _ in range(rounds):
            x = linalg.solve(torch.outer(x, x) + torch.eye(3), x).tanh()
        return x

    generated = native.generate(for_backend(ab.capture(settle, ab.Spec((3,), torch.float32), 5).module))
    assert "ab_small_lu_f32" in generated.source and "ab_small_lu_solve_f32" in generated.source
    assert "ab_lu_f32" not in generated.source
    assert generated.source.count("_new(cx") <= 2  # The state that the loop carries.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_triangles_with_many_right_hand_sides(dtype):
    def solve(a, b):
        options = [(upper, unit) for upper in (False, True) for unit in (False, True)]
        solved = [linalg.solve_triangular(a, b, upper=upper, unitriangular=unit) for upper, unit in options]
        return *solved, linalg.solve_triangular(a.mT, b.mT, upper=True, left=False), torch.cholesky_solve(b, a.tril())

    torch.manual_seed(0)
    compiled = ab.jit(solve, backend="native")
    for batch, n, sides in ((3, 7, 100), (2, 1, 1), (2, 150, 33), (2, 16, 3001), (0, 3, 40), (2, 0, 40), (2, 3, 0)):
        a = torch.randn(batch, n, n, dtype=dtype) / (n + 1) + 2 * torch.eye(n)
        b = torch.randn(batch, n, sides, dtype=dtype)
        torch.testing.assert_close(compiled(a, b), solve(a, b), check_stride=batch * n * sides > 0)
