"""The conformance corpus, through `check.py`'s own checks."""

import contextlib
import functools
import io
from pathlib import Path

import check
import pytest
import torch
from native.corpus_specialised import always_specialised
from subjects import SUBJECTS

import anabranch as ab

CORPUS = Path(check.__file__).parent
CASES = {case.name: case for case in check.load_cases(CORPUS / "cases", ["*"])}
pytestmark = pytest.mark.filterwarnings("ignore")


def run(checker, case, subject):
    with contextlib.redirect_stdout(io.StringIO()):
        checker(case, SUBJECTS[subject])


@pytest.mark.parametrize("subject", ["torch", "native", "saved"])
@pytest.mark.parametrize("name", CASES)
def test_values(name, subject):
    run(check.check_values, CASES[name], subject)


@pytest.mark.parametrize("name", CASES)
def test_values_on_specialised_code(name):
    with always_specialised():
        run(check.check_values, CASES[name], "native")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.grad])
def test_gradients_on_torch(name):
    run(check.check_gradients, CASES[name], "torch")


# Each costs two compilations. `check.py native --grad` runs them all.
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.grad][::4])
def test_gradients_on_native(name):
    run(check.check_gradients, CASES[name], "native")


BEYOND_ONNX = {
    "numerical.cholesky_retries_with_more_jitter": "an `except` or `finally` handles the failure",
    "numerical.reweighted_least_squares": "no operator for least squares",
    "numerical.singular_values_shrink_to_a_low_rank": "no operator for singular values",
}


@pytest.mark.parametrize("name", [name for name in CASES if not (name.startswith("recursion.") or name in BEYOND_ONNX)])
def test_onnx(name):
    if not check.is_pure(CASES[name]):
        pytest.skip("ONNX has no form for this case's effects or arguments")
    if any(getattr(argument, "dtype", None) is torch.bfloat16 for argument in CASES[name].arguments()[0]):
        pytest.skip("ONNX Runtime is fed through NumPy, which has no bfloat16")
    run(check.check_values, CASES[name], "onnx")


@pytest.mark.parametrize(("name", "cause"), BEYOND_ONNX.items())
def test_onnx_names_the_line_that_it_cannot_hold(name, cause):
    with pytest.raises(ab.ExportError, match=rf"numerical.py:\d+: .*{cause}"):
        run(check.check_values, CASES[name], "onnx")


@functools.cache
def model(file):
    return check.load_cases(CORPUS / "models", [file])[0]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["bert", "gpt2"])
def test_pretrained_model(file):
    run(check.check_values, model(file), "native")
