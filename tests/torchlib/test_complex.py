"""Complex tensors and Fourier transforms, on every way of running a graph."""

import math
import operator

import numpy as np
import onnxruntime
import pytest
import torch
from c_export.exported import assert_same, build, outputs, run
from observe import require_same
from support import agree

import anabranch as ab

BACKENDS = pytest.mark.parametrize("backend", ["torch", "native"])
ANALYTIC = """exp expm1 log log1p log2 log10 sqrt rsqrt sigmoid reciprocal sin cos tan sinh cosh tanh asin acos atan
    asinh acosh atanh abs angle sgn square""".split()


def noise(*shape, dtype=torch.complex64):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def functions(z, w):
    found = [getattr(torch, name)(z) for name in ANALYTIC]
    return [*found, z * w, z / w, z**w, z**3, 2**z, (1 + 2j) * z.real, z.conj() - w, z == w, z.prod(0), z.cumprod(1)]


@BACKENDS
def test_functions_have_eagers_values_and_branch_cuts(backend):
    cuts = torch.tensor([complex(re, im) for re in (-2.0, -0.5, 0.5, 3.0) for im in (0.0, -0.0)]).view(2, 4)
    calls = [
        (noise(3, 5), noise(3, 5).flip(0)),
        (cuts, noise(2, 4)),
        (cuts * 1j, noise(1, 4)),
        (noise(2, 2).mH, cuts[:, :2]),
    ]
    agree(functions, lambda: calls, backend)


def test_nothing_overflows_between_large_operands():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, 0j])
    for got, want in zip(
        ab.jit(lambda z: (z.abs(), z[:2] / z[:2].conj()), backend="native")(z), (z.abs(), z[:2] / z[:2].conj())
    ):
        torch.testing.assert_close(got, want, atol=0, rtol=1e-6)


def transforms(x):
    spectrum = torch.fft.rfft(x)
    return (
        spectrum,
        torch.fft.irfft(spectrum, x.shape[-1]),
        torch.fft.ifft(torch.fft.fft(x * (1 - 2j)) * 2, norm="ortho"),
    )


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_every_length_and_batch(dtype, tolerance):
    compiled = ab.jit(transforms, backend="native")
    for length in [*range(1, 70), 122, 134, 343, 400, 1009, 2018, 4096, 30030, 70001]:
        x = noise(2 if length > 5000 else 2 + length * 7 % 35, length, dtype=dtype)
        for got, want in zip(compiled(x), transforms(x), strict=True):
            assert (got - want).abs().max() <= tolerance * want.abs().max(), length
    assert compiled.captures == 1


def test_signals_of_a_batch_do_not_mix():
    x = noise(3, 12, dtype=torch.float32)
    x[1, 0] = math.nan
    got = ab.jit(transforms, backend="native")(x)[0]
    torch.testing.assert_close(got[::2], torch.fft.rfft(x[::2]))
    assert got[1].isnan().all()


def round_trip(sound, hop, length):
    window = torch.hann_window(30)
    spectrum = torch.stft(sound, 40, hop, 30, window, return_complex=True)
    return spectrum, torch.istft(spectrum * 1j, 40, hop, 30, window, length=length)


@BACKENDS
def test_short_time_transforms(backend):
    real = lambda *shape: noise(*shape, dtype=torch.float32)
    calls = [(real(2, 200), 10, 200), (real(3, 97), 7, 80), (real(2, 90), 30, 90), (real(2, 15), 5, 15)]
    agree(round_trip, lambda: calls, backend)


def mandelbrot(c, history):
    z = torch.zeros_like(c)
    while (inside := z.real**2 + z.imag**2 < 4).sum() > 2 and len(history) < 9:
        z[inside] = z[inside] ** 2 + c[inside]
        history.append(z.sum())
    c[1:] *= 1j
    return z, torch.stack(history), c.imag, z.conj()


@BACKENDS
def test_loops_lists_writes_and_views(backend):
    agree(
        mandelbrot,
        lambda: [(noise(6), [noise(1)[0]]), (noise(9), [noise(1)[0]]), (noise(7).conj(), [noise(1)[0]])],
        backend,
    )


