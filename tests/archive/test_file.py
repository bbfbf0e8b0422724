"""The `.abp` file: the sample of each format version, and everything that can be wrong with a file."""

import collections
import hashlib
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import anabranch as ab
from anabranch.archive import container
from anabranch.ir import ops

# The samples are never regenerated: later releases must go on reading them.
SAMPLE = Path(__file__).with_name("version1.abp")
Result = collections.namedtuple("Result", "state steps calls")


class Settle(torch.nn.Module):
    """The source of the sample."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-0.3, 0.4, 16).view(4, 4))
        self.register_buffer("total", torch.zeros(4))
        self.calls = 0

    def forward(self, x, limit=50):
        if limit < 0:
            raise ValueError(f"the limit is {limit}")
        steps = []
        while x.abs().max() > 0.01 and len(steps) < limit:
            x = torch.tanh(x @ self.weight)
            steps.append(x.sum())
        self.total += x.sum(0)
        self.calls += 1
        return Result(x + self.total, steps, self.calls)


def test_the_sample_runs_as_its_source_does():
    program, eager = ab.load(SAMPLE), Settle()
    for x, limit in [(torch.ones(2, 4), 50), (-torch.ones(3, 4), 2), (torch.zeros(1, 4), 9)]:
        got, want = program(x, limit=limit), eager(x, limit)
        torch.testing.assert_close(tuple(got), tuple(want))
        assert (type(got).__name__, got._fields) == ("Result", Result._fields)
    with pytest.raises(ValueError, match="the limit is -1"):
        program(x, -1)
    assert "x = torch.tanh(x @ self.weight)" in str(program)


class Whiten(torch.nn.Module):
    """The source of the sample of version 2: narrow weights, spectra, a solve, a draw and a shared result."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-0.3, 0.4, 16).view(4, 4).bfloat16())
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, out):
        while x.abs().max() > 1:
            x = torch.fft.irfft(torch.fft.rfft(x) * 0.5j, 4)
        x = torch.linalg.solve(self.weight.float() + torch.eye(4), x.T).T + torch.rand(4)
        self.total += x.sum(0)
        out[0] = self.total
        rows = [x, x.half()]
        return rows, rows


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_the_sample_of_version_2_runs_as_its_source_does(backend):
    seen = []
    for model in (ab.load(SAMPLE.with_name("version2.abp"), backend=backend), Whiten().requires_grad_(False)):
        torch.manual_seed(0)
        out = torch.zeros(2, 4)
        results = [model(torch.randn(rows, 4) * 5, out) for rows in (1, 3)]
        assert results[0][0] is results[0][1]
        seen.append((results, out))
    torch.testing.assert_close(*seen)


WITHOUT_TORCH = """
import importlib.abc, sys

class Refuse(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torch", "safetensors", "onnx", "onnx_ir"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Refuse())
import anabranch, numpy

result = anabranch.load(sys.argv[1])(numpy.ones((2, 4), "float32"), 2)
assert type(result.state) is numpy.ndarray and len(result.steps) == 2
print(result.state.tolist())
"""


def test_it_runs_where_torch_cannot_be_imported():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, SAMPLE], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(torch.tensor(json.loads(done.stdout)), Settle()(torch.ones(2, 4), 2).state)


def test_the_file_is_safetensors():
    weight = Settle().weight.detach().numpy()
    assert any(np.array_equal(array, weight) for array in safetensors.numpy.load_file(SAMPLE).values())


