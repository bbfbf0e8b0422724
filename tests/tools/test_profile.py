"""`profile`."""

import json

import pytest
import torch

import anabranch as ab
from anabranch.backends import timeline
from anabranch.ir import Location


def power(x, steps):
    for _ in range(steps):
        x = x @ x
        x = x.softmax(-1)
    return x


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_counts_each_line_and_writes_a_trace(backend, tmp_path):
    compiled, x = ab.jit(power, backend=backend), torch.rand(48, 48)
    with ab.profile() as report:
        result = compiled(x, 7)
    compiled(x, 7)
    torch.testing.assert_close(result, power(x, 7))
    (product,) = (total for line, total in report.lines.items() if line.line == power.__code__.co_firstlineno + 2)
    assert product.calls == 7 and product.seconds > 0 and "x = x @ x" in str(report)
    report.save_trace(tmp_path / "trace.json")
    events = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert len(events) >= 14 and all(e["ts"] >= 0 and e["dur"] >= 0 for e in events)


def test_a_fused_kernel_is_shared_among_its_lines():
    first, second = Location("a.py", 1), Location("a.py", 2)
    with ab.profile() as report:
        timeline.spans.append(timeline.Span("task", "task", (first,), 1, 0, 9_000))
        timeline.spans.append(timeline.Span("fused", "kernel", (first, second), 1, 0, 4_000))
        timeline.spans.append(timeline.Span("summed", "kernel", (second,), 2, 0, 1_000, 5))
    assert list(report.lines) == [second, first]
    assert [total.seconds for total in report.lines.values()] == pytest.approx([3e-6, 2e-6])
    assert report.kernels["summed", second].calls == 5


def test_stops_on_an_error_and_does_not_nest():
    with pytest.raises(ab.Error, match="already"), ab.profile() as report, ab.profile():
        pass
    assert timeline.spans is None and "No compiled kernel" in str(report)
