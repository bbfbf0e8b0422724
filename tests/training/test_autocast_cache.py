"""Eager's autocast keeps its copy of a weight until the outermost block ends."""

import pytest
import torch
from scripts import agree, network, standing

import anabranch as ab


def test_a_step_may_end_an_autocast_block_but_not_stand_in_its_middle():
    def step(model, x):
        model.zero_grad()
        model(x).float().sum().backward()
        for p in model.parameters():
            p.data.sub_(0.125 * p.grad)

    def one_block(model, x, caches):
        with torch.autocast("cpu", cache_enabled=caches):
            for _ in range(len(x)):
                step(model, x)

    def many_blocks(model, x):
        for _ in range(len(x)):
            with torch.autocast("cpu"):
                step(model, x)

    def script(jit):
        model = network()
        jit(many_blocks)(model, torch.randn(2, 3))
        jit(one_block)(model, torch.randn(2, 3), False)
        return standing(model)

    agree(script, tolerance=2e-2)
    with pytest.raises(ab.CaptureError, match="cache_enabled=False"):
        ab.jit(one_block)(network(), torch.randn(2, 3), True)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_weight_that_changes_between_calls_in_one_block_is_an_error(backend, mode):
    model, x = network(), torch.randn(2, 3)
    compiled = ab.jit(model, backend=backend)
    with torch.autocast("cpu"), mode():
        compiled(x)
        model[2].bias.data += 1
        with pytest.raises(ab.CaptureError, match=r"2\.bias` has changed inside an `autocast` block"):
            compiled(x)
    with torch.autocast("cpu"), mode():
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize(
    "block, mode", [({"cache_enabled": False}, torch.enable_grad), ({}, torch.inference_mode)], ids=["off", "inference"]
)
def test_without_a_cache_a_weight_may_change(block, mode):
    def script(jit):
        model, x = network(), torch.randn(2, 3)
        compiled = jit(model)
        with torch.autocast("cpu", **block), mode():
            before = compiled(x)
            model[2].bias.data += 1
            return before, compiled(x)

    agree(script, tolerance=2e-2, captures=1)


def test_a_block_that_is_not_enabled_keeps_the_copies_of_an_inner_one():
    def project(first, second, x):
        with torch.autocast("cpu"):
            return x @ (first if x.sum() > 0 else second)

    weights, x = [torch.ones(2, 2, requires_grad=True) for _ in range(2)], torch.ones(2, 2)
    compiled = ab.jit(project)
    with torch.autocast("cpu", enabled=False):
        assert compiled(*weights, x).equal(project(*weights, x))
        weights[0].data += 1
        with pytest.raises(ab.CaptureError, match="`first` has changed"):
            compiled(*weights, x)


@pytest.mark.parametrize("calls_python", [False, True])
def test_steps_in_blocks_of_their_own_train_as_in_eager(calls_python):
    def script(jit):
        model = network()
        optimiser = torch.optim.SGD(model.parameters(), 0.125)
        look = ab.eager(lambda x: None) if calls_python else len

        def step(x):
            optimiser.zero_grad()
            look(x)
            model(x).float().sum().backward()
            optimiser.step()

        compiled = jit(step)
        for x in torch.randn(3, 2, 3):
            with torch.autocast("cpu"):
                compiled(x)
        return standing(model)

    agree(script, tolerance=2e-2, captures=2)


def through_a_list(weights, x):
    for weight in weights:
        x = x @ weight
    return x


def through_an_opaque_call(weights, x):
    return torch.linalg.multi_dot([x, weights[0], weights[1]])


def through_contiguous(weights, x):
    return x @ weights[0].contiguous()


@pytest.mark.parametrize("use", [through_a_list, through_an_opaque_call, through_contiguous])
@pytest.mark.parametrize("step", [1.0, float("nan")])
def test_every_way_to_a_weight_is_watched(use, step):
    def twice(weights, x):
        with torch.autocast("cpu"):
            use(weights, x)
            weights[0].data.add_(step)
            return use(weights, x)

    weights, x = [torch.ones(2, 2, requires_grad=True) for _ in range(2)], torch.ones(2, 2)
    compiled = ab.jit(use)
    with pytest.raises(ab.CaptureError, match="inside an `autocast` block"):
        ab.jit(lambda x: twice(weights, x))(x)
    with torch.autocast("cpu"):
        assert compiled(weights, x).equal(use(weights, x))
        weights[0].data += step
        with pytest.raises(ab.CaptureError, match="inside an `autocast` block"):
            compiled(weights, x)


def test_a_call_leaves_no_copy_that_eager_code_would_find():
    def script(jit):
        used, unused = (torch.ones(2, 2, requires_grad=True) for _ in range(2))
        with torch.autocast("cpu"):
            jit(lambda x: x @ used if x.sum() > 0 else x @ unused)(x := torch.ones(2, 2))
            unused.data += 1
            return x @ unused

    agree(script)


def test_a_weight_may_change_before_its_first_use():
    def script(jit):
        weight = torch.ones(2, 2, requires_grad=True)

        def clipped(x):
            weight.data.clamp_(max=0.5)
            return x @ weight

        with torch.autocast("cpu"):
            return jit(clipped)(torch.ones(2, 2))

    agree(script)


def test_eager_code_and_a_compiled_call_share_their_copies():
    def script(jit):
        model, x = network(), torch.ones(2, 3)
        with torch.autocast("cpu"):
            jit(model)(x)
            model[2].bias.data += 1
            return model(x)

    agree(script, tolerance=2e-2)
    model, x = network(), torch.ones(2, 3)
    with torch.autocast("cpu"):
        model(x)
        model[2].bias.data += 1
        with pytest.raises(ab.CaptureError, match="has changed inside an `autocast` block"):
            ab.jit(model)(x)


def test_a_stale_copy_that_eager_code_left_is_found_for_a_weight_of_one_path():
    first, second, x = (torch.ones(2, 2, requires_grad=True) for _ in range(3))
    compiled = ab.jit(lambda x: x @ first if x.sum() > 0 else x @ second)
    with torch.autocast("cpu"):
        assert (x @ first).equal(compiled(x))
    with torch.autocast("cpu"):
        x @ first
        first.data += 1
        with pytest.raises(ab.CaptureError, match="`first` has changed"):
            compiled(x)


def test_a_cache_inside_a_block_without_one_is_refused():
    def project(x, caches=None):
        with torch.autocast("cpu", cache_enabled=caches):
            return x @ x

    def nested(x):
        with torch.autocast("cpu", cache_enabled=False):
            return project(x, True)

    x = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(ab.CaptureError, match="the same `cache_enabled`"):
        ab.jit(nested)(x)
    with torch.autocast("cpu", cache_enabled=False):
        assert ab.jit(project)(x).equal(project(x))
        with pytest.raises(ab.CaptureError, match="the same `cache_enabled`"):
            ab.jit(project)(x, True)


def test_a_weight_that_the_call_thaws_is_watched():
    weight, x = torch.ones(2, 2), torch.ones(2, 2)
    compiled = ab.jit(lambda x: x @ weight.requires_grad_())
    with torch.autocast("cpu"):
        compiled(x)
        weight.data += 1
        with pytest.raises(ab.CaptureError, match="`weight` has changed"):
            compiled(x)
