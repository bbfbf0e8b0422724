"""Steps and fits in native code, saved, and exported."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from c_export.exported import assert_same, build, outputs, run
from scripts import agree, network, standing

import anabranch as ab


def fit(x, y):
    line = torch.nn.Parameter(torch.zeros(x.shape[1]))
    optimiser, steps = torch.optim.Adam([line], 0.1), 0
    while (loss := F.mse_loss(x @ line, y)) > 1e-2:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        steps += 1
    return line.detach(), steps


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_a_fit_is_saved_and_exported(tmp_path):
    x = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    ab.capture(fit, x[:5, :2], x[:5, 0]).save(tmp_path / "fit.abp")
    program, expected = ab.load(tmp_path / "fit.abp"), fit(x, x.sum(1))
    torch.testing.assert_close(program(x, x.sum(1)), expected)
    assert_same(outputs(run(build(program, tmp_path / "c"), (x, x.sum(1)))), expected)


def test_many_tensors_are_updated_in_place():
    def script(jit):
        rows = [torch.randn(2) for _ in range(70)]

        @jit
        def update(x):
            for row in rows:
                row += x

        update(torch.ones(2))
        return rows

    agree(script, captures=1)


def test_updates_in_place_read_what_was_there_before():
    def script(jit):
        @jit
        def update(a, b, c):
            before, mirrored = a * 2, (b + 1).flip(0)
            a.lerp_(b, 0.25)
            b.copy_((a - b) * before)
            c.copy_(c.t() * 2 + 1)
            return before, mirrored + b

        given = torch.randn(3), torch.randn(3), torch.randn(2, 2)
        return [update(*given) for _ in range(2)], given

    agree(script, "native")


def test_a_state_dict_that_is_kept_without_a_copy_follows_the_weights():
    def script(jit):
        model = network()
        optimiser = torch.optim.SGD(model.parameters(), 0.3)

        @jit
        def fit(batches):
            best, lowest = model.state_dict(), 1e9
            for x in batches:
                optimiser.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                optimiser.step()
                if loss < lowest:
                    best, lowest = model.state_dict(), loss.item()
            model.load_state_dict(best)
            return lowest

        return [fit(torch.randn(count, 4, 3)) for count in (3, 5)], standing(model)

    agree(script)


def test_one_detached_alias_does_not_pass_its_flag_to_another():
    weight = torch.ones(2, requires_grad=True)

    def program(x):
        first, second = weight.detach(), weight.detach()
        for row in x:
            with torch.no_grad():
                weight.sub_(row)
            if row[0] > 0:
                first = weight.detach()
            else:
                second = weight.detach()
        return torch.autograd.grad((first.requires_grad_() * second).sum(), first)

    with pytest.raises(ab.CaptureError, match="a branch, loop or list picks"):
        ab.jit(program, backend="torch")(torch.randn(3, 2))
