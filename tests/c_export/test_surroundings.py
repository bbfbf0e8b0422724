"""Exported C in other people's environments, and the parts of it that stand in for Python."""

import itertools
import math
import os
import random
import shutil
import subprocess

import pytest
import torch
from c_export.exported import build, outputs, run
from runtime.control_groups import CASES, lay_out

import anabranch as ab
from anabranch.backends.native.render import messages

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def depth(x, n):
    return x if n == 0 else depth(x + 1, n - 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported")
    ab.capture(depth, torch.ones(1), 3).to_c(path)
    return path


def compiled(folder, source, *options):
    (folder / "main.c").write_text(source)
    subprocess.run(["cc", "main.c", *options, "-lm", "-o", "main"], cwd=folder, check=True)
    return folder / "main"


def test_only_flags_count_as_arch(folder):
    def command(*options, **variables):
        make = ["make", "-n", "example.o", *options]
        return subprocess.check_output(make, cwd=folder, env={**os.environ, **variables}, text=True).split()

    assert command(ARCH="x86_64") == command("ARCH=arm64") == command(ARCH="") == command()
    for chosen in command("ARCH=-march=other", ARCH="x86_64"), command(ARCH="-march=other"):
        assert [word for word in chosen if word.startswith("-m")] == ["-march=other"]
    assert not [word for word in command("ARCH=") if word.startswith("-m")]


@pytest.mark.skipif(not shutil.which("musl-gcc"), reason="needs musl")
def test_musl_gets_its_whole_stack(tmp_path):
    build(ab.capture(depth, torch.ones(1), 3), tmp_path, "CC=musl-gcc", "CFLAGS=-O0")
    done = run(tmp_path, ([0], 3000), ([0], 10**6))
    assert outputs(done) == [[3000.0]] and "RecursionError" in done.stdout


def test_the_default_number_of_threads(folder, tmp_path):
    source = """#include "src/processors.c"
    int main(void) { printf("%ld %d", model_cpu_quota(), model_default_threads()); }"""
    program = compiled(folder, source, '-DMODEL_ROOT="."')

    def ask(root, **variables):
        return list(map(int, subprocess.check_output([program], cwd=root, env=variables).split()))

    cores = ask(tmp_path)[1]
    assert ask(tmp_path, OMP_NUM_THREADS="1,4") == [0, 1] and ask(tmp_path, OMP_NUM_THREADS="999") == [0, cores]
    assert ask(tmp_path, OMP_NUM_THREADS="1", ANABRANCH_THREADS="5") == [0, 5]
    for number, (files, quota) in enumerate(CASES[1:]):
        assert ask(lay_out(files, tmp_path / str(number))) == [quota or 0, min(quota or cores, cores)]


def test_numbers_are_formatted_as_by_python(folder):
    parts = [["", "", "<", "é^", "*=", "0>"], ["", "+", " "], ["", "z"], ["", "#"], ["", "0"], ["", "3", "12", "13"]]
    parts += [["", ",", "_"], ["", "", ".0", ".1", ".3", ".20"], ["", "", *"bdoxXeEfFgG%"]]
    specs = random.Random(0).sample(list(map("".join, itertools.product(*parts))), 2500)
    reals = [0.0, -0.0, -1e-7, 0.5, 1.0, 9.996, -100.0, 120.0, 1234567.875, 1e-4, 1e16, 1e308, -math.inf, math.nan]
    source, expected = '#include <math.h>\n#include "src/interface.h"\n', []
    body = ""
    for kind, name, numbers in (int, "integer", [0, 7, -255, 1234567, 1 - 2**63]), (float, "real", reals):
        known = {spec: found for spec in ["", *specs] if (found := messages.number_format(kind, spec))}
        expected += [(spec, format(number, spec)) for spec in known for number in numbers]
        values = str(numbers)[1:-1].replace("inf", "INFINITY").replace("nan", "NAN")
        source += f"const number_format *{name}[] = {{{', '.join(known.values())}}};\n"
        body += f"""for (int f = 0; f < {len(known)}; f++) for (int n = 0; n < {len(numbers)}; n++)
            model_format_{name}(stdout, ({"i64" if kind is int else "f64"}[]){{{values}}}[n], {name}[f]), puts("");"""
    program = compiled(folder, f"{source} int main(void) {{ {body} }}", "src/formats.c")
    lines = subprocess.check_output([program], encoding="utf-8").splitlines()
    assert len(lines) > 10_000
    assert [(*want, line) for want, line in zip(expected, lines, strict=True) if want[1] != line][:10] == []


def test_an_instance_outlives_its_weights_file(tmp_path):
    layer = torch.nn.Linear(1, 4000)
    build(ab.capture(lambda x: layer(x).sum(), torch.ones(1)), tmp_path, "CFLAGS=-O0", "libmodel.a")
    source = """#include "model.h"
    int main(void) {
        model *first, *second, *third;
        if (model_open("weights.bin", &first) || model_open("weights.bin", &second)) return 1;
        fclose(fopen("weights.bin", "w"));
        if (model_open("weights.bin", &third) != MODEL_LOAD_ERROR) return 2;
        model_close(first);
        model_value x = {MODEL_FLOAT32, 1, (int64_t[]){1}, (float[]){1}}, y;
        if (model_run(second, &x, &y)) return 3;
        model_print(stdout, &y);
    }"""
    printed = subprocess.check_output([compiled(tmp_path, source, "libmodel.a", "-pthread")], cwd=tmp_path)
    assert float(printed) == pytest.approx(layer(torch.ones(1)).sum().item(), abs=1e-2)
