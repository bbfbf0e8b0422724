"""The error of a run has the frames of the user's code, as in eager."""

import contextlib
import traceback

import pytest
import torch
from torch import nn

import anabranch as ab
from anabranch.backends import tracebacks
from anabranch.ir import Location


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(3, 2), nn.Embedding(4, 2)

    def forward(self, x, ids):
        hidden = self.layer(x)
        return hidden.sum() + self.table(ids)


HEAD = Head()


@contextlib.contextmanager
def announced():
    try:
        yield
    finally:
        print("left")


def check(n):
    if n == 1:
        raise ValueError("one")
    if n == 2:
        raise ValueError("two")


def program(x, ids, n):
    with announced():
        check(n)
    while x.sum() > 1:
        x = x / 4 + HEAD(x, ids).sum() * 0
    assert n != 3, "three"
    return x * (12 // (n - 4))


GOOD = torch.ones(3), torch.tensor([1]), 0
BAD = [(torch.ones(5), *GOOD[1:]), (GOOD[0], torch.tensor([9]), 0), *((*GOOD[:2], n) for n in (1, 2, 3, 4))]


def frames(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    own = [frame for frame in traceback.extract_tb(caught.tb)[1:] if frame.filename == __file__]
    return caught.type, [(frame.name, frame.lineno, frame.line) for frame in own]


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_frames_are_eagers(backend, is_saved, tmp_path):
    with torch.no_grad():
        compiled = ab.jit(program, backend=backend)
        if is_saved:
            ab.capture(program, *GOOD).save(tmp_path / "program.abp")
            compiled = ab.load(tmp_path / "program.abp", backend=backend)
        for _ in range(2):
            for args in BAD:
                assert frames(compiled, *args) == frames(program, *args)
            compiled(*GOOD)


def test_frames_with_gradients():
    compiled = ab.jit(program, backend="torch")
    for args in BAD[:2]:
        assert frames(compiled, *args) == frames(program, *args)


@ab.eager
def complain(x):
    raise KeyError("no")


def calls_python(x):
    complain(x)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_frames_of_python_that_the_graph_calls_stay(backend):
    assert frames(ab.jit(calls_python, backend=backend), torch.ones(1)) == frames(calls_python, torch.ones(1))


def test_a_file_that_is_not_source_is_not_shown(tmp_path):
    (path := tmp_path / "notes").write_text("private\n")
    (frame,) = traceback.extract_tb(tracebacks.through(Location(str(path), 1, "f"), None))
    assert str(path) in frame.filename and not frame.line
