"""An early-exit classifier, written for one sample and run on a batch.

Each block has a head of its own, and a sample leaves at the first head that is sure. `ab.batch` runs every block on
just the samples that are still undecided.
"""

import torch
from torch import nn

import anabranch as ab


class EarlyExit(nn.Module):
    def __init__(self, width=32, depth=4, confidence=0.95):
        super().__init__()
        self.embed = nn.Linear(2, width)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.heads = nn.ModuleList(nn.Linear(width, 2) for _ in range(depth))
        self.confidence = confidence

    def forward(self, sample):
        """The logits of one sample, and how many blocks it took."""
        state, used = self.embed(sample), 0
        for block, head in zip(self.blocks, self.heads, strict=True):
            state, used = state + block(state), used + 1
            logits = head(state)
            if logits.softmax(-1).max() > self.confidence:
                break
        return logits, used

    def loss(self, samples, labels):
        """Trains all the heads."""
        state, total = self.embed(samples), 0
        for block, head in zip(self.blocks, self.heads, strict=True):
            state = state + block(state)
            total = total + nn.functional.cross_entropy(head(state), labels)
        return total


def points(count):
    """Points above and below a wave. Those near it are the hard ones."""
    samples = torch.randn(count, 2)
    return samples, (samples[:, 1] > torch.sin(3 * samples[:, 0])).long()


def main():
    torch.manual_seed(0)
    model = EarlyExit()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(300):
        optimiser.zero_grad()
        model.loss(*points(256)).backward()
        optimiser.step()

    classify = ab.batch(model)
    samples, labels = points(1000)
    with torch.no_grad():
        logits, used = classify(samples)
        one_by_one = [model(sample) for sample in samples]
    torch.testing.assert_close(logits, torch.stack([row for row, _ in one_by_one]), rtol=1e-3, atol=1e-3)
    assert used.tolist() == [count for _, count in one_by_one]

    print(f"accuracy: {(logits.argmax(1) == labels).float().mean():.1%}")
    for depth, count in enumerate(used.bincount().tolist()[1:], 1):
        print(f"left after block {depth}: {count} samples")


if __name__ == "__main__":
    main()
