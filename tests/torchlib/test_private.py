"""A private name that PyTorch drops costs only its own feature."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anabranch as ab
from anabranch.torchlib import private

# Every look-up fails, as far as Anabranch can tell, while PyTorch itself stays whole.
WITHOUT_ANY = """
import pkgutil, torch

resolve_name = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve_name("torch:gone" if path.startswith("torch") else path)
import anabranch as ab

def halve(x):
    while x.sum() > 1:
        x = x / 2
    return x

x = torch.tensor([9.0], requires_grad=True)
for backend in ("torch", "auto"):
    compiled = ab.jit(halve, backend=backend)
    assert [compiled(x.detach()).item() for _ in range(3)] == [0.5625] * 3
    assert torch.autograd.grad(compiled(x), x)[0].item() == 1 / 16
try:
    ab.jit(lambda x: torch.histogram(x, 2))(torch.ones(2))
except ab.Error as error:
    print(error)
"""


def test_a_first_call_does_not_import_dynamo():
    script = "import sys, torch, anabranch; anabranch.jit(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()"
    done = subprocess.run([sys.executable, "-c", f"{script}; print(*sys.modules)"], capture_output=True, text=True)
    assert "anabranch.capture" in done.stdout.split(), done.stderr
    assert not {"torch._dynamo", "sympy"} & set(done.stdout.split())


def test_this_release_has_every_name():
    ab.jit(lambda x: x, backend="torch")(torch.ones(1))
    assert private.missing == []


def test_calling_a_missing_name_says_what_needs_it(monkeypatch):
    monkeypatch.setattr(private, "missing", [])
    with pytest.raises(ab.Error, match=r"tracing needs `torch\._gone\.name`, which PyTorch .* does not have"):
        private.find("torch._gone:name", "tracing")()


def test_plain_programs_need_no_private_name():
    done = subprocess.run([sys.executable, "-c", WITHOUT_ANY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "an operator without a definition needs `torch." in done.stdout


def private_paths(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_other_module_reaches_for_private_names():
    found = [
        f"{file.name}: {path}"
        for file in Path(ab.__file__).parent.rglob("*.py")
        if file != Path(private.__file__)
        for path in private_paths(ast.parse(file.read_text("utf-8")))
        if path.startswith("torch.") and any(part[:1] == "_" and part[-2:] != "__" for part in path.split("."))
    ]
    assert found == []
