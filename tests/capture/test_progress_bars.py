"""`tqdm` shows a live bar while the graph runs."""

import io
import re
import sys

import pytest
import torch

import anabranch as ab

tqdm = pytest.importorskip("tqdm")
LIVE = {"mininterval": 0, "miniters": 1, "bar_format": "{desc}{n}/{total}{postfix}"}


def counted(x, steps):
    for _ in tqdm.tqdm(range(steps), **LIVE):
        x = x.cos()
    return x


def described(x, steps):
    bar = tqdm.trange(steps, desc="start", file=sys.stdout, **LIVE)
    for step in bar:
        x = x / 2
        bar.set_description(f"step {step}")
        bar.set_postfix(loss=x.sum().item())
    tqdm.tqdm.write(f"done {len(bar)}")
    return x


def by_hand(x, steps):
    with tqdm.tqdm(total=steps, **LIVE) as bar:
        while bar.n < steps:
            x = x + torch.ones(2)
            bar.update(2)
    return x


def nested(x, steps):
    from tqdm.auto import tqdm

    for place, row in enumerate(tqdm(x, **LIVE)):
        for step in tqdm(range(steps), leave=False, **LIVE):
            if step > place + 1:
                break
            x = x + row
    return x


def over_a_generator(x, steps):
    return sum([x * n for n in tqdm.tqdm((n for n in range(steps)), total=steps, **LIVE)])


def shown(capsys):
    """The states that the bars went through, on each stream."""
    streams = [re.findall(r"[^\r\n\x1b]*\d[^\r\n\x1b]*", text) for text in capsys.readouterr()]
    return [list(dict.fromkeys(state.strip() for state in states)) for states in streams]


@pytest.mark.parametrize(
    ("function", "backend"),
    [(counted, "native"), *((f, "torch") for f in (counted, described, by_hand, nested, over_a_generator))],
)
def test_bars_go_through_eagers_states(function, backend, capsys):
    compiled = ab.jit(function, backend=backend)
    for steps in (4, 11):
        want, states = function(torch.ones(2), steps), shown(capsys)
        torch.testing.assert_close(compiled(torch.ones(2), steps), want)
        assert any(states) and shown(capsys) == states
        assert not tqdm.tqdm._instances
    assert compiled.captures == 1


def test_an_error_closes_the_bar():
    with pytest.raises(RuntimeError):
        ab.jit(by_hand, backend="torch")(torch.ones(3), 4)
    assert not tqdm.tqdm._instances


def test_a_bar_from_outside():
    def run(x, bar):
        while x.sum() > 1:
            x = x / 2
            bar.update()
        return x

    compiled = ab.jit(run, backend="torch")
    with tqdm.tqdm(file=io.StringIO()) as bar:
        for _ in range(2):
            compiled(torch.full((1,), 8.0), bar)
        assert bar.n == 6 and compiled.captures == 1


def test_a_program_with_a_bar_can_be_saved(tmp_path):
    ab.capture(counted, torch.ones(2), 3).save(tmp_path / "program.abp")
    loaded = ab.load(tmp_path / "program.abp", backend="torch")
    torch.testing.assert_close(loaded(torch.ones(2), 20), counted(torch.ones(2), 20))
