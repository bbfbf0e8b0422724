"""More programs of the benchmark's kinds. Run with `compare.py --workloads native_workloads.py`."""

import torch
from torch import Tensor, nn


class KMeans(nn.Module):
    def forward(self, points: Tensor, centres: Tensor) -> Tensor:
        for _ in range(50):
            nearest = ((points[:, None, :] - centres[None]) ** 2).sum(-1).argmin(1)
            member = (nearest[:, None] == torch.arange(centres.shape[0])).float()
            moved = member.T @ points / member.sum(0).clamp(min=1)[:, None]
            if (moved - centres).norm() < 1e-4:
                break
            centres = moved
        return centres

    def example(self):
        points = torch.randn(2000, 8)
        return points, points[:10].clone()


class SparseCoding(nn.Module):
    def forward(self, dictionary: Tensor, signal: Tensor) -> Tensor:
        code = torch.zeros(dictionary.shape[1])
        for _ in range(300):
            stepped = code - 0.1 * (dictionary.T @ (dictionary @ code - signal))
            shrunk = stepped.sign() * (stepped.abs() - 0.01).clamp(min=0)
            if (shrunk - code).abs().max() < 1e-6:
                break
            code = shrunk
        return code

    def example(self):
        return torch.randn(64, 256) / 8, torch.randn(64)


class EscapeTime(nn.Module):
    def forward(self, real: Tensor, imaginary: Tensor) -> Tensor:
        x, y, steps = torch.zeros_like(real), torch.zeros_like(real), torch.zeros_like(real)
        alive = torch.ones_like(real, dtype=torch.bool)
        for _ in range(50):
            a, b = x[alive], y[alive]
            x[alive] = a * a - b * b + real[alive]
            y[alive] = 2 * a * b + imaginary[alive]
            alive = alive & (x * x + y * y < 4)
            steps[alive] += 1
            if not alive.any():
                break
        return steps

    def example(self):
        return torch.linspace(-2, 1, 96)[:, None].repeat(1, 96), torch.linspace(-1, 1, 96).repeat(96, 1)


class EditDistance(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        table = torch.zeros(a.shape[0] + 1, b.shape[0] + 1)
        table[:, 0] = torch.arange(a.shape[0] + 1)
        table[0] = torch.arange(b.shape[0] + 1)
        for i in range(a.shape[0]):
            for j in range(b.shape[0]):
                change = table[i, j] + (0 if a[i] == b[j] else 1)
                table[i + 1, j + 1] = torch.minimum(torch.minimum(table[i, j + 1], table[i + 1, j]) + 1, change)
        return table[-1, -1]

    def example(self):
        return torch.randint(4, (60,)), torch.randint(4, (60,))


class Kepler(nn.Module):
    """Newton's method on each element, until that element has settled."""

    def forward(self, mean: Tensor, eccentricity: Tensor) -> Tensor:
        angle, moving = mean.clone(), torch.ones_like(mean, dtype=torch.bool)
        while moving.any():
            a, e = angle[moving], eccentricity[moving]
            step = (a - e * a.sin() - mean[moving]) / (1 - e * a.cos())
            angle[moving] = a - step
            moving[moving.clone()] = step.abs() > 1e-4
        return angle

    def example(self):
        return torch.rand(10_000) * 3, torch.rand(10_000) * 0.8


class TimeWarping(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        table = torch.full((a.shape[0] + 1, b.shape[0] + 1), float("inf"))
        table[0, 0] = 0.0
        for i in range(a.shape[0]):
            for j in range(b.shape[0]):
                best = torch.stack([table[i, j], table[i, j + 1], table[i + 1, j]]).min()
                table[i + 1, j + 1] = (a[i] - b[j]).abs().sum() + best
        return table[-1, -1]

    def example(self):
        return torch.randn(80, 4), torch.randn(80, 4)
