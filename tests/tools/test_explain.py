"""`explain`."""

import torch

import anabranch as ab


def solve(x, axis, verbose=False):
    while x.norm() > 1:
        x = x / 2
    if verbose:
        print(x)
    for scale in (1, 2):
        x = x * scale
    return torch.histogram(x.sum(axis), 2).hist


def line_with(text, part):
    return next(line for line in text.splitlines() if part in line)


def test_annotates_the_source():
    report = ab.explain(solve, torch.ones(2, 3), 1)
    text = str(report)
    assert line_with(text, "while x.norm()").endswith("<- graph")
    assert line_with(text, "if verbose").endswith("<- decided at capture time")
    assert line_with(text, "for scale").endswith("<- unrolled at capture time")
    assert "<-" not in line_with(text, "x = x / 2")
    last = line_with(text, "return torch")
    assert "pins axis" in last and "opaque" in last and "to_onnx" in last
    assert all(report.obstacles[kind] for kind in ("save", "onnx", "c"))


def test_lists_every_obstacle_at_once():
    def fall(x):
        return x if x.sum() < 1 else fall(x / 2) + fall(x / 3)

    def both(x):
        y = torch.histogram(x, 2).hist
        return fall(torch.histogram(y, 3).hist)

    assert len({place.line for place, _ in ab.explain(both, torch.ones(2)).obstacles["onnx"] if place}) >= 3


def test_says_why_it_captured_again():
    compiled = ab.jit(lambda x: x + 1, backend="torch")
    compiled(torch.ones(2)), compiled(torch.ones(2).long())
    report = ab.explain(compiled, torch.ones(2))
    assert len(report.recaptures) == 1 and report.recaptures[0] in str(report) and compiled.captures == 2


def test_reports_a_refusal():
    import time

    report = ab.explain(lambda x: x * time.time(), torch.ones(2))
    assert isinstance(report.error, ab.CaptureError) and "time" in str(report)


def test_changes_and_prints_nothing(capsys):
    model = torch.nn.BatchNorm1d(3)
    ab.explain(model, torch.randn(4, 3)), ab.explain(solve, torch.ones(2), 0, verbose=True)
    assert model.num_batches_tracked == 0 and capsys.readouterr().out == ""


def test_what_costs_the_speed_comes_first_with_its_line():
    negate, halve = ab.eager(torch.neg), ab.eager(torch.frac)

    def slow(x):
        x = halve(x)
        while x.sum() > 1:
            x = negate(x)
        return x.to("meta") + 1

    start = slow.__code__.co_firstlineno
    leaves, repeats, gap, *_ = str(ab.explain(slow, torch.ones(2))).splitlines()
    assert leaves.startswith(f"Slow at test_explain.py:{start + 4}: native code cannot run a tensor on the device meta")
    assert repeats.startswith(f"Slow at test_explain.py:{start + 3}: ") and "neg is opaque" in repeats
    assert not gap
    assert not ab.explain(lambda x: halve(x.bfloat16()), torch.ones(2)).slow
