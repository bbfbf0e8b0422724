import contextlib
import copy
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from c_export.exported import SANITIZED, assert_same, build, outputs, run
from torch import nn

import anabranch as ab

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


class Tracker(nn.Module):
    """State of every kind: a buffer written in place, a counter, a list, and a tensor that starts as None."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)
        self.register_buffer("total", torch.ones(4))
        self.calls, self.seen, self.previous = 0, [], None

    def forward(self, x, repeats):
        self.calls += 1
        self.total += x
        if repeats < 0:
            raise ValueError(f"call {self.calls} cannot repeat {repeats} times")
        self.seen.append(x)
        y = x if self.previous is None else x + self.previous
        self.previous = x
        for _ in range(repeats):
            y = torch.tanh(self.mix(y))
        return y + torch.stack(self.seen).mean(0) / 2, self.calls, self.total * 1


def depth_sum(node, children, values):
    if children[node, 0] < 0:
        return values[node]
    return torch.tanh(sum(depth_sum(int(children[node, side]), children, values) for side in range(2)))


def explore(children, values, pieces, limit):
    """Recursion, lists, a write to an argument, printing, and two forms of result."""
    x = depth_sum(0, children, values)
    values[0] = x
    steps = []
    while x.abs().sum() < limit:
        x = x * 2 + torch.cat(pieces).sum()
        steps.append(x)
        print(f'*/ "%s\\" é {len(steps):3d} {x.sum():+.2f} {limit / 3} {(len(steps), limit > 5)}', x.shape)
        if len(steps) == 6:
            return None
    return {"steps": steps, "last": x}


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    torch.manual_seed(0)
    module = Tracker().requires_grad_(False)
    return module, build(
        ab.capture(module, torch.ones(4), 2), tmp_path_factory.mktemp("a tracker's $folder"), SANITIZED
    )


def tree():
    children = torch.tensor([[1, 2], [3, 4], [-1, -1], [-1, -1], [-1, -1]])
    return children, torch.arange(15.0).view(5, 3) / 16


@pytest.fixture(scope="module")
def explorer(tmp_path_factory):
    program = ab.capture(explore, *tree(), [torch.ones(2), torch.ones(3)], 20.0)
    return build(program, tmp_path_factory.mktemp("explorer"), SANITIZED)


def test_state_lasts_from_call_to_call_and_through_a_failure(tracker):
    module, folder = copy.deepcopy(tracker[0]), tracker[1]
    calls, expected = [(torch.randn(4), repeats) for repeats in (2, 0, -3, 5)], []
    done = run(folder, *calls)
    for call in calls:
        with contextlib.suppress(ValueError):
            expected += module(*call)
    assert_same(outputs(done), expected)
    assert "\nerror 4: ValueError: call 3 cannot repeat -3 times\n" in done.stdout and done.returncode == 1


def test_instances_run_side_by_side_from_cpp(tracker, tmp_path):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    module, folder = copy.deepcopy(tracker[0]), tracker[1]
    command = ["c++", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsanitize=address", "-pthread", "-I", folder]
    subprocess.run(
        [*command, Path(__file__).with_name("user.cpp"), folder / "libmodel.a", "-o", tmp_path / "user"], check=True
    )
    x = torch.tensor([1.0, 2, 3, 4])
    for _ in range(200):
        x = module(x, 1)[0]
    done = subprocess.run([tmp_path / "user", folder / "weights.bin"], capture_output=True, text=True, timeout=120)
    assert_same(outputs(done), [x[0]])


@pytest.mark.parametrize("limit", [0.0, 20.0, 1e22])
def test_loops_lists_recursion_and_printing(explorer, limit, capsys):
    children, values = tree()
    pieces = [torch.tensor([0.25]), torch.ones(0), torch.tensor([0.5, 0.125])]
    done = run(explorer, (children, values, pieces, limit))
    result = explore(children, values, pieces, limit)
    assert done.stdout.startswith(capsys.readouterr().out + "result.form = ")
    assert_same(outputs(done)[1:], [*(result.values() if result else (None, None)), values])


def test_failures_are_codes_with_messages(explorer):
    children, values = tree()
    calls = [(children + 9, values, [[1]], 1.0), (children * 0, values, [[1]], 1.0), (children, values, [], 1e9)]
    done = run(explorer, *calls)
    assert [line.split(": ")[:2] for line in done.stdout.splitlines()] == [
        ["error 1", "IndexError"],
        ["error 8", "RecursionError"],
        ["error 4", "ValueError"],
    ]
    assert done.stderr == ""


def test_wrong_weights_and_malformed_text_are_named(tracker, tmp_path):
    folder = tracker[1]
    whole = (folder / "weights.bin").read_bytes()
    for contents, cause in [
        (whole[:-1], "bytes, not"),
        (bytes(len(whole)), "does not hold the weights of this program"),
        (whole[:70] + bytes([whole[70] ^ 1]) + whole[71:], "is damaged"),
    ]:
        (tmp_path / "other").write_bytes(contents)
        assert cause in run(folder, ([1], 1), weights=tmp_path / "other").stderr
    assert "cannot read" in run(folder, ([1], 1), weights="absent").stderr
    for call in [("[1, 2", 1), ("[1, x]", 1), ([1], 1.5), ([1], 2**63), ("[1] 2", 1), ([1],), ("@absent", 1)]:
        done = run(folder, call)
        assert done.returncode == 2 and done.stderr and "Sanitizer" not in done.stderr


def test_the_header_describes_the_program(explorer):
    header = (explorer / "model.h").read_text()
    assert "2  pieces: list of float32[_]" in header and "The call changes values to outputs[3]." in header
    assert "dict(steps=[outputs[1][i] for each i], last=outputs[2])" in header


def test_specified_sizes_are_checked_and_draws_differ(tmp_path):
    def noisy(a, b):
        return a[:, 0] + b + torch.rand(b.shape)

    program = ab.capture(noisy, ab.Spec(("n", 2), torch.float32), ab.Spec(("n",), torch.float32))
    done = run(build(program, tmp_path, "CFLAGS=-O0"), *[([[5, 0]], [2])] * 2, ([[5, 0]], [2, 3]), ([[5]], [2]))
    (first,), (second,) = outputs(done)
    assert 7 <= first < 8 and 7 <= second < 8 and first != second
    assert done.stdout.splitlines()[2:] == [
        "error 9: InputError: b has the size 2, but it must be 1 to go with a",
        "error 9: InputError: a has the size 1, but it must be 2",
    ]


def test_half_precision_needs_no_special_types(tmp_path):
    layer = nn.Linear(32, 20).bfloat16()

    def mixed(x, step, kept):
        kept[1:] += step
        return layer(x), [step * 3, x[0].half()], x.float().half().sum(0)

    def arguments():
        return torch.arange(32).bfloat16() / 8, torch.tensor(0.1).half(), torch.ones(3).half()

    folder, given = build(ab.capture(mixed, *arguments()), tmp_path, SANITIZED), arguments()
    product, (tripled, first), total = mixed(*given)
    assert_same(outputs(run(folder, arguments())), [product, tripled, first, total, given[2]])


def test_what_c_cannot_hold_is_refused_or_announced(tmp_path):
    negate = ab.eager(torch.neg)

    def calls_python(x):
        return negate(x).to("meta"), f"{x.sum()}"

    def shows(x):
        print(x)

    with pytest.raises(ab.ExportError, match=r"(?s)meta.*test_to_c.py.*calls into.*a string that is made"):
        ab.capture(calls_python, torch.ones(2)).to_c(tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    with pytest.raises(ab.ExportError, match=r"(?s)test_to_c.py.*only Python can write a number in the format 'c'"):
        ab.capture(lambda x, n: print(f"{n:c}"), torch.ones(2), 65).to_c(tmp_path / "refused")
    with pytest.warns(UserWarning, match="plain numbers, at .*test_to_c.py"):
        ab.capture(shows, torch.ones(2)).to_c(tmp_path)


def test_only_an_earlier_export_is_overwritten_and_tied_weights_are_stored_once(tmp_path):
    layer = nn.Linear(100, 100)
    program = ab.capture(nn.Sequential(layer, nn.Tanh(), layer), torch.ones(100))
    for _ in range(2):
        program.to_c(tmp_path)
    assert 40_400 < (tmp_path / "weights.bin").stat().st_size < 41_000
    (tmp_path / "Makefile").write_text("mine")
    with pytest.raises(ab.ExportError, match="not part of an earlier export"):
        program.to_c(tmp_path)
    assert (tmp_path / "Makefile").read_text() == "mine"


def test_the_manual_builds_and_prints_what_it_shows(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "c-export.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", manual, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    Path("export.py").write_text(blocks["python"])
    Path("main.c").write_text(blocks["c"])
    runpy.run_path("export.py")
    lines = blocks["console"].splitlines()
    commands = [line[2:] for line in lines if line.startswith("$ ")] + re.findall(r"`(cc .*?)`", manual) + ["./a.out"]
    done = subprocess.run(" && ".join(commands), shell=True, capture_output=True, text=True, timeout=600)
    assert (done.stdout.splitlines(), done.stderr) == ([*(line for line in lines if line[0] != "$"), "3 steps"], "")


@pytest.mark.slow
def test_distilgpt2_generates_eagers_tokens(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from model_workloads import TextGeneration

    module = TextGeneration().eval()
    (ids,) = module.example()
    with torch.no_grad():
        folder = build(ab.capture(module, ids), tmp_path)
        assert outputs(run(folder, [ids], [ids[:, :5]])) == [module(ids).tolist(), module(ids[:, :5]).tolist()]
    (folder / "weights.bin").unlink()
