"""A Kalman filter that tracks a point in a plane, and ships as C with no PyTorch and no LAPACK.

The filter keeps its estimate from call to call, passes over readings that are lost, and rejects wild ones. This script
exports it, builds it with `make`, and checks the C program against eager. Give it a folder to keep the C in.
"""

import ast
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import anabranch as ab


class Tracker(nn.Module):
    """The state is a position and a velocity. A reading is a position, with NaNs if it is lost."""

    def __init__(self, interval=0.1, noise=0.2):
        super().__init__()
        self.register_buffer("motion", torch.eye(4) + interval * torch.ones(2).diag(2))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("spread", torch.eye(4))
        self.noise = noise

    def forward(self, readings):
        """The position after each reading, and how many readings were used."""
        track, used = [], 0
        for reading in readings:
            self.mean = self.motion @ self.mean
            self.spread = self.motion @ self.spread @ self.motion.T + 1e-3 * torch.eye(4)
            factor = torch.linalg.cholesky(self.spread[:2, :2] + self.noise**2 * torch.eye(2))
            surprise = (reading - self.mean[:2])[:, None]
            if torch.linalg.solve_triangular(factor, surprise, upper=False).norm() < 4:  # False for a NaN.
                gain = torch.cholesky_solve(self.spread[:2], factor).T
                self.mean = self.mean + (gain @ surprise)[:, 0]
                self.spread = self.spread - gain @ self.spread[:2]
                used += 1
            track.append(self.mean[:2])
        return torch.stack(track), used


def main(folder):
    torch.manual_seed(0)
    truth = torch.arange(100.0)[:, None] * torch.tensor([0.05, -0.02])
    readings = truth + 0.2 * torch.randn(100, 2)
    readings[::9], readings[50] = torch.nan, 40.0

    tracker = Tracker()
    ab.capture(tracker, ab.Spec(("steps", 2), torch.float32)).to_c(folder)
    subprocess.run(["make", "-s", "-C", folder], check=True)
    command = [folder / "example", folder / "weights.bin", str(readings.tolist())]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    track, used = (ast.literal_eval(line.partition(" = ")[2]) for line in printed.splitlines())

    torch.testing.assert_close((torch.tensor(track), used), tracker(readings), rtol=1e-4, atol=1e-4)
    print(f"the C program used {used} of {len(readings)} readings, and agrees with eager")
    print(f"mean error of a reading: {(readings - truth).norm(dim=1).nanmean():.3f}")
    print(f"mean error of the track: {(torch.tensor(track) - truth).norm(dim=1).mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
