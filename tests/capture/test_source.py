"""Source as users have it. Capture takes the code that is loaded, or says why not."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from support import agree

import anabranch as ab

TEXT = "def f(x):\n    # é\n    if x.sum() > 0:\n        return x * 2\n    return x - len('é')\n"


def load(path, data):
    path.write_bytes(data)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.f


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("    ", "\t").rstrip().encode(),
        ("# coding: latin-1\n\f\n" + TEXT).encode("latin-1"),
    ],
    ids=["crlf", "cr", "bom", "tabs", "latin-1"],
)
def test_forms_of_a_file(tmp_path, data):
    agree(load(tmp_path / "user.py", data))


@pytest.mark.parametrize("edit", [("* 2", "* 3"), ("> 0", "< 0"), ("def f(x)", "def f(x"), ("def f", "def g")])
def test_an_edited_function_is_refused(tmp_path, edit):
    function = load(tmp_path / "user.py", TEXT.encode())
    (tmp_path / "user.py").write_text(TEXT.replace(*edit), "utf-8")
    with pytest.raises(ab.CaptureError, match="not the code that is loaded"):
        ab.jit(function)(torch.ones(2))


def test_an_edit_elsewhere_in_the_file_is_harmless(tmp_path):
    function = load(tmp_path / "user.py", TEXT.encode())
    (tmp_path / "user.py").write_text("def f(x):\n    return x\n\n\n" + TEXT, "utf-8")
    agree(function)


def test_lambdas_that_share_a_line():
    for function in (lambda x: x + 1, lambda x: x * 3, (lambda k: lambda x: x - k)(2), lambda x: 5, lambda x: 6):
        agree(function)


def test_a_function_whose_asserts_pytest_rewrote():
    def checked(x):
        assert x.sum() > 0, "not positive"
        for value in x:
            assert value < 7
        return x

    agree(checked)


def test_text_given_to_exec_is_refused():
    scope = {}
    exec(TEXT, scope)
    with pytest.raises(ab.CaptureError, match="not available"):
        ab.jit(scope["f"])(torch.ones(2))


def test_python_dash_c_and_ipython_cells():
    script = f"""{TEXT}
import torch, anabranch as ab
print(ab.jit(f, backend="torch")(torch.ones(1)))
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
shell = InteractiveShell.instance(config=Config(HistoryManager=dict(enabled=False)))
shell.run_cell("import torch, anabranch as ab")
for k in (3, 4):
    shell.run_cell(f"import math\\n@ab.jit(backend='torch')\\ndef g(x):\\n    return x * math.floor({{k}})")
    shell.run_cell("print(g(torch.ones(1)))")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["tensor([2.])", "tensor([3.])", "tensor([4.])"], done.stdout + done.stderr


def test_a_wrapper_whose_code_was_renamed():
    def wrapper(x):
        return x + 1

    wrapper.__code__ = wrapper.__code__.replace(co_name="no_grad", co_qualname="no_grad")
    assert ab.jit(wrapper, backend="torch")(torch.ones(1)).item() == 2


@pytest.mark.parametrize(
    "text",
    [
        "def f(\n    x,\n):\n    y = '''\nat the margin\n'''\n# a remark\n    return x * sum([\n1, len(y)\n])\nz = 1\n",
        "def f(x):\n    return x + \\\n1\n",
        "def f(x):\n    if x.sum() > 0:\n        return x\n    return z\n\n    z = 1\nz = 2\n",
        "def keep(*a):\n    return lambda f: f\n@keep(\n1,\n)\ndef f(x): return -x\nasync def g(): pass\n",
        "def keep(f):\n    return f\n@(\n    keep\n)\ndef f(x):\n    return -x\n",
        "class A:\n    class B:\n        __k = 3\n        def g(self, x):\n            return x * self.__k\n"
        "    __k = 5\nf = A.B().g\n",
    ],
    ids=["margins", "continued", "dead code", "decorated", "bracketed", "private"],
)
def test_where_a_definition_ends(tmp_path, text):
    agree(load(tmp_path / "user.py", text.encode()))
