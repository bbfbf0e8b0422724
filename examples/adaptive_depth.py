"""Trains a network that decides how long to think about each input, compiled and in eager PyTorch side by side.

The task is the parity of a few bits. The loop runs until every row has halted, so its length depends on the data and
changes as the weights do. This is adaptive computation time (Graves, 2016).
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn

import anabranch as ab

BITS, WIDTH, MAX_STEPS = 4, 32, 8


class AdaptiveDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.think = nn.Linear(BITS + WIDTH, WIDTH)
        self.halt = nn.Linear(WIDTH, 1)
        self.answer = nn.Linear(WIDTH, 1)
        nn.init.normal_(self.think.weight[:, :BITS])
        nn.init.constant_(self.halt.bias, -1.0)

    def forward(self, bits):
        state = torch.zeros(len(bits), WIDTH)
        mixed = torch.zeros_like(state)
        left = torch.ones(len(bits), 1)  # The share of each row's answer that is still to be given.
        cost = torch.zeros(())
        steps = 0
        while left.max() > 0.05 and steps < MAX_STEPS:
            state = self.think(torch.cat([bits, state], 1)).tanh()
            share = left * self.halt(state).sigmoid()
            mixed = mixed + share * state
            left = left - share
            cost = cost + left.mean()
            steps += 1
        return self.answer(mixed + left * state).squeeze(1), cost, steps


def train(model, updates):
    """Yields the loss, the accuracy and the depth of each update."""
    data = torch.Generator().manual_seed(0)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(updates):
        bits = torch.randint(2, (64, BITS), generator=data).float()
        parity = bits.sum(1) % 2
        logits, cost, steps = model(2 * bits - 1)
        loss = F.binary_cross_entropy_with_logits(logits, parity) + 0.03 * cost
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item(), ((logits > 0) == parity.bool()).float().mean().item(), steps


def compare(updates, backend="auto"):
    """For each update, what the compiled model and the eager one gave, from the same weights and data."""
    torch.manual_seed(0)
    eager = AdaptiveDepth()
    compiled = ab.jit(copy.deepcopy(eager), backend=backend)
    return zip(train(compiled, updates), train(eager, updates), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--backend", choices=["auto", "native", "torch"], default="auto")
    options = parser.parse_args()
    print("update      loss  eager's  accuracy  depth")
    for update, ((loss, accuracy, depth), (wanted, _, _)) in enumerate(compare(options.updates, options.backend), 1):
        if update == 1 or update % 25 == 0:
            print(f"{update:6}  {loss:8.5f} {wanted:8.5f}  {accuracy:8.0%}  {depth:5}")


if __name__ == "__main__":
    main()
