"""Other people's libraries under `ab.jit`, used as their tutorials use them: the lead over eager, or the refusal.

Eager and compiled calls take turns in one process, on one thread. The lead is the ratio of their median process times.
docs/libraries.md has the versions. A library that is not installed is left out.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import anabranch

Trial = tuple[Callable[..., Any], Callable[[int], tuple[Any, ...]]]  # What to compile, and the arguments of call `n`.
TRIALS: dict[str, tuple[str, Callable[[], Trial], float]] = {}
WARM_UP, TIMED = 3, 7


def trial(package: str, tolerance: float = 2e-3) -> Callable[[Callable[[], Trial]], Callable[[], Trial]]:
    def register(make: Callable[[], Trial]) -> Callable[[], Trial]:
        TRIALS[make.__name__] = package, make, tolerance
        return make

    return register


def perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs)).requires_grad_(False)


def gradients(loss: torch.Tensor, module: nn.Module) -> Any:
    return loss.detach(), torch.autograd.grad(loss, [x for x in module.parameters() if x.requires_grad])


def small_llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, pad_token_id=0, **sizes)).eval()


def continuation(model: Any) -> Trial:
    def run(ids: torch.Tensor) -> torch.Tensor:
        return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, do_sample=False)

    return run, lambda n: (torch.randint(3, 256, (1, 8 + n)),)


# The libraries that the tests use


@trial("transformers")
def generate() -> Trial:
    return continuation(small_llama())


@trial("peft")
def generate_with_lora() -> Trial:
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    return continuation(get_peft_model(small_llama(), adapter).eval())


@trial("diffusers")
def ddim_sampling() -> Trial:
    from diffusers import DDIMScheduler

    scheduler, denoiser = DDIMScheduler(), nn.Conv2d(4, 4, 3, padding=1).requires_grad_(False)
    scheduler.set_timesteps(50)

    def run(x: torch.Tensor) -> torch.Tensor:
        for t in scheduler.timesteps:
            x = scheduler.step(denoiser(x), t, x).prev_sample
        return x

    return run, lambda n: (torch.randn(1, 4, 16, 16),)


@trial("einops")
def attention() -> Trial:
    from einops import einsum, rearrange

    def run(x: torch.Tensor) -> torch.Tensor:
        for _ in range(10):
            heads = rearrange(x, "b n (h d) -> b h n d", h=4)
            weights = einsum(heads, heads, "b h i d, b h j d -> b h i j").softmax(-1)
            x = rearrange(weights @ heads, "b h n d -> b n (h d)")
        return x

    return run, lambda n: (torch.randn(2, 16 + n, 32),)


@trial("kornia", tolerance=2e-2)
def ransac() -> Trial:
    from kornia.geometry import RANSAC

    def matches(n: int) -> tuple[Any, ...]:
        points = torch.rand(60 + n, 2) * 100
        return points, torch.cat([torch.rand(10, 2) * 100, points[10:] * 1.1 + 3])

    return RANSAC("homography", batch_size=64), matches


@trial("POT")
def sinkhorn() -> Trial:
    import ot

    def run(mass: torch.Tensor, cost: torch.Tensor) -> torch.Tensor:
        return ot.sinkhorn(mass, mass, cost, 0.02, stopThr=1e-6)

    return run, lambda n: (torch.full((40 + n,), 1 / (40 + n)), torch.rand(40 + n, 40 + n))


@trial("snntorch")
def spiking_network() -> Trial:
    import snntorch

    layer, neuron = nn.Linear(16, 32), snntorch.Leaky(beta=0.9)

    def run(frames: torch.Tensor) -> Any:
        charge, spikes = neuron.init_leaky(), []
        for frame in frames:
            spike, charge = neuron(layer(frame), charge)
            spikes.append(spike)
        return gradients(torch.stack(spikes).mean(), layer)

    return run, lambda n: (torch.rand(25 + n, 8, 16),)


@trial("torchdiffeq")
def dormand_prince() -> Trial:
    from torchdiffeq import odeint

    field = perceptron(2, 2)

    def run(start: torch.Tensor) -> torch.Tensor:
        return odeint(lambda t, y: field(y), start, torch.linspace(0, 10, 20), rtol=1e-5, atol=1e-6)

    return run, lambda n: (torch.randn(8 + n, 2),)


# Detection and speech


@trial("monai")
def suppress_boxes() -> Trial:
    from monai.data.box_utils import non_max_suppression

    def boxes(n: int) -> tuple[Any, ...]:
        corners = torch.rand(100 + n, 2) * 100
        return torch.cat([corners, corners + 10 + torch.rand(100 + n, 2) * 20], 1), torch.rand(100 + n), 0.3

    return non_max_suppression, boxes


@trial("monai")
def sliding_windows() -> Trial:
    from monai.inferers import sliding_window_inference

    net = nn.Conv2d(1, 2, 3, padding=1).requires_grad_(False)
    return lambda image: sliding_window_inference(image, (16, 16), 4, net), lambda n: (torch.randn(1, 1, 64, 64),)


def emissions(n: int) -> torch.Tensor:
    return torch.randn(40 + n, 4, 9)


@trial("pytorch-crf")
def viterbi() -> Trial:
    from torchcrf import CRF

    return CRF(9).requires_grad_(False).decode, lambda n: (emissions(n),)


@trial("pytorch-crf")
def crf_likelihood() -> Trial:
    from torchcrf import CRF

    crf = CRF(9)
    return lambda x, tags: gradients(-crf(x, tags), crf), lambda n: (emissions(n), torch.randint(9, (40 + n, 4)))


@trial("vector-quantize-pytorch")
def residual_quantiser() -> Trial:
    from vector_quantize_pytorch import ResidualVQ

    return ResidualVQ(dim=32, num_quantizers=8, codebook_size=64).eval(), lambda n: (torch.randn(1, 20 + n, 32),)


# Control and reinforcement learning


@trial("pytorch-mppi", tolerance=2e-2)
def swing_up_a_pendulum() -> Trial:
    from pytorch_mppi import MPPI

    def dynamics(state: torch.Tensor, torque: torch.Tensor) -> torch.Tensor:
        speed = (state[:, 1] + (15 * state[:, 0].sin() + 3 * torque[:, 0]) * 0.05).clamp(-8, 8)
        return torch.stack([state[:, 0] + speed * 0.05, speed], 1)

    def cost(state: torch.Tensor, torque: torch.Tensor) -> torch.Tensor:
        return state[:, 0] ** 2 + 0.1 * state[:, 1] ** 2

    limit = torch.tensor(2.0)
    controller = MPPI(dynamics, cost, 2, torch.tensor(1.0), num_samples=100, horizon=15, u_min=-limit, u_max=limit)
    return controller.command, lambda n: (torch.randn(2),)


@trial("stable-baselines3")
def policy_of_ppo() -> Trial:
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.policies import ActorCriticPolicy

    policy = ActorCriticPolicy(Box(-5, 5, (4,)), Discrete(2), lambda progress: 3e-4).requires_grad_(False)
    return policy, lambda n: (torch.randn(1 + n, 4),)


@trial("stable-baselines3")
def predict_from_numpy() -> Trial:
    from gymnasium.spaces import Box
    from stable_baselines3.common.policies import ActorCriticPolicy

    policy = ActorCriticPolicy(Box(-5, 5, (4,)), Box(-1, 1, (2,)), lambda progress: 3e-4).eval()
    return policy.predict, lambda n: (torch.randn(4).numpy(),)


# Optimisation and differential equations


@trial("pytorch-minimize", tolerance=2e-2)
def bfgs() -> Trial:
    from torchmin import minimize

    def rosenbrock(x: torch.Tensor) -> torch.Tensor:
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    return lambda start: minimize(rosenbrock, start, method="bfgs").x, lambda n: (torch.rand(4, dtype=torch.float64),)


@trial("torchode")
def batch_of_odes() -> Trial:
    import torchode

    field = perceptron(2, 2)
    term = torchode.ODETerm(lambda t, y: field(y))
    solver = torchode.AutoDiffAdjoint(torchode.Dopri5(term), torchode.IntegralController(1e-6, 1e-5, term=term))

    def run(start: torch.Tensor) -> torch.Tensor:
        times = torch.linspace(0, 10, 20).expand(len(start), -1)
        return solver.solve(torchode.InitialValueProblem(y0=start, t_eval=times)).ys

    return run, lambda n: (torch.randn(8 + n, 2),)


# Probabilistic programming


@trial("pyro-ppl")
def leapfrog() -> Trial:
    from pyro.distributions import Bernoulli, Normal
    from pyro.ops.integrator import velocity_verlet

    features, labels = torch.randn(50, 3), torch.randint(2, (50,)).float()

    def potential(z: dict[str, torch.Tensor]) -> torch.Tensor:
        return -Normal(0.0, 1.0).log_prob(z["w"]).sum() - Bernoulli(logits=features @ z["w"]).log_prob(labels).sum()

    def run(position: torch.Tensor, momentum: torch.Tensor) -> Any:
        return velocity_verlet({"w": position}, {"w": momentum}, potential, lambda r: r, 0.05, num_steps=20)

    return run, lambda n: (torch.randn(3), torch.randn(3))


@trial("zuko")
def sample_a_flow() -> Trial:
    import zuko

    flow = zuko.flows.NSF(3, 5, transforms=3, hidden_features=(32, 32)).requires_grad_(False)

    def run(context: torch.Tensor) -> Any:
        x = flow(context).sample()
        return x, flow(context).log_prob(x)

    return run, lambda n: (torch.randn(16 + n, 5),)


@trial("linear-operator", tolerance=2e-2)
def conjugate_gradients() -> Trial:
    from linear_operator.utils import linear_cg

    def system(n: int) -> tuple[Any, ...]:
        x = torch.rand(50 + n, 1)
        return (-((x - x.T) ** 2) * 20).exp() + 0.1 * torch.eye(50 + n), torch.randn(50 + n, 2)

    return lambda kernel, y: linear_cg(kernel.matmul, y, tolerance=1e-4, max_iter=100), system


# Geometry


@trial("geomloss")
def sinkhorn_divergence() -> Trial:
    from geomloss import SamplesLoss

    return SamplesLoss("sinkhorn", p=2, blur=0.05), lambda n: (torch.randn(40 + n, 3), torch.randn(50 + n, 3))


@trial("roma")
def interpolate_rotations() -> Trial:
    import roma

    def run(first: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        path = roma.rotvec_slerp(first, last, torch.linspace(0, 1, 10))
        return roma.rotmat_to_rotvec(roma.rotvec_to_rotmat(path))

    return run, lambda n: (torch.randn(8 + n, 3), torch.randn(8 + n, 3))


@trial("geoopt")
def hyperbolic_mean() -> Trial:
    import geoopt

    ball = geoopt.PoincareBall()

    def run(points: torch.Tensor) -> torch.Tensor:
        mean = torch.zeros_like(points[0])
        for _ in range(20):
            mean = ball.expmap(mean, ball.logmap(mean, points).mean(0) / 2)
        return mean

    return run, lambda n: (F.normalize(torch.randn(30 + n, 4)) * 0.6,)


def lead(make: Callable[[], Trial], tolerance: float, backend: str, calls: int) -> tuple[float, int]:
    """The lead and the number of captures. A result that is not eager's is an error."""
    sides = []
    for _ in range(2):  # Some keep state, so each side gets its own.
        torch.manual_seed(0)
        target, arguments = make()
        sides.append(target)
    sides[1] = anabranch.jit(sides[1], backend=backend)
    times: tuple[list[float], list[float]] = [], []
    for n in range(calls):
        results = []
        for side, spent in zip(sides, times, strict=True):
            torch.manual_seed(n)
            given = arguments(n)
            start = time.process_time()
            results.append(side(*given))
            spent.append(time.process_time() - start)
        torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    eager, compiled = (statistics.median(spent[-TIMED:]) for spent in times)
    return eager / compiled, sides[1].captures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(TRIALS)}")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--calls", type=int, default=WARM_UP + TIMED)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    anabranch.set_num_threads(1)
    refused = 0
    for name in options.names or TRIALS:
        package, make, tolerance = TRIALS[name]
        try:
            label = f"{package} {importlib.metadata.version(package)}"
            ratio, captures = lead(make, tolerance, options.backend, options.calls)
            print(f"{label:32} {name:24} {ratio:5.1f}x eager; captures: {captures}", flush=True)
        except importlib.metadata.PackageNotFoundError:
            print(f"{package:32} {name:24} not installed")
        except anabranch.Error as error:
            refused += 1
            print(f"{label:32} {name:24} refused: {str(error).splitlines()[0]}", flush=True)
    return int(refused > 0)


if __name__ == "__main__":
    raise SystemExit(main())
