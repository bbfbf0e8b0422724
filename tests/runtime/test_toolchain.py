import errno
import os
import stat
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest

from anabranch.backends.native.build import cache, compiler, link, sources
from anabranch.backends.native.build.link import NoCompilerError, Unit
from anabranch.errors import BuildError, Error


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANABRANCH_CACHE", str(tmp_path / "a cache's folder"))
    monkeypatch.delenv("ANABRANCH_CACHE_MB", raising=False)
    monkeypatch.setattr(link, "_loaded", {})


@pytest.fixture
def runs(monkeypatch):
    """The compiler's runs so far."""
    seen, real = [], compiler.Compiler.run
    monkeypatch.setattr(compiler.Compiler, "run", lambda *arguments: seen.append(arguments[1]) or real(*arguments))
    return seen


def answer(*others):
    """Load as a new process would."""
    link._loaded.clear()
    return link.load([Unit("int answer(void) { return 42; }"), *others]).answer()


def test_only_what_changed_is_compiled_again(runs, monkeypatch):
    assert answer() == 42 and len(runs) == 2
    assert answer() == 42 and len(runs) == 2
    assert answer(Unit("int other;")) == 42 and len(runs) == 4
    monkeypatch.setenv("ANABRANCH_CFLAGS", "-DSOMETHING")
    assert answer() == 42 and len(runs) == 6


def test_a_program_that_is_to_follow_is_compiled_meanwhile_and_fails_only_its_own_load(runs):
    following, broken = Unit("int following(void) { return 7; }"), Unit("not C")
    assert link.load([Unit("int answer(void) { return 42; }")], ahead=[following, broken]).answer() == 42
    runs.clear()
    assert link.load([following]).following() == 7 and [arguments[0] for arguments in runs] == ["-shared"]
    with pytest.raises(BuildError, match="the C compiler failed"):
        link.load([broken])


def test_what_is_built_ahead_is_waited_for_and_not_built_again(runs, monkeypatch):
    for name, fresh in {"_may_build_ahead": True, "_has_built_ahead": False}.items():
        monkeypatch.setattr(link, name, fresh)
    monkeypatch.setattr(link.processors, "available", lambda: 2)
    began, run = threading.Event(), compiler.Compiler.run
    threads = []

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        began.set()
        run(*arguments)

    monkeypatch.setattr(compiler.Compiler, "run", noted)
    link.build_ahead(products=False)
    assert began.wait(60)
    assert answer(link._runtime_unit(*sources.CORE)) == 42
    for thread in threading.enumerate():
        if thread.name == "anabranch build":
            thread.join()
    compiled = [arguments[1] for arguments in runs if arguments[0] == "-c"]
    assert len(compiled) == len(set(compiled)) and threads.count("anabranch build") < 5


def test_a_failure_in_the_background_is_reported_by_the_next_build(monkeypatch, reported_faults):
    monkeypatch.setattr(link, "_may_build_ahead", True)
    with monkeypatch.context() as broken:
        broken.setenv("ANABRANCH_CFLAGS", "--no-such-flag")
        link._build_ahead(False, cache.folder())
    with pytest.warns(RuntimeWarning, match="(?s)in the background.*no-such-flag"):
        assert answer() == 42
    reported_faults.clear()


def test_the_files_that_every_call_needs_are_one_library():
    assert len({id(link.load_shared(name)) for name in sources.CORE}) == 1 < len(sources.CORE)


def test_the_baseline_tier_is_another_key_and_adds_its_flags(runs):
    quicker = set(compiler.find().baseline_flags)
    for is_baseline in (False, True):
        assert link.load([Unit("int answer(void) { return 42; }", is_baseline=is_baseline)]).answer() == 42
    assert [quicker.intersection(arguments) for arguments in runs if arguments[0] == "-c"] == [set(), quicker]


def test_another_processor_or_header_is_another_key(runs, monkeypatch):
    user = Unit('#include "kernels.h"\nint user;')
    answer(user)
    monkeypatch.setitem(sources.runtime_files(), "kernels.h", sources.runtime_files()["kernels.h"] + "\n")
    answer(user)
    assert len(runs) == 3 + 3
    monkeypatch.setattr(compiler, "_processor", lambda: ["another"])
    monkeypatch.setattr(compiler, "_find", compiler._find.__wrapped__)
    answer(user)
    assert len(runs) == 3 + 3 + 3


