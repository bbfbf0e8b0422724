"""Better versions are built while calls go on."""

import gc
import os
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from runtime.test_forks import holds_in_child

import anabranch as ab
from anabranch import background, processors, settings
from anabranch.backends.native.build import link
from anabranch.backends.native.host import loader, tiers
from anabranch.ir import limits
from anabranch.ir.limits import raised_limits

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.fixture(autouse=True)
def in_background(monkeypatch):
    monkeypatch.delenv("ANABRANCH_BACKGROUND")
    monkeypatch.setattr(background, "warming", weakref.WeakSet())
    monkeypatch.setattr(tiers, "_SHORT_CALL", 60.0)
    yield
    background.warming.clear()
    ab.wait_for_compilation()


def double(x):
    return x * 2


def interpreter():
    return sys.getrecursionlimit(), sys.getswitchinterval(), gc.get_threshold()


def warmed(sizes):
    function = ab.jit(double, backend="native")
    for size in sizes:
        assert function(torch.ones(size)).tolist() == [2] * size
    (runner,) = background.warming
    return function, runner


def test_calls_and_forks_go_on_during_a_build(monkeypatch):
    reached, released, generate, parent = threading.Event(), threading.Event(), loader.generate, os.getpid()

    @raised_limits()
    def held(*arguments):
        if background.is_current() and os.getpid() == parent:
            reached.set()
            released.wait()
        return generate(*arguments)

    def specialises_again():
        is_as_before = interpreter() == before
        function(torch.ones(2))
        ab.wait_for_compilation()
        return is_as_before and runner.versions == 1 and function(torch.ones(2)).tolist() == [2, 2]

    monkeypatch.setattr(loader, "generate", held)
    before = interpreter()
    try:
        function, runner = warmed([2] * 8)
        assert reached.wait(60) and runner.versions == 0
        assert sys.getrecursionlimit() == before[0] and sys.getswitchinterval() < 1e-4
        assert holds_in_child(specialises_again)
    finally:
        released.set()
    ab.wait_for_compilation()
    assert runner.versions == 1 and interpreter() == before
    assert function(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("sizes, special, general", [([2], 0, 1), ([2, 2], 1, 1), ([2, 3, 4, 5], 0, 2)])
def test_waiting_builds_what_a_short_warm_up_suggests(sizes, special, general):
    _, runner = warmed(sizes)
    ab.wait_for_compilation()
    assert (runner.versions, len(runner._general)) == (special, general)


def test_the_first_call_of_a_small_loop_builds_for_its_own_sizes(monkeypatch):
    def halve(x):
        while x.sum() > 1:
            x = x / 2
        return x

    monkeypatch.setattr(tiers, "_SHORT_FIRST_CALL", 60.0)
    function = ab.jit(halve, backend="native")
    assert function(torch.ones(2)).tolist() == [0.5] * 2
    (runner,) = background.warming
    assert runner.versions == 1 and not runner._job.is_pending
    assert [function(torch.ones(4)).tolist() for _ in range(4)] == [[0.25] * 4] * 4
    runner._job.ended.wait()
    assert runner.versions == 2


@pytest.mark.parametrize("size, translations", [(2, 2), (3, 3)])
def test_the_version_for_the_captured_sizes_is_translated_with_the_general_code(size, translations, monkeypatch):
    def third(x):
        while x.sum() > 1:
            x = x / 3
        return x

    made, generate = [], loader.generate
    monkeypatch.setattr(tiers, "_SHORT_FIRST_CALL", 60.0)
    monkeypatch.setattr(loader, "generate", lambda *arguments: made.append(1) or generate(*arguments))
    program = ab.capture(third, torch.ones(2))
    for _ in range(2):
        assert program(torch.ones(size)).equal(third(torch.ones(size)))
    (runner,) = background.warming
    assert (runner.versions, len(made)) == (1, translations)


def one_row_at_a_time(x, weight):
    while x.abs().sum() > 1:
        x = x @ weight
    return x


def by_recursion(x, weight):
    return by_recursion(x @ weight, weight) if x.abs().sum() > 1 else x


@pytest.mark.parametrize(
    "program, rows, versions", [(one_row_at_a_time, 1, 1), (by_recursion, 1, 1), (one_row_at_a_time, 300, 0)]
)
def test_only_large_products_keep_a_small_loop_from_an_early_version(program, rows, versions, monkeypatch):
    monkeypatch.setattr(tiers, "_SHORT_FIRST_CALL", 60.0)
    function, arguments = ab.jit(program, backend="native"), (torch.ones(rows, 256), torch.eye(256) / 64)
    for _ in range(5):
        assert function(*arguments).equal(program(*arguments))
        (runner,) = background.warming
        assert runner.versions == versions and not (runner._job and runner._job.is_pending)


def test_a_failure_is_reported_in_the_callers_thread(monkeypatch, reported_faults):
    function, runner = warmed([2] * 3)
    monkeypatch.setattr(loader, "generate", lambda *_: [][0])
    function(torch.ones(2))
    runner._job.ended.wait()
    with pytest.warns(ab.InternalWarning, match="specialised.*IndexError"):
        assert function(torch.ones(2)).tolist() == [2, 2]
    reported_faults.clear()


def test_work_that_recurses_deeply_gets_a_higher_limit():
    def depth(n):
        return n and 1 + depth(n - 1)

    found, limit = [], sys.getrecursionlimit()
    background.submit(background.Job(lambda: found.append(depth(limit + 100)), "it failed"))
    ab.wait_for_compilation()
    assert found == [limit + 100] and sys.getrecursionlimit() == limit


def test_exit_ends_the_compiler_and_leaves_nothing(tmp_path):
    (tmp_path / "cc").write_text(
        f'[ "$1" = --version ] && exit\necho $$ > {tmp_path}/new\nmv {tmp_path}/new {tmp_path}/pid\nsleep 600\n'
    )
    code = f"""if True:
        import os, time
        from anabranch import background
        from anabranch.backends.native.build import link
        background.submit(background.Job(lambda: link.load([link.Unit("int x;")]), "it failed"))
        while not os.path.exists({str(tmp_path / "pid")!r}):
            time.sleep(0.01)
    """
    environment = {**os.environ, "CC": f"sh {tmp_path / 'cc'}", "ANABRANCH_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"") and not list((tmp_path / "native").iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_the_first_version_knows_which_sizes_must_be_equal():
    def program(x, mask, y):
        return (x * mask[:, None]) @ y + y.sum(0)

    function = ab.jit(program, backend="native")
    for rows, masked, depth in ((4, 4, 4), (3, 3, 5), (1, 1, 2), (3, 1, 5), (1, 3, 2)):
        arguments = torch.randn(rows, depth), torch.randn(masked), torch.randn(depth, 4)
        torch.testing.assert_close(function(*arguments), program(*arguments))
        (runner,) = background.warming
        assert len(runner._versions) == 1 + (rows != masked)
    x, mask, y = (param.type.shape for param in runner._versions[0].module.main.params)
    assert (x[0], x[1]) == (mask[0], y[0]) and len({*x, *y}) == 3


def test_the_first_version_knows_the_sizes_that_weights_fix():
    layer, shift = torch.nn.Linear(6, 3), torch.nn.Parameter(torch.randn(4))

    def program(x, y):
        return layer(x).sum() + (y + shift).sum()

    function = ab.jit(program, backend="native")
    with torch.no_grad():
        for rows in (6, 2):
            x, y = torch.randn(rows, 6), torch.randn(4)
            torch.testing.assert_close(function(x, y), program(x, y))
        (runner,) = background.warming
        (first,) = runner._versions
        known = [[n for n in param.type.shape if isinstance(n, int)] for param in first.module.main.params[:2]]
        assert known == [[6], [4]]
        torch.testing.assert_close(function(x, y[:1]), program(x, y[:1]))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            function(x[:, :5], y)
    assert len(runner._versions) == 2


def test_general_code_takes_the_fast_path_and_repeated_sizes_are_still_noticed(monkeypatch):
    function, runner = warmed([2, 3, 4, 5])
    ab.wait_for_compilation()
    counted, count = [], runner._count
    monkeypatch.setattr(runner, "_count", lambda *call: counted.append(call) or count(*call))
    assert all(function(torch.ones(7)).tolist() == [2] * 7 for _ in range(1000))
    runner._job.ended.wait()
    assert runner.versions == 1 and 4 <= len(counted) < 100


def test_time_in_large_products_earns_no_version(monkeypatch):
    def power(w, x):
        while x[0, 0] > 1:
            x = x @ w
        return x

    monkeypatch.setattr(tiers, "_SHORT_FIRST_CALL", 60.0)
    ab.jit(power, backend="native")(torch.eye(200) / 2, torch.full((200, 200), 3.0))
    (runner,) = background.warming
    assert runner.versions == 0


def test_a_build_gets_a_core(monkeypatch):
    function, _ = warmed([2])
    pool, released = link.load_shared("thread_pool.c"), threading.Event()
    monkeypatch.setattr(processors, "available", lambda: 3)
    monkeypatch.setattr(settings, "chosen_threads", 3)
    background.submit(background.Job(released.wait, "it failed"))
    thread = background._thread
    function(torch.ones(3))
    during = pool.ab_threads()
    released.set()
    thread.join()
    function(torch.ones(4))
    assert (during, pool.ab_threads()) == (2, 3)


def test_a_large_builds_garbage_waits_but_not_for_ever(monkeypatch):
    class Ring:
        def __init__(self):
            self.next = self

    with raised_limits():
        last = weakref.ref([Ring() for _ in range(20_000)][-1])
    gc.collect(1)
    assert last() is not None
    monkeypatch.setattr(limits, "_MOST_UNVISITED", 10_000)
    with raised_limits():
        assert last() is None


def test_a_large_capture_does_not_keep_its_arguments():
    x, model = torch.ones(3), torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(300)))
    seen, function = weakref.ref(x), ab.jit(model, backend="torch")
    with torch.no_grad():
        function(x)
    del x
    assert seen() is None
