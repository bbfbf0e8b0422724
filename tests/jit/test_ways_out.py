"""Refusals, `ab.eager`, `fallback` and `ANABRANCH_DISABLE`; logging and warnings."""

import io
import logging
import pathlib
import random
import sys
import time
import types

import numpy as np
import pytest
import torch

import anabranch as ab
from anabranch.jit import progress

X = torch.tensor([3.0, -1.0, 2.0])
STREAM = iter(range(5))
HERE = pathlib.Path(__file__)
ARRAY = np.zeros(2)[::-1]


def timed(x):
    return x.double() * time.perf_counter()


def write_array(x):
    ARRAY[0] = 1
    return x


def growing_tuple(x):
    found = ()
    for value in x:
        found = (found, value)
    return found


def leaves_grad_off(x):
    torch.set_grad_enabled(False)
    return x


def same_tensor_by_path(x):
    return [x, x * 2][x.argmax()] is [x * 3, x][x.argmin()]


REFUSED = {
    "perf_counter": timed,
    "Random": lambda x: x * random.Random(0).random(),
    "default_rng": lambda x: x * np.random.default_rng(0).random(),
    "stat": lambda x: x * HERE.exists(),
    "open": lambda x: open("no such file"),
    "written in place": write_array,
    "made outside": lambda x: x * next(STREAM),
    "nested more than|keeps growing": growing_tuple,
    "depends on the data": lambda x: x.sum(int(x[0])),
    "grad mode": leaves_grad_off,
    "one object": same_tensor_by_path,
    "cannot leave the graph": lambda x: lambda: x,
    "hook": lambda x: x.register_hook(print),
    "seeded": lambda x: torch.manual_seed(0),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_kept_is_refused(cause):
    with pytest.raises(ab.CaptureError, match=cause):
        ab.jit(REFUSED[cause], backend="torch")(X)
    assert torch.is_grad_enabled() and ARRAY[0] == 0


def test_a_refusal_shows_the_stack_the_line_and_a_remedy():
    def outer(x):
        return timed(x) + 1

    with pytest.raises(ab.CaptureError) as caught:
        ab.jit(outer)(X)
    text = str(caught.value)
    assert text.index("return timed(x) + 1") < text.index("* time.perf_counter()") < text.index("hint: ")
    assert f"{__file__}:{timed.__code__.co_firstlineno + 1}, in timed" in text


def test_fallback_warns_once_and_runs_eagerly(recwarn):
    compiled = ab.jit(timed, fallback=True)
    assert not torch.equal(compiled(X), compiled(X))
    assert [str(found.message)[:20] for found in recwarn] == ["`timed` runs eagerly"]


def test_disable_gives_the_target(monkeypatch):
    monkeypatch.setenv("ANABRANCH_DISABLE", "1")
    assert ab.jit(timed) is timed and ab.jit(backend="native")(timed) is timed


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_eager_functions_run_in_program_order(backend, capsys):
    seen = []

    @ab.eager
    def note(step, x):
        seen.append((step, x.tolist()))

    @ab.eager
    def by_numpy(x):
        print("sorting")
        return torch.from_numpy(np.sort(x.numpy())), len(seen)

    def halve(x):
        step = 0
        while x.abs().max() > 1:
            note(step, x)
            print(step)
            x, step = x / 2, step + 1
        return by_numpy(x)

    def observed(function):
        seen.clear()
        results = [function(x) for x in (X, X[:2] * 4, X[:1] / 9)]
        return [(y.tolist(), count) for y, count in results], list(seen), capsys.readouterr().out

    compiled = ab.jit(halve, backend=backend)
    assert observed(compiled) == observed(halve)
    assert compiled.captures == 1
    assert sorted(name.rpartition(".")[2] for name in ab.capture(halve, X).opaque_ops) == ["by_numpy", "note"]


def test_an_eager_function_may_not_change_what_the_graph_read():
    settings = {"scale": 1}

    @ab.eager
    def bump():
        settings["scale"] += 1

    def run(x):
        bump()
        return x * settings["scale"]

    with pytest.raises(ab.Error, match="changed a value"):
        ab.jit(run, backend="torch")(X)


def test_an_eager_function_writes_to_its_argument():
    @ab.eager
    def clear(x):
        x.zero_()
        return 1

    def run(x):
        y = x + 1
        return clear(y) + y

    compiled = ab.jit(run, backend="torch")
    assert [compiled(X).tolist() for _ in range(3)] == [[1, 1, 1]] * 3


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_logging_and_warnings_carry_run_time_values(backend, caplog):
    import warnings

    logger = logging.getLogger("solver")

    def run(x):
        logger.debug("hidden %s", x)
        for i in range(len(x)):
            if x[i] < 0:
                warnings.warn(f"item {i} is negative", RuntimeWarning)
            logger.info("item %d is %.1f", i, x[i].item())
        return x

    with caplog.at_level(logging.INFO, "solver"), pytest.warns(RuntimeWarning, match="item 1 is negative"):
        ab.jit(run, backend=backend)(X)
    assert caplog.messages == ["item 0 is 3.0", "item 1 is -1.0", "item 2 is 2.0"]


def test_capture_has_no_side_effect_and_takes_specs(capsys):
    calls = []

    def run(x, y):
        print("running")
        calls.append(1)
        x.add_(1)
        return x + y

    example = X.clone()
    program = ab.capture(run, example, ab.Spec(("n",), torch.float32))
    assert (capsys.readouterr().out, calls, example.tolist()) == ("", [], X.tolist())
    assert program(torch.ones(2), torch.ones(2)).tolist() == [3, 3]
    with pytest.raises(ab.InputError, match="y"):
        ab.capture(lambda x, y: x + y, *[ab.Spec(("n", 2), torch.float32)] * 2)(torch.ones(1, 2), torch.ones(3, 2))


def test_progress_is_shown_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "DELAY", 0.0)
    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress.progress("capturing", timed):
        while not sys.stderr.getvalue():
            time.sleep(0.01)
    assert "anabranch: capturing timed" in sys.stderr.getvalue()


