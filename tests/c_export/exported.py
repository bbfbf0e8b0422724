"""Builds an exported folder, and calls it through its example program."""

import ast
import re
import subprocess

import numpy as np
import torch

SANITIZED = "CFLAGS=-O0 -fsanitize=address"


def build(program, folder, *options):
    program.to_c(folder)
    subprocess.run(["make", "-s", "-j2", "-C", folder, *options], check=True, timeout=900)
    return folder


def plain(value):
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def run(folder, *calls, weights="weights.bin"):
    """The example's output for some calls, one after the other. AddressSanitizer would write to stderr."""
    words = [argument if isinstance(argument, str) else str(plain(argument)) for call in calls for argument in call]
    return subprocess.run([folder / "example", folder / weights, *words], capture_output=True, text=True, timeout=600)


def outputs(done):
    """Every output of every call that ended, in order."""
    assert done.stderr == ""
    return [ast.literal_eval(text) for text in re.findall(r"^\S+ = (.*)$", done.stdout, re.MULTILINE)]


def assert_same(found, expected):
    expected = plain(expected)
    if isinstance(expected, list):
        assert len(found) == len(expected)
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, float):
        assert type(found) is float
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    else:
        assert (type(found), found) == (type(expected), expected)
