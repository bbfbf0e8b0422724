"""A training step of ResNet-18, and of distilgpt2 with its dropout: time and peak memory, against eager."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

import torch
from further_workloads import ResNet18Training

import anabranch as ab


class DistilGpt2Training(torch.nn.Module):
    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids).loss

    def example(self):
        return (torch.randint(50257, (2, 128)),)


MODELS = {"resnet18": ResNet18Training, "distilgpt2": DistilGpt2Training}


def measure(name: str, subject: str, steps: int) -> dict[str, float]:
    torch.manual_seed(0)
    module = MODELS[name]().train()
    run, times = ab.jit(module) if subject == "jit" else module, []
    for step in range(3 + steps):
        arguments, start = module.example(), time.perf_counter()
        module.zero_grad()
        loss = run(*arguments)
        loss.backward()
        times.append(time.perf_counter() - start)
        if step == 2:
            ab.wait_for_compilation()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"first": times[0], "warm": statistics.median(times[3:]), "peak": peak, "loss": loss.item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}; both by default")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in options.names:
        if options.child:
            return print(json.dumps(measure(name, options.child, options.steps)))
        command = [sys.executable, __file__, name, "--steps", str(options.steps), "--child"]
        eager, ours = (json.loads(subprocess.check_output([*command, s]).splitlines()[-1]) for s in ("eager", "jit"))
        assert abs(ours["loss"] - eager["loss"]) < 1e-3 * eager["loss"]
        print(f"{name}: {eager['warm'] / ours['warm']:.2f}x eager, {ours['warm'] * 1e3:.0f} ms a step,", end=" ")
        print(f"{ours['peak']:.0f} MB against {eager['peak']:.0f} MB; first step {ours['first']:.1f} s")


if __name__ == "__main__":
    main()
