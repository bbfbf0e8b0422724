"""Tries what a new user would after `pip install .`: the README's example, and each `anabranch` command.

It needs nothing but that install. `make test-install` makes one, and runs this in it.
"""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import anabranch as ab

README = Path(__file__).resolve().parent.parent / "README.md"
A, B = 2 * torch.eye(3), torch.ones(3)


def run(*command, status=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == status and "Traceback" not in done.stderr, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def anabranch(line, status=0):
    return run(Path(sys.executable).with_name("anabranch"), *line.split(), status=status)


def try_the_example():
    """Gives eager's result."""
    blocks = re.findall(r"^```python\n(.*?)^```", README.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    Path("example.py").write_text(next(block for block in blocks if "def solve" in block), "utf-8")
    with warnings.catch_warnings(record=True) as said:
        names = runpy.run_path("example.py")
    assert not [warning for warning in said if "nabranch" in f"{warning.filename}{warning.message}"], said
    eager = names["solve"].__wrapped__
    torch.testing.assert_close((names["x"], names["steps"]), eager(A, B))
    torch.testing.assert_close(ab.jit(eager, backend="native")(A, B), eager(A, B))
    return eager(A, B)


def try_the_commands(wanted):
    np.save("a.npy", A)
    np.save("b.npy", B)
    assert ab.__version__ in anabranch("--version")
    assert "while" in anabranch("explain example.py:solve a.npy b.npy")
    anabranch("export example.py:solve a.npy b.npy -o exported.abp")
    for program in ("solve.abp", "exported.abp"):
        anabranch(f"run {program} a.npy b.npy --backend native -o result.npz")
        np.testing.assert_allclose(np.load("result.npz")["output.0"], wanted[0], rtol=1e-5)
    anabranch("run solve.abp a.npy b.npy -o result.safetensors")
    assert "loop" in anabranch("show solve.abp")
    assert "#include" in anabranch("show solve.abp --code")
    assert anabranch("show solve.abp --schedule")
    anabranch("show solve.abp --html graph.html")
    assert "<html" in Path("graph.html").read_text("utf-8")
    anabranch("export solve.abp -o solve_c")
    run("make", "-s", "-C", "solve_c")
    assert "0.4999" in run("solve_c/example", "solve_c/weights.bin", str(A.tolist()), str(B.tolist()))
    if importlib.util.find_spec("onnx") is None:
        assert "[onnx]" in anabranch("export solve.abp -o solve.onnx", status=1)
    assert os.environ["ANABRANCH_CACHE"] in anabranch("cache")
    anabranch("cache clear")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["ANABRANCH_CACHE"] = os.path.join(folder, "cache")
        try_the_commands(try_the_example())
    print(f"The plain install works on Python {sys.version.split()[0]} and PyTorch {torch.__version__}.")
