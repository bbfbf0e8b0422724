"""What is unsupported falls back quietly. What is broken falls back too, and is reported."""

import subprocess
import sys
import warnings

import pytest
import torch

import anabranch as ab
from anabranch.backends.native.build import link
from anabranch.backends.native.host import loader, tiers
from anabranch.backends.torch import generate


def double(x):
    return x * 2


def fail(*arguments, **options):
    raise IndexError("planted")


@pytest.fixture
def expects_report(reported_faults):
    def check(pattern, function, calls=3):
        with pytest.warns(ab.InternalWarning, match=pattern) as said:
            for _ in range(calls):
                assert function(torch.ones(2)).tolist() == [2, 2]
        assert len(said) == 1
        reported_faults.clear()

    return check


@pytest.mark.parametrize("action, cause", [("echo broken; exit 1", "(?s)failed.*broken"), ("kill -9 $$", "signal 9")])
def test_a_compiler_that_fails_or_is_killed(action, cause, tmp_path, monkeypatch, expects_report):
    (tmp_path / "cc").write_text(f'[ "$1" = --version ] && exit\n{action}\n')
    monkeypatch.setenv("CC", f"sh {tmp_path / 'cc'}")
    monkeypatch.setattr(link, "_may_build_ahead", False)
    expects_report(cause, ab.jit(double))
    with pytest.raises(ab.BuildError, match=cause):
        ab.jit(double, backend="native")(torch.ones(2))


def test_a_bug_in_a_code_generator_is_not_the_programs_exception(monkeypatch, expects_report):
    monkeypatch.setattr(loader, "generate", fail)
    expects_report("IndexError: planted", ab.jit(double))
    monkeypatch.setattr(generate.Generator, "source", fail)
    for backend in ("native", "torch"):
        with pytest.raises(ab.BuildError, match="bug in Anabranch: IndexError"):
            ab.jit(double, backend=backend)(torch.ones(2))


def test_a_failed_specialisation(monkeypatch, expects_report):
    monkeypatch.setattr(tiers.Runner, "_add_special", fail)
    expects_report("specialised.*planted", ab.jit(double), calls=12)


def test_guards_that_cannot_be_compiled(monkeypatch, expects_report):
    real = link.load_shared
    monkeypatch.setattr(link, "load_shared", lambda name: fail() if name == "guards.c" else real(name))
    expects_report("guards.*planted", ab.jit(double))


def test_a_failure_of_torch_compile(monkeypatch, expects_report):
    monkeypatch.setattr(torch, "compile", lambda *arguments, **options: fail)
    expects_report("torch.compile.*planted", ab.jit(lambda x: (x * 4).sqrt(), backend="torch-compile"))


def test_what_native_code_lacks_is_quiet():
    with warnings.catch_warnings(action="error"):
        assert ab.jit(double)(torch.ones(2, dtype=torch.complex64)).tolist() == [2, 2]


def test_a_system_without_posix_gets_the_torch_executor():
    script = """
import os, torch
for name in "register_at_fork", "fork", "geteuid", "sched_getaffinity", "RTLD_NOLOAD":
    vars(os).pop(name, None)
import anabranch as ab
print(ab.jit(torch.nn.ReLU())(torch.tensor([-1.0, 2])).tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[0.0, 2.0]\n" and "POSIX" in done.stderr
