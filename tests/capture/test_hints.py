"""A refusal offers only remedies that its reader can apply."""

import importlib

import pytest
import torch

import anabranch as ab

LIBRARY = """
import time

def pool(x):
    return x.sum(int(x.sum()))

def in_a_branch(x):
    if x.sum() < 0:
        time.sleep(0)
    return x + 1

def after_a_return(x):
    if x.sum() >= 0:
        return x + 1
    time.sleep(0)
    return x + 1
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "pooling_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module("pooling_library")


def hint(call):
    with pytest.raises(ab.CaptureError) as caught:
        call(torch.zeros(2, 2))
    return str(caught.value).rpartition("hint: ")[2]


def test_refusal_in_a_library_names_the_users_call(library):
    def pooled(x):
        return library.pool(x)

    found = hint(ab.jit(pooled))
    assert f"`pooling_library`, which you call at {__file__}:{pooled.__code__.co_firstlineno + 1};" in found
    assert "ab.eager(" in found and "fallback=True" in found and "use a constant" not in found


def test_the_remedy_for_a_library_works(library):
    compiled = ab.jit(lambda x: ab.eager(library.pool)(x) + 1, backend="torch")
    assert [compiled(torch.zeros(2, 2)).tolist() for _ in range(2)] == [[1, 1]] * 2 and compiled.captures == 1


def test_a_compiled_library_function_has_no_call_to_mark(library):
    found = hint(ab.jit(library.pool))
    assert __file__ in found and "fallback=True" in found and "ab.eager" not in found


def test_own_code_gets_the_specific_remedy():
    assert "use a constant" in hint(ab.jit(lambda x: x.sum(int(x.sum()))))


def test_an_argument_has_no_line_to_move():
    assert "ab.eager" not in hint(lambda x: ab.jit(lambda y: y + 1)(x.to_sparse()))


@pytest.mark.parametrize("name", ["in_a_branch", "after_a_return"])
def test_a_branch_of_a_library_is_refused_only_when_it_is_taken(library, name):
    function, x = getattr(library, name), torch.ones(1)
    compiled = ab.jit(function, backend="torch")
    assert compiled(x) == 2
    with pytest.raises(ab.CaptureError, match=r"(?s)time.sleep.*fallback=True"):
        compiled(-x)
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert ab.jit(function, backend="torch", fallback=True)(-x) == 0
