"""How the time to capture and optimise a program grows with its size. No C is compiled."""

import importlib.util
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import anabranch as ab

X = torch.ones(2, 4)


def from_source(lines):
    path = Path(tempfile.mkdtemp()) / "program.py"
    path.write_text("def f(x):\n" + "".join(f"    {line}\n" for line in [*lines, "return x"]))
    spec = importlib.util.spec_from_file_location("program", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.f


def statements(n):
    return from_source(f"x = x * 0.5 + {k}" for k in range(n))


def branches(n):
    return from_source(f"if x.sum() > {k}: x = x * 0.5" for k in range(n))


def early_returns(n):
    return from_source(line for k in range(n) for line in (f"if x.sum() > {k}: return x + {k}", "x = x * 0.5"))


def layers(n):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(n)))


def nested_loops(depth):
    lines = ["items = []"]
    for level in range(depth):
        head = f"for i{level} in range(len(x)):" if level % 2 else "while x.sum() < 100:"
        lines += [" " * level + head, " " * (level + 1) + "x = torch.cat([x, x[:1] * 2]); items.append(x.sum())"]
    return from_source(["import torch", *lines, "x = x + len(items)"])


def seconds(target):
    start = time.process_time()
    try:
        ab.capture(target, X)
    except ab.CaptureError as error:
        print(f"  refused: {str(error).splitlines()[0]}")
    return time.process_time() - start


def main():
    seconds(layers(1))
    for make, n in [(statements, 200), (branches, 50), (early_returns, 50), (layers, 50)]:
        small, large = (min(seconds(make(count)) for _ in range(2)) for count in (n, 10 * n))
        print(f"{make.__name__:14} {n}: {small:.2f} s   {10 * n}: {large:.2f} s   ratio {large / small:.1f}")
    print(f"loops nested six deep: {seconds(nested_loops(6)):.2f} s")
    too_deep = from_source([*(" " * level + f"if x.sum() > {level}:" for level in range(80)), " " * 80 + "x = x + 1"])
    print(f"branches nested 80 deep: {seconds(too_deep):.2f} s")


if __name__ == "__main__":
    main()
