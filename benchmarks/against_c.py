"""Our time over that of the hand-written C, the two taking turns so that a slow spell of the machine falls on both."""

from pathlib import Path

import torch
from compare import c_by_hand, load_workloads, ours
from threads import medians

HERE = Path(__file__).parent


@torch.no_grad()
def main():
    written = (HERE / "by_hand.c").read_text()
    for file in ("workloads.py", "native_workloads.py"):
        for name, kind in load_workloads(HERE / file).items():
            if f"void {name}(" in written:
                torch.manual_seed(0)
                module = kind().eval()
                arguments = module.example()
                calls = [subject(module, arguments) for subject in (ours, c_by_hand)]
                for call in calls * 6:
                    torch.testing.assert_close(call(), module(*arguments), rtol=2e-3, atol=2e-3)
                mine, theirs = medians(calls, seconds=0.02, rounds=40)
                print(f"{name:20} {mine * 1e6:8.1f} us {theirs * 1e6:8.1f} us in C {mine / theirs:6.2f}", flush=True)


if __name__ == "__main__":
    main()
