"""The `anabranch` command."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import anabranch as ab
from anabranch.cli import inputs, main

SOURCE = """
import time
import torch

def halve(x, limit):
    assert limit > 0, "the limit must be positive"
    steps = 0
    while x.sum() > limit:
        x, steps = x / 2, steps + 1
    return {"x": x, "steps": steps}

def clock(x):
    return x * time.time()

net = torch.nn.Linear(3, 2)
example = (torch.ones(3), 1.0)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("command")
    (path / "model.py").write_text(SOURCE)
    (path / "broken.py").write_text("x = 1\ny = x / 0\n")
    (path / "junk.npy").write_text("junk")
    x = np.full(4, 2, np.float32)
    np.save(path / "x.npy", x)
    np.savez(path / "both.npz", x=x, limit=1.0)
    np.savez(path / "unnamed.npz", x, 1.0)
    safetensors.numpy.save_file({"x": x, "limit": np.array(1.0)}, path / "both.safetensors")
    assert main(["export", f"{path}/model.py:halve", "float32[n]", "1.0", "-o", f"{path}/halve.abp"]) == 0
    return path


@pytest.fixture
def command(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        capsys.readouterr()
        return main(line.split()), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "inputs", ["x.npy 1", "limit=1.0 x=x.npy", "both.npz", "unnamed.npz", "both.safetensors", "[2,2,2,2] 1"]
)
def test_run(command, inputs):
    assert command(f"run halve.abp --backend torch {inputs} -o out.npz")[0] == 0
    with np.load("out.npz") as out:
        assert out["output.x"].tolist() == [0.25] * 4 and out["output.steps"] == 3


@pytest.mark.parametrize("word", ["-2e0", "-1e-3", "-.5", "-5.", "-1_0.0", "-inf", "inf", "-NaN", "-3"])
def test_every_number_is_an_input(command, word):
    ab.capture(lambda x, y: y, 1.0, 1.0).save("second.abp")
    assert command(f"run second.abp {word} --backend torch {word}")[:2] == (0, f"output = {float(word)}\n")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_damage_to_an_npz_file_is_named_or_harmless(save, tmp_path):
    path, arrays = tmp_path / "in.npz", {"x": np.arange(3.0), "y": np.array(2)}
    save(path, **arrays)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for at in range(len(whole)) for bit in (1, 64)]
    for damaged in flipped + [whole[:at] for at in range(0, len(whole), 7)]:
        path.write_bytes(damaged)
        try:
            found = inputs.parse([str(path)], ["x", "y"])
        except inputs.UsageError as error:
            assert "in.npz cannot be read" in str(error)
        else:
            np.testing.assert_equal(found, ([], arrays))


@pytest.mark.parametrize(
    "package, line, hint",
    [
        ("onnx_ir", "export halve.abp -o a.onnx", "anabranch[onnx]"),
        ("safetensors", "run halve.abp both.safetensors", "pip install safetensors"),
    ],
)
def test_a_missing_package_is_named(command, monkeypatch, package, line, hint):
    monkeypatch.delitem(sys.modules, f"{package}.numpy", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    code, _, error = command(line)
    assert code == 1 and hint in error


def test_export_show_and_explain(command, folder):
    assert command("export model.py:net float32[batch,3] -o net.onnx")[0] == 0
    assert command("export halve.abp -o halve_c")[0] == 0
    assert command("show model.py:halve --example example --html graph.html")[0] == 0
    assert all((folder / name).stat().st_size for name in ("net.onnx", "halve_c/Makefile", "graph.html"))
    assert "loop(" in command("show halve.abp")[1]
    assert "#include" in command("show halve.abp --code")[1]
    assert "function run_main:\n    enter " in command("show halve.abp --loops")[1]
    assert "<- graph" in command("explain model.py:halve x.npy 1.0")[1]


@pytest.mark.parametrize(
    "line, code, message",
    [
        ("run none.abp", 2, "none.abp: no such file"),
        ("run x.npy", 1, "x.npy"),
        ("run halve.abp x.npy", 2, "limit"),
        ("run halve.abp junk.npy 1", 2, "junk.npy cannot be read"),
        ("run halve.abp [[1.0]] 1", 2, "x"),
        ("run halve.abp x.txt 1", 2, "x.txt is not"),
        ("run halve.abp x.npy -1 --backend torch", 1, "AssertionError: the limit must be positive"),
        ("run halve.abp x.npy 1 -o out.npy --backend torch", 2, "use .npz"),
        ("run halve.abp x.npy 1 -o nowhere/out.npz", 2, "no such folder"),
        ("export model.py -o a.abp", 2, "model.py:NAME"),
        ("export model.py:half -o a.abp", 2, "it has halve"),
        ("export model.py:halve -o a.abp", 2, "needs example inputs"),
        ("export model.py:net float33[3] -o a.abp", 2, "float33 is not a dtype"),
        ("export model.py:net x.npy -o a.txt", 2, ".txt is no format"),
        ("export broken.py:f -o a.abp", 1, "broken.py:2: ZeroDivisionError"),
        ("explain model.py:clock x.npy", 1, "time"),
    ],
)
def test_mistakes_get_a_message(command, line, code, message):
    got, _, error = command(line)
    assert got == code and message in error and "Traceback" not in error


def test_cache(command, tmp_path, monkeypatch):
    from anabranch.backends.native.build import cache

    monkeypatch.setenv("ANABRANCH_CACHE", str(tmp_path))
    cache.put("0" * 64, b"code")
    assert f"{tmp_path}: 1 entries" in command("cache")[1]
    assert "removed 1 entries" in command("cache clear")[1] and not cache.entries()


def test_saved_programs_need_no_pytorch(folder):
    script = """
import sys
sys.modules["torch"] = None
from anabranch.cli import main
saved = "run halve.abp x.npy 1", "show halve.abp --html g.html", "explain halve.abp"
for line in *saved, "explain model.py:net", "--version":
    print("exit", main(line.split()))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, timeout=120)
    assert "output.steps = 3" in done.stdout and done.stdout.count("exit 0") == 3, done.stderr
    assert "needs PyTorch" in done.stderr and "anabranch 0." in done.stdout and done.returncode == 0