@pytest.mark.parametrize("change", [lambda data: bytes(len(data)), lambda data: b""])
def test_a_program_outlives_the_overwriting_of_its_file(change, tmp_path):
    layer, x, path = torch.nn.Linear(100, 100), torch.ones(100), tmp_path / "model.abp"
    ab.capture(layer, x).save(path)
    program = ab.load(path, backend="torch")
    path.write_bytes(change(path.read_bytes()))
    torch.testing.assert_close(program(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_weights_of_unusual_dtypes(dtype, tmp_path):
    layer, x = torch.nn.Linear(2, 2, dtype=dtype), torch.ones(2, dtype=dtype)
    ab.capture(layer, x).save(tmp_path / "model.abp")
    torch.testing.assert_close(ab.load(tmp_path / "model.abp")(x), layer(x))


def test_arrays_of_every_dtype_come_back(tmp_path):
    names = "bool uint8 int8 int16 uint16 int32 int64 float16 float32 float64 complex64 complex128".split()
    arrays = [np.arange(6).reshape(2, 3).T.astype(name) for name in names] + [
        np.zeros((0, 3)),
        np.array(2j),
        np.ones(64),
    ]
    container.write(tmp_path / "a.abp", "text", arrays)
    manifest, found = container.read(tmp_path / "a.abp")
    assert manifest == "text" and found[-1].ctypes.data % container.ALIGNMENT == 0
    for got, want in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.abp"
    path.write_bytes(b"old")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ab.load(SAMPLE).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_program_outlives_the_replacement_of_its_file(tmp_path):
    path, x = tmp_path / "model.abp", torch.ones(1, 4)
    path.write_bytes(SAMPLE.read_bytes())
    program = ab.load(path, backend="torch")
    program(x)
    assert path.read_bytes() == SAMPLE.read_bytes()
    program.save(path, source=False)
    assert b"torch.tanh" not in path.read_bytes()
    torch.testing.assert_close(ab.load(path, backend="torch")(x), program(x))


def load_bytes(data, tmp_path):
    path = tmp_path / "changed.abp"
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return ab.load(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[: len(data) // 2], "truncated: it has"),
        (lambda data: data[:-1], "truncated: it has"),
        (lambda data: data + b"\0", "altered"),
        (lambda data: data[:-1] + b"\1", "altered"),
        (lambda data: data.replace(b"tanh", b"sinh"), "altered"),
        (lambda data: data.replace(b'"0001"', b'"0003"'), "newer format version 3"),
        (lambda data: b"PK\3\4" + bytes(500), "not an Anabranch program; it is a zip"),
        (lambda data: safetensors.numpy.save({"w": np.ones(99)}), "not an Anabranch program"),
    ],
)
def test_the_error_says_what_is_wrong(change, cause, tmp_path):
    with pytest.raises(ab.LoadError, match=f"changed.abp: .*{cause}"):
        load_bytes(change(SAMPLE.read_bytes()), tmp_path)


def test_a_missing_file_and_a_folder(tmp_path):
    for path in (tmp_path / "none.abp", tmp_path):
        with pytest.raises(ab.LoadError, match=re.escape(str(path))):
            ab.load(path)


def test_any_changed_byte_is_noticed(tmp_path):
    data, generator = SAMPLE.read_bytes(), random.Random(0)
    for place in [*range(200), *generator.sample(range(len(data)), 200)]:
        changed = bytearray(data)
        changed[place] ^= 1 << generator.randrange(8)
        with pytest.raises(ab.LoadError):
            load_bytes(changed, tmp_path)


def rewritten(tmp_path, change):
    """Load the sample with another manifest, and a checksum that holds."""
    text, arrays = container.read(SAMPLE)
    manifest = json.loads(text)
    change(manifest)
    container.write(tmp_path / "changed.abp", json.dumps(manifest), arrays)
    return ab.load(tmp_path / "changed.abp")


def test_a_malformed_manifest_is_refused_or_well_formed(tmp_path):
    generator, outcomes = random.Random(0), collections.Counter()
    junk = [None, -1, 0, 1, 10**30, 0.5, True, "", "x", "_9", "$0", "$7", "(", [], [[]], [0, 0], {}, {"array": "$0"}]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key]) if key != "source" else ()

    def change(manifest):
        if generator.random() < 0.5:
            parent, key = generator.choice(list(places(manifest)))
            parent[key] = generator.choice(junk)
        else:
            tokens = re.findall(r"[%$]?\w+|\W", manifest["graph"])
            place = generator.choice([at for at, token in enumerate(tokens) if token[-1].isalnum()])
            tokens[place] = generator.choice([t for t in tokens if t[0] == tokens[place][0] or t.isdigit()])
            manifest["graph"] = "".join(tokens)

    for _ in range(int(os.environ.get("ANABRANCH_FUZZ_FILES", 300))):
        try:
            str(rewritten(tmp_path, change))
            outcomes["loaded"] += 1
        except ab.LoadError:
            outcomes["refused"] += 1
    assert min(outcomes["loaded"], outcomes["refused"]) > 10


