"""What reaches a call from outside while it runs."""

import _thread
import threading
import types

import pytest
import torch

import anabranch as ab


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_ctrl_c_keeps_the_iterations_so_far(backend):
    state, weights = types.SimpleNamespace(steps=0), torch.zeros(3, dtype=torch.float64)

    def train(steps):
        for _ in range(steps):
            weights.add_(1)
            state.steps += 1

    compiled = ab.jit(train, backend=backend)
    compiled(2)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        compiled(10**15)
    assert state.steps > 2
    assert weights[0].item() - state.steps in (0, 1)


def test_a_loop_that_only_another_thread_could_end_is_refused():
    state = types.SimpleNamespace(stop=False)

    def serve(x):
        while not state.stop:
            x = x + 1
        return x

    with pytest.raises(ab.CaptureError, match="nothing in this loop can end it"):
        ab.jit(serve, backend="torch")(torch.ones(2))


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_ctrl_c_names_the_handler_that_it_leaves_out(backend):
    def search(x, steps):
        try:  # Here.
            for _ in range(steps):
                x = x.sin() + 1
        except KeyboardInterrupt:
            pass
        return x

    compiled = ab.jit(search, backend=backend)
    compiled(torch.ones(2), 2)
    with pytest.raises(KeyboardInterrupt) as caught:
        threading.Timer(0.1, _thread.interrupt_main).start()
        compiled(torch.ones(2), 10**15)
    assert "try:  # Here." in "".join(caught.value.__notes__)