def test_results_share_memory_by_the_strides_of_the_path_that_ran():
    def turned(x):
        while x.sum() > 0:
            x = x.t() - 1
        return x, x.reshape(-1)

    compiled = ab.jit(turned, backend="torch")
    for square in (torch.ones(2, 2), torch.full((2, 2), 2.0)):
        (got, flat), (want, same) = compiled(square), turned(square)
        flat.fill_(5), same.fill_(5)
        assert got.equal(want) and got.stride() == want.stride()


KEPT = [torch.zeros(3)]
passed_through = ab.eager(lambda x: x[:])
kept_tensor = ab.eager(lambda: KEPT[0])
keep = ab.eager(lambda x: KEPT.append(x))


def writes_through_a_result(x):
    passed_through(x).add_(1)


def writes_under_a_result(x):
    y = x * 2
    before = passed_through(y)
    y += 1
    return before


def writes_to_what_python_has(x):
    kept_tensor().add_(x)


def writes_to_what_python_took(x):
    x = x * 2
    for _ in range(len(x)):
        x.add_(1)
        keep(x)


def writes_that_python_cannot_see(x):
    for _ in range(len(x)):
        x = passed_through(x * 2).relu_()
        keep(x)
    return x


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_writes_to_tensors_that_python_shares_are_refused(backend):
    passed_through(X), kept_tensor()
    refused = [writes_through_a_result, writes_under_a_result, writes_to_what_python_has, writes_to_what_python_took]
    for function in refused[: 1 if backend == "native" else None]:
        with torch.no_grad(), pytest.raises(ab.CaptureError, match=r"(?s)this writes to a tensor.*test_ways_out.py"):
            ab.jit(function, backend=backend)(X.clone())
    with torch.no_grad():
        assert ab.jit(writes_that_python_cannot_see, backend=backend)(X).tolist() == [24, 0, 16]


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_python_gets_the_very_arguments_and_weights(backend):
    layer, seen = torch.nn.Linear(3, 1), []
    optimiser = torch.optim.SGD(layer.parameters(), 0.1)

    @ab.eager
    def inspect(weight, data, x):
        seen.append((weight is layer.weight, weight.grad.tolist(), data, x))

    @ab.jit(backend=backend)
    def step(x):
        optimiser.zero_grad()
        layer(x).backward()
        inspect(layer.weight, layer.weight.data, x)
        optimiser.step()
        x.add_(1)

    for _ in range(3):
        step(x := X.clone())
        is_weight, gradient, data, argument = seen[-1]
        assert is_weight and gradient == [X.tolist()] and argument is x
        assert data.tolist() == layer.weight.tolist() and not data.requires_grad


