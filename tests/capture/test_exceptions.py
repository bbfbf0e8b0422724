"""What exceptions carry, and the errors of Anabranch that a program must not catch."""

import math

import numpy as np
import pytest
import torch
from support import agree

import anabranch as ab


def chain(error):
    if error is not None:
        return type(error), error.args, error.__suppress_context__, chain(error.__cause__), chain(error.__context__)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_exceptions_are_chained(backend):
    def wrap(n):
        try:
            raise KeyError(n)
        except KeyError as error:
            if n == 0:
                raise ValueError("cause") from error
            if n == 1:
                raise ValueError("none") from None
            if n == 2:
                raise
            raise ValueError("context")

    compiled = ab.jit(wrap, backend=backend)
    for n in range(4):
        with pytest.raises((KeyError, ValueError)) as want:
            wrap(n)
        with pytest.raises(want.type) as got:
            compiled(n)
        assert chain(got.value) == chain(want.value)


def test_the_program_reads_the_chain():
    def inspect(x):
        try:
            try:
                return x[2].item()
            except IndexError as error:
                raise KeyError("short") from error
        except KeyError as error:
            return f"{error}", type(error.__cause__) is IndexError, error.__context__ is error.__cause__

    agree(inspect)


def test_built_in_fields_are_set():
    agree(lambda n: (StopIteration(n).value, SystemExit(n).code, ImportError("no", name="m").name), lambda: [(3,)])


@pytest.mark.parametrize("read", [lambda e: e.args[0], lambda e: e.args[0] + 1, lambda e: f"{e}"])
def test_only_the_path_that_needs_an_unknown_message_is_refused(read):
    def code(x):
        try:
            if x[0] < 0:
                raise KeyError(3)
        except LookupError as error:
            return read(error)
        return 0

    compiled = agree(code)
    with pytest.raises(ab.CaptureError, match="message of an error"):
        compiled(torch.ones(0))


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_complex_power_cannot_be_caught(backend):
    def power(x, y):
        try:
            return x**y
        except Exception:
            return None

    calls = [(4.0, 0.5), (-2.0, 3.0), (0.0, -1.0), (-math.inf, 0.5), (-2.0, math.inf)]
    with pytest.raises(ab.CaptureError, match=r"(?s)complex.*return x\*\*y"):
        agree(power, lambda: calls, backend)(-4.0, 0.5)


def test_a_long_constant_is_no_overflow_of_the_program():
    def scale(n):
        try:
            return n * 2**70 if n < 0 else 1
        except OverflowError:
            return 0

    with pytest.raises(ab.CaptureError, match="more than 64 bits"):
        agree(scale, lambda: [(1,)])(-1)


def inverts(matrix):
    try:
        return np.linalg.inv(matrix.numpy()).tolist()
    except np.linalg.LinAlgError:
        return "singular"


def inverts_under_two_handlers(matrix):
    try:
        return torch.from_numpy(np.linalg.inv(matrix.numpy()))
    except (ValueError, RuntimeError):
        return matrix


def inverts_a_tensor(matrix):
    try:
        return torch.linalg.tensorinv(matrix, 1)
    except torch.linalg.LinAlgError:
        return matrix


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("program", [inverts, inverts_under_two_handlers, inverts_a_tensor])
def test_a_handler_sees_the_errors_of_an_opaque_call(program, backend):
    agree(program, lambda: [(torch.eye(2) * 4,), (torch.ones(2, 2),), (torch.eye(3),)], backend)


def test_a_handler_sees_a_view_that_the_strides_do_not_allow():
    convolution, lstm = torch.nn.Conv2d(3, 4, 3), torch.nn.LSTM(3, 4, batch_first=True)

    def program(x):
        images, sequences = x[:, :3].repeat(2, 5, 1, 1).permute(0, 3, 1, 2), x[:, :3].repeat(2, 1, 1)
        fits = []
        for y in (
            x,
            x * 2,
            x.t() == x[None, :, 0],
            x[:, ::2],
            x.t().contiguous(),
            convolution(images),
            lstm(sequences)[0],
        ):
            try:
                y.view(-1)
                fits.append(True)
            except RuntimeError:
                fits.append(False)
        return fits

    compiled = ab.jit(program, backend="torch")
    for x in (torch.randn(4, 5), torch.randn(5, 4).t()):
        assert compiled(x) == program(x)


@pytest.mark.parametrize("library, singular", [(np, np.zeros((2, 2))), (torch, torch.zeros(2, 2))])
def test_an_error_of_linear_algebra_keeps_its_class_past_a_finally(library, singular, capsys):
    def program(matrix):
        try:
            return library.linalg.tensorinv(matrix, 1)
        finally:
            print("done")

    with pytest.raises(library.linalg.LinAlgError):
        ab.jit(program, backend="torch")(singular)
    assert capsys.readouterr().out == "done\n"


def test_a_draw_from_an_outside_generator_does_not_skip_its_handler_unnoticed():
    generator = torch.Generator()

    def program(weights):
        try:
            return torch.multinomial(weights, 1, generator=generator)
        except RuntimeError:
            return None

    compiled = ab.jit(program, backend="torch")
    assert compiled(torch.tensor([0.0, 1.0])) == 1
    with pytest.raises(ab.CaptureError, match="no handler can see it"):
        compiled(torch.zeros(2))