@BACKENDS
@pytest.mark.parametrize("is_complex", [True, False])
def test_copies_stay_apart_and_one_tensor_stays_one(backend, is_complex):
    def of_complex(z):
        w = z * 2
        return z, z.clone(), z[1:].clone(), w, w, w.clone(), w.view(-1, 1), torch.view_as_real(z).clone()

    def of_real(x):
        z = torch.complex(x, x.sin())
        return z.real.clone(), z.imag.clone(), x.sin()

    z, copies = (noise(4), of_complex) if is_complex else (torch.ones(4), of_real)
    compiled = ab.jit(copies, backend=backend)
    for _ in range(3):
        got, want = ([z, *run(z)] for run in (compiled, copies))
        for relation in (operator.is_, lambda a, b: a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()):
            assert [relation(a, b) for a in got for b in got] == [relation(a, b) for a in want for b in want]


def test_a_write_while_a_part_is_in_use_is_refused():
    def stale(z):
        part = z.real
        z += 1
        return part * 2

    with pytest.raises(ab.CaptureError, match="made a view of"):
        ab.jit(stale)(noise(3))


def test_opaque_operators_get_complex_tensors_from_native_code():
    agree(lambda z: torch.linalg.eigvals(z * 2).abs().sort().values + 1j, lambda: [(noise(3, 3),)], "native")


class Spectral(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(noise(3, 3, 2))

    def forward(self, x):
        spectrum = torch.fft.rfft(x)
        mixed = torch.zeros_like(spectrum)
        mixed[..., :2] = torch.einsum("bix,iox->box", spectrum[..., :2], self.weight)
        return torch.fft.irfft(torch.tanh(mixed / 9), x.shape[-1]) + mixed.abs().sum()


@BACKENDS
def test_first_and_second_gradients(backend):
    def gradients(run, model, x):
        x = x.clone().requires_grad_()
        first = torch.autograd.grad(run(x).square().sum(), [x, model.weight], create_graph=backend == "torch")
        return first, backend == "torch" and torch.autograd.grad(first[0].square().sum(), model.weight)

    model = Spectral()
    compiled = ab.jit(model, backend=backend)
    for x in noise(2, 3, 8, dtype=torch.float32), noise(4, 3, 7, dtype=torch.float32):
        torch.testing.assert_close(gradients(compiled, model, x), gradients(model, model, x), rtol=1e-3, atol=1e-2)


def test_rows_of_a_batch():
    row = lambda x: torch.fft.fft(x).abs() if x.sum() > 0 else torch.fft.ifft(x * 1j).real * 1
    x = noise(5, 6, dtype=torch.float32)
    torch.testing.assert_close(ab.batch(row)(x), torch.stack([row(each) for each in x]))


def test_saved_and_exported(tmp_path):
    def shift(z, turn):
        return torch.fft.ifft(torch.fft.fft(z) * torch.exp(1j * turn)), torch.fft.irfft(torch.fft.rfft(turn), len(turn))

    z, turn = noise(7), noise(7, dtype=torch.float32)
    want = shift(z, turn)
    program = ab.capture(shift, noise(4), torch.ones(4))
    program.save(tmp_path / "shift.abp")
    got = ab.load(tmp_path / "shift.abp")(z.numpy(), turn.numpy())
    assert got[0].dtype == np.complex64
    require_same([torch.from_numpy(x) for x in got], list(want), 1e-5, "saved")

    pairs, want = torch.view_as_real(z), [torch.view_as_real(want[0]), want[1]]
    assert_same(outputs(run(build(program, tmp_path / "c", "CFLAGS=-O0"), (pairs, turn))), want)
    program.to_onnx(tmp_path / "shift.onnx")
    got = onnxruntime.InferenceSession(tmp_path / "shift.onnx").run(None, {"z": pairs.numpy(), "turn": turn.numpy()})
    require_same([torch.from_numpy(x) for x in got], want, 1e-5, "ONNX")