def test_a_malformed_table_of_arrays_is_refused(tmp_path):
    data = SAMPLE.read_bytes()
    for old, new in [(b"[4,4]", b"[9,9]"), (b"[4,4]", b"[-16]"), (b'"F32"', b'"F33"'), (b"[0,64]", b"[1,65]")]:
        assert old in data
        digest = re.search(rb'"sha256":"(\w+)"', data)[1]
        blank = data.replace(old, new).replace(digest, b"0" * 64)
        with pytest.raises(ab.LoadError, match="malformed"):
            load_bytes(blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1), tmp_path)


def with_graph(graph):
    parameters = [{"name": "x", "kind": "POSITIONAL_ONLY", "pattern": "_0"}]
    others = {"arguments": 1, "result": "_0", "carries": [], "state": []}
    return lambda manifest: manifest.update(graph=graph, parameters=parameters, **others)


FALSE_CLAIMS = {
    "a node that cannot fail": "%y: float32[] = select(%x, %i, axis=0) yield %y }",
    "a size": """%z: float32[900] = neg(%x) %y: float32[] = select(%z, %i, axis=0) yield %y }""",
    "a function's result": """%z: float32[900] = call!(%x, callee="f", results=(float32[900]))
        %y: float32[] = select(%z, %i, axis=0) yield %y }
        function f(%a: float32[s1]) { call!(%a, callee="g", results=()) yield %a }
        function g(%b: float32[s2]) { yield }""",
    "a function's parameter": """%y: float32[] = call!(%x, %i, callee="f", results=(float32[])) yield %y }
        function f(%a: float32[900], %j: int(800)) { %b: float32[] = select(%a, %j, axis=0) yield %b }""",
}


@pytest.mark.parametrize("claim", FALSE_CLAIMS)
def test_the_claims_of_a_graph_are_not_trusted(claim, tmp_path):
    graph = "function main(%x: float32[s0]) { %i: int(800) = const(value=800) " + FALSE_CLAIMS[claim]
    program = rewritten(tmp_path, with_graph(graph))
    assert all(node.fallible for node in program.module.walk() if node.op is ops.select)
    with pytest.raises(IndexError):
        program(np.zeros(3, np.float32))


def test_a_file_cannot_call_python(tmp_path):
    graph = 'function main(%x: bool) { opaque!(name="f", function="print", results=(), effect=True) yield %x }'
    with pytest.raises(ab.LoadError, match="opaque"):
        rewritten(tmp_path, with_graph(graph))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_names_and_strings_stay_text(backend, tmp_path, capsys):
    odd = "*/ \"'\\\n#error {0} %n ??/ \0 é"
    text = json.dumps(odd)
    graph = f"""
        function main(%{text}: int(i0)) {{
          place 0 {text} 1 {text}
          at 0
          %y: int(i1) = call!(%{text}, callee={text}, results=(int))
          yield %y
        }}
        function {text}(%n: int(i2)) {{
          %zero: int(0) = const(value=0)
          %more: bool = scalar(%zero, %n, fn="lt")
          if(%more) {{ %again: int(i3) = call!(%zero, callee={text}, results=(int)) yield }} else {{ yield }}
          emit(channel="stdout", message=<{text}>)
          %valid: bool = scalar(%zero, %n, fn="le")
          check!(%valid, error=<ValueError{{{text}}}>)
          yield %n
        }}"""
    rewritten(tmp_path, with_graph(graph))
    program = ab.load(tmp_path / "changed.abp", backend=backend)
    assert program(5) == 5 and capsys.readouterr().out == odd * 2
    with pytest.raises(ValueError) as caught:
        program(-1)
    assert caught.value.args == (odd,)
