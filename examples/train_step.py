"""Trains a classifier whose whole step is one compiled function: forward, backward, clipping and AdamW.

The network repeats a layer until its state settles, so its depth depends on the data. The same script runs in eager
PyTorch beside it, and both losses are printed.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import anabranch as ab

WIDTH, ARMS = 32, 3


class Settling(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.think, self.answer = nn.Linear(2, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, ARMS)

    def forward(self, points):
        drive = self.read(points)
        state = drive.tanh()
        for _ in range(12):
            state, previous = torch.tanh(drive + 0.5 * self.think(state)), state
            if (state - previous).abs().mean() < 0.01:
                break
        return self.answer(state)


def spirals(count):
    arms, radius = torch.randint(ARMS, (count,)), torch.rand(count)
    angle = 2 * torch.pi * arms / ARMS + 3 * radius
    return 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arms


def train(wrap, steps):
    torch.manual_seed(0)
    model = Settling()
    optimiser = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)

    @wrap
    def step(points, arms):
        optimiser.zero_grad()
        loss = F.cross_entropy(model(points), arms)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        return loss.item()

    losses = []
    for _ in range(steps):
        losses.append(step(*spirals(64)))
        schedule.step()
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    compiled, eager = train(ab.jit, steps), train(lambda step: step, steps)
    print(f"{'step':>6}{'compiled':>10}{'eager':>10}")
    for number in range(0, steps, max(steps // 10, 1)):
        print(f"{number:6}{compiled[number]:10.4f}{eager[number]:10.4f}")


if __name__ == "__main__":
    main()