class Tagged(tuple):
    pass


def test_an_attribute_of_a_tuple_is_refused_and_not_the_programs_error():
    def tag(x):
        Tagged([1, 2]).name = "pair"
        return x

    with pytest.raises(ab.CaptureError, match="`name` of a `Tagged` is set"):
        ab.jit(tag, backend="torch")(X)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("handled", [ValueError, Exception])
def test_a_handler_around_a_python_call_is_refused_only_when_it_is_needed(handled, backend):
    @ab.eager
    def check(x):
        if x.sum() > 0:
            raise ValueError("positive")

    def f(x):
        try:
            check(x)
        except handled:
            return x * 0
        return x + 3

    compiled = ab.jit(f, backend=backend)
    assert compiled(-torch.ones(1)) == 2
    with pytest.raises(ab.CaptureError, match="raised ValueError") as caught:
        compiled(torch.ones(1))
    assert str(caught.value.__cause__) == "positive"


def test_a_write_through_data_in_an_eager_function_is_not_lost():
    double = ab.eager(lambda x: x.data.mul_(2))

    def program(x):
        before = x + 1
        double(x)
        return before, x + 1

    with pytest.raises(ab.Error, match="wrote to an argument"):
        ab.jit(program, backend="torch")(torch.ones(2))


def test_an_eager_function_never_sees_a_shape_that_is_out_of_date():
    show = ab.eager(lambda x: print(x))

    def program(x):
        show(x.t_())
        x.t_()

    with pytest.raises(ab.CaptureError, match="another shape or storage"):
        ab.jit(program, backend="torch")(torch.ones(3, 3).tril())


def test_an_eager_function_cannot_read_or_change_the_state_of_a_program():
    state = types.SimpleNamespace(count=0, stop=False)
    look, stop = ab.eager(lambda: state.count), ab.eager(lambda: setattr(state, "stop", True))

    def counts():
        state.count += 1
        return look()

    def stops():
        stop()
        return state.stop

    with pytest.raises(ab.CaptureError, match=r"can reach `state\.count`"):
        ab.capture(counts)
    with pytest.raises(ab.Error, match="changed a value"):
        ab.capture(stops)()


def test_an_eager_method_of_a_program_may_read_other_attributes_than_its_state():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.count, self.factor = 0, 2

        @ab.eager
        def scale(self, x):
            return x * self.factor

        def forward(self, x):
            self.count += 1
            return self.scale(x) + self.count

    program = ab.capture(Counter(), torch.ones(1))
    assert [program(torch.ones(1)).item() for _ in range(2)] == [3, 4]


def test_a_log_record_with_a_mapping_names_its_function(caplog):
    def report(x):
        logging.getLogger("mapping").warning("%(size)d", {"size": len(x)})

    ab.jit(report, backend="torch")(X)
    assert [(record.funcName, record.getMessage()) for record in caplog.records] == [("report", "3")]


def test_a_handler_that_only_shows_messages_needs_no_call_of_python(caplog):
    def report(x):
        logging.getLogger("plain").warning("size %d", len(x))

    assert not ab.capture(report, X).opaque_ops


def test_a_handler_that_passes_the_record_on_sees_its_parts():
    seen, logger, handler = [], logging.Logger("parts"), type("Own", (logging.Handler,), {})()
    handler.emit = lambda record: seen.append(record.msg)
    logger.addHandler(handler)
    ab.jit(lambda x: logger.warning({"size": len(x)}), backend="torch")(X)
    assert seen == [{"size": 3}]


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_record_has_its_format_and_its_numbers(backend, caplog):
    ab.jit(lambda x: logging.getLogger("raw").warning("%.1f of %d", x[0].item(), len(x)), backend=backend)(
        torch.ones(3)
    )
    assert [(record.msg, record.args) for record in caplog.records] == [("%.1f of %d", (1.0, 3))]


def test_a_message_below_the_level_is_not_formatted(caplog):
    logger = logging.getLogger("quiet")

    def report(x):
        logger.debug("%d", "no number")
        logger.info("%.1f", x)

    compiled = ab.jit(report, backend="torch")
    compiled(torch.ones(2))
    with caplog.at_level(logging.INFO, "quiet"):
        compiled(torch.ones(1))
    assert caplog.messages == ["1.0"]
