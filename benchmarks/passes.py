"""Shows that lowering a graph, and running loops of updates, take time in proportion to their size.

Each row is the CPU time at ten times the size over that at the base size, so about 10 is linear.
"""

import time

import torch

from anabranch.execution import Executable
from anabranch.ir import INT, Builder, DType, TensorType, ops, structure

VECTOR = TensorType(DType.float32, (None,))


def module_of(body):
    with Builder() as builder:
        structure.function("main", [VECTOR, INT], body)
    return builder.module


def increment(y, at):
    element = ops.select(y, at, axis=0)
    ops.write(element, element + 1, tracked=True)
    return []


def statements(count):
    def body(x, n):
        for step in range(count):
            x = ops.tanh(x) * float(step)
            increment(x, 0)
        return [x]

    return module_of(body)


def branches(count):
    def body(x, n):
        for step in range(count):
            (x,) = structure.branch(n > step, lambda x=x: [ops.tanh(x)], lambda x=x: [x])
        return [x]

    return module_of(body)


def updates(x, n):
    y = ops.clone(x)
    structure.count_up(n, [], lambda i: increment(y, i))
    return [y]


def appends(x, n):
    return structure.count_up(n, [ops.list_new(item=INT)], lambda i, items: [ops.list_append(items, i)])


def seconds(function, *arguments):
    start = time.thread_time()
    function(*arguments)
    return time.thread_time() - start


def main():
    torch.set_num_threads(1)
    for make in (statements, branches):
        small, large = make(200), make(2000)
        base, tenfold = (seconds(Executable, module) for module in (small, large))
        nodes = sum(1 for _ in large.walk())
        print(f"lower {make.__name__:12} {tenfold / base:5.1f}   ({nodes} nodes in {tenfold:.2f} s)")
    for body in (updates, appends):
        run = Executable(module_of(body), "torch")
        run([torch.zeros(1), 1])
        base, tenfold = (seconds(run, [torch.zeros(size), size]) for size in (20_000, 200_000))
        print(f"run   {body.__name__:12} {tenfold / base:5.1f}")


if __name__ == "__main__":
    main()
