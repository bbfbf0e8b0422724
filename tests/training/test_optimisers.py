"""Stock optimisers inside captured code."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scripts import agree, network, standing
from torch import nn, optim

import anabranch as ab

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
OPTIONS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"maximize": True},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": {},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {},
    "ASGD": {"t0": 2},
    "Rprop": {},
    "Adafactor": {},
}


def stepping(name, **options):
    def script(jit):
        model = nn.Linear(3, 2)
        optimiser = getattr(optim, name)(model.parameters(), lr=0.05, **OPTIONS[name], **options)

        @jit
        def step(x):
            optimiser.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimiser.step()
            return loss

        return [step(torch.randn(4, 3)) for _ in range(8)], standing(model), optimiser.state_dict()

    return script


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_step(name, foreach):
    agree(stepping(name, foreach=foreach), captures=2)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
def test_fused_step(name):
    agree(stepping(name, fused=True), captures=2)


def fit(x, y, name="Adam"):
    model = nn.Linear(3, 1)
    optimiser = getattr(optim, name)(model.parameters(), lr=0.05, **OPTIONS[name])
    for steps in range(30):
        optimiser.zero_grad()
        loss = F.mse_loss(model(x), y)
        if loss < 0.5:
            break
        loss.backward()
        optimiser.step()
    return model.weight, model.bias.detach(), loss, steps


@pytest.mark.parametrize("name", OPTIONS)
def test_fit_with_its_own_model_and_optimiser(name):
    def script(jit):
        weight, *rest = jit(fit)(x := torch.randn(9, 3), x.sum(1, keepdim=True), name)
        return weight, weight.grad, weight.is_leaf, type(weight).__name__, rest, rest[1].requires_grad

    agree(script, captures=1)


def test_a_fitted_module_is_returned():
    def train(x):
        model = network()
        model[0].requires_grad_(False)
        optimiser = optim.SGD(model.parameters(), 0.1)
        for _ in range(12):
            model.zero_grad()
            model(x).square().mean().backward()
            optimiser.step()
        return model

    def script(jit):
        model = jit(train)(torch.randn(5, 3))
        return standing(model), model(torch.ones(3))

    agree(script)


def test_schedules_need_no_capture_for_each_rate():
    def script(jit):
        model = network()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "weight_decay": 0.1}]
        optimiser = optim.SGD(groups, 0.1, momentum=0.9)
        schedule = optim.lr_scheduler.OneCycleLR(optimiser, [0.1, 0.2], total_steps=8)

        @jit
        def step(x):
            model(x).square().mean().backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)

        for _ in range(7):
            step(torch.randn(4, 3))
            schedule.step()
        return standing(model)

    agree(script, captures=3)


def test_rates_that_numpy_computes():
    def script(jit):
        model = network()
        optimiser = optim.SGD(model.parameters(), 0.1)
        step = jit(lambda x: (optimiser.zero_grad(), model(x).sum().backward(), optimiser.step()))
        for number in range(4):
            optimiser.param_groups[0]["lr"] = np.cos(number) / 10
            step(torch.randn(4, 3))
        return standing(model)

    agree(script, captures=1)


def test_accumulation():
    def script(jit):
        model, seen = network(), []
        optimiser = optim.Adam(model.parameters(), 0.1)

        @jit
        def step(x, number):
            (model(x).square().mean() / 3).backward()
            if number % 3 == 2:
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimiser.step()
                optimiser.zero_grad()
                return norm

        for number in range(10):
            seen.append((step(torch.randn(4, 3), number), standing(model)))
        return seen

    agree(script, captures=3)


def test_two_optimisers_and_frozen_weights():
    def script(jit):
        maker, critic = nn.Linear(3, 3), network()
        first, second = optim.Adam(maker.parameters(), 0.1), optim.RMSprop(critic.parameters())

        @jit
        def step(real, noise):
            critic.requires_grad_(True)
            fake = maker(noise)
            second.zero_grad()
            (judged := F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()).backward()
            second.step()
            critic.requires_grad_(False)
            first.zero_grad()
            (fooled := F.softplus(-critic(fake)).mean()).backward()
            first.step()
            return judged, fooled, fake

        return [step(torch.randn(4, 3), torch.randn(4, 3)) for _ in range(4)], standing(maker), standing(critic)

    agree(script, captures=2)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.unused = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), nn.Linear(1, 1)

    def forward(self, x):
        for _ in range(x.shape[0] - 2):
            x = self.experts[2](x).tanh()
        return self.experts[int(x.sum() > 0)](x)


def test_parameters_that_only_some_paths_use():
    def script(jit):
        model, seen = Routed(), []
        optimiser = optim.AdamW(model.parameters(), 0.1)

        @jit
        def step(x):
            optimiser.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()
            return loss

        for number in range(9):
            seen.append((step(torch.randn(2 + number // 4, 3)), standing(model)))
        return seen, optimiser.state_dict()

    agree(script, captures=3)


def test_epochs_over_an_outside_model():
    def script(jit):
        model = Routed()

        @jit
        def train(batches):
            optimiser, losses, total = optim.SGD(model.parameters(), 0.1, momentum=0.5), [], torch.zeros(())
            for x in batches:
                optimiser.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                optimiser.step()
                losses.append(loss)
                total += loss
            return losses, total, total.requires_grad

        return [train(torch.randn(count, 3, 3)) for count in (4, 0, 2)], standing(model)

    agree(script, captures=2)


def test_a_program_with_a_step_keeps_its_own_state(tmp_path):
    model = network()
    optimiser = optim.Adam(model.parameters(), 0.1)

    def step(x):
        optimiser.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimiser.step()
        return loss

    x = torch.randn(4, 3)
    ab.capture(step, x).save(tmp_path / "step.abp")
    program = ab.load(tmp_path / "step.abp", backend="torch")
    torch.testing.assert_close([program(x) for _ in range(4)], [step(x) for _ in range(4)])


def test_lbfgs_keeps_its_history_between_calls():
    def script(jit):
        x = nn.Parameter(torch.zeros(3, dtype=torch.float64))
        optimiser = optim.LBFGS([x], lr=0.5, max_iter=3, history_size=4)

        def closure():
            optimiser.zero_grad()
            loss = (x - torch.arange(3)).cosh().sum()
            loss.backward()
            return loss

        step = jit(lambda: optimiser.step(closure))
        return [step() for _ in range(3)], x, x.grad

    agree(script, captures=3)


def test_the_model_and_the_optimiser_are_arguments():
    def script(jit):
        @jit
        def step(model, optimiser, x):
            optimiser.zero_grad()
            model(x).square().mean().backward()
            optimiser.step()

        models = nn.Linear(3, 1), nn.Linear(3, 1)
        for model in models:
            optimiser = optim.SGD(model.parameters(), 0.1, momentum=0.9)
            for x in torch.randn(3, 4, 3):
                step(model, optimiser, x)
        return list(map(standing, models))

    agree(script)


def test_the_first_optimiser_of_its_class_and_its_scheduler_are_made_inside():
    def script(jit):
        class Descent(optim.Optimizer):
            def step(self):
                for group in self.param_groups:
                    for p in group["params"]:
                        p.data.sub_(group["lr"] * p.grad)

        def fit(x, steps: int):
            w = torch.zeros(3, requires_grad=True)
            optimiser = Descent([w], {"lr": 0.2})
            scheduler = optim.lr_scheduler.StepLR(optimiser, 2, 0.5)
            for _ in range(steps):
                optimiser.zero_grad()
                (w - x).square().sum().backward()
                optimiser.step()
                scheduler.step()
            return w.detach()

        return jit(fit)(torch.randn(3), 5)

    agree(script)


def test_a_step_that_torch_compile_has_wrapped(monkeypatch):
    for name in ("_init_group", "step"):  # As its first use does, for the whole process.
        monkeypatch.setattr(optim.SGD, name, torch.compiler.disable(getattr(optim.SGD, name)))
    agree(stepping("SGD"))


def test_state_that_a_graph_cannot_hold_is_refused_with_its_line():
    optimiser = optim.SGD(nn.Linear(3, 1).parameters(), 0.1, momentum=0.9)

    def step(x):
        optimiser.on_step = functools.partial(print, x)

    with pytest.raises(ab.CaptureError, match=r"test_optimisers.py:\d+"):
        ab.jit(step, backend="torch")(torch.ones(3))


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_gradient_scaler_skips_and_grows(backend):
    def script(jit):
        model, scaler = network(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimiser = optim.Adam(model.parameters(), 0.1)

        @jit
        def step(x, weight):
            optimiser.zero_grad()
            scaler.scale(model(x).square().mean() * weight).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimiser)
            scaler.update()

        seen = []
        for weight in (1.0, 1.0, float("inf"), 1.0, 1e38, 1.0, 1.0):
            step(torch.randn(4, 3), weight)
            seen.append((scaler.state_dict(), [p.detach().clone() for p in model.parameters()]))
        return seen

    agree(script, backend, captures=4)


def test_a_scheduler_is_made_inside_for_an_outside_optimiser():
    def script(jit):
        model = network()
        optimiser = optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @jit
        def fit(x, epochs):
            schedule = optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
            for _ in range(epochs - 1):
                optimiser.zero_grad()
                model(x).square().mean().backward()
                optimiser.step()
                schedule.step()
            return schedule.get_last_lr()

        rates = []
        for epochs in (3, 5, 4):
            rates.append(fit(torch.randn(4, 3), epochs))
            optimiser.step()
        return rates, optimiser.param_groups[0]["initial_lr"], standing(model)

    agree(script)


def test_optimisers_that_begin_late_in_a_loop_need_no_pool():
    def script(jit):
        actor, critic = network(), network()
        adams = optim.Adam(actor.parameters()), optim.Adam(critic.parameters())

        def descend(optimiser, loss):
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

        @jit
        def fit(observations):
            seen = updates = 0
            for x in observations:
                seen += 1
                if seen < 3:
                    continue
                descend(adams[1], critic(x).square().sum())
                updates += 1
                if updates % 2 == 0:
                    descend(adams[0], torch.distributions.Normal(actor(x), 1).rsample().square().sum())

        fit(torch.randn(7, 3))
        return standing(actor), standing(critic)

    agree(script)