def test_a_program_gets_only_the_libraries_that_it_reaches():
    assert sources.libraries([]) == []
    assert sources.libraries(["conv.c"]) == ["thread_pool.c", "matmul_f32.c", "conv.c"]


@pytest.mark.parametrize("level", ["-O0", "-O2"])  # The headers have other macros for code that is not optimised.
def test_the_runtime_has_nothing_that_newer_compilers_refuse(level, tmp_path):
    refused = ["incompatible-pointer-types", "implicit-function-declaration", "int-conversion", "implicit-int"]
    flags = ["-fsyntax-only", level, *(f"-Werror={name}" for name in refused), *sources.INCLUDE_FLAGS]
    compiler.find().run([*flags, *map(str, sources.RUNTIME.glob("*/*.c"))], tmp_path)


def test_each_file_of_the_runtime_is_in_the_table():
    files = [name for name in sources.runtime_files() if name.endswith(".c")]
    assert sorted(sources.libraries(files)) == sorted(files)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:900] + b"?" + data[901:]]
)
def test_a_damaged_entry_is_built_again(damage, runs):
    answer()
    for entry in cache.entries():
        entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert answer() == answer() == 42 and len(runs) == 4


def test_the_cache_is_private_under_any_umask():
    before = os.umask(0)
    try:
        answer()
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in [cache.folder(), *cache.folder().iterdir()]} == {0o700, 0o600}


def test_a_folder_that_others_can_write_is_not_trusted(runs):
    answer()
    cache.folder().chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert answer() == 42 and len(runs) == 4


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANABRANCH_CACHE", str(tmp_path / "file" / "cache"))
    assert answer() == 42 and cache.entries() == [] and cache.clear() == []


def test_a_full_disk_is_passed_over_and_two_are_an_error(monkeypatch):
    full, real = [cache.folder()], Path.write_text

    def write_text(path, *arguments, **options):
        if any(map(path.is_relative_to, full)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", write_text)
    assert answer() == 42
    assert not list(cache.folder().glob(cache.WORK_PREFIX + "*"))
    full.append(Path("/"))
    with pytest.raises(BuildError, match="No space left"):
        answer(Unit("int other;"))


def test_the_least_recently_used_entries_go_first(monkeypatch):
    keys = [f"{number:064x}" for number in range(4)]
    for age, key in enumerate(keys):
        cache.put(key, bytes(400_000))
        os.utime(cache.folder() / key, (age, age))
    cache.get(keys[0])
    (cache.folder() / "notes.txt").touch()
    monkeypatch.setenv("ANABRANCH_CACHE_MB", "1")
    answer()
    assert [cache.get(key) is not None for key in keys] == [True, False, False, True]
    assert len(cache.clear()) == 4 and [path.name for path in cache.folder().iterdir()] == ["notes.txt"]
    monkeypatch.setenv("ANABRANCH_CACHE_MB", "lots")
    with pytest.raises(Error, match="ANABRANCH_CACHE_MB"):
        cache.limit()


def test_processes_build_and_clear_at_once():
    code = f"""
from anabranch.backends.native.build import cache, link
for number in range(4):
    assert link.load([link.Unit(f"int f(void) {{{{ return {{number}}; }}}} // {uuid.uuid4()}")]).f() == number
    cache.clear()
"""
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [process.wait(timeout=120) for process in processes] == [0, 0, 0]


@pytest.mark.parametrize("name", ["no-such-compiler", "false"])
def test_a_missing_compiler_has_its_own_error(name, monkeypatch):
    monkeypatch.setenv("CC", name)
    with pytest.raises(NoCompilerError, match="no C compiler"):
        answer()


def test_a_compiler_error_is_quoted():
    with pytest.raises(BuildError, match="undeclared_thing") as caught:
        answer(Unit("int f(void) { return undeclared_thing; }"))
    assert not isinstance(caught.value, NoCompilerError)


def test_only_a_module_for_native_code_starts_a_build_before_its_first_call():
    script = """
import sys, torch, anabranch as ab
from anabranch.backends.native.build import link
link.build_ahead = lambda products: print(products, "anabranch.ir" in sys.modules)
ab.jit(torch.nn.ReLU()), ab.jit(torch.nn.ReLU(), backend="torch"), ab.jit(torch.relu)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "True False\n"
