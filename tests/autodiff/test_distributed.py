"""Two DistributedDataParallel ranks that take different branches, on the loopback interface. Each runs this file."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import anabranch as ab


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.shared = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, depth: int):
        x = self.up(x) if x.sum() > 0 else self.down(x)
        for _ in range(depth):
            x = self.shared(x).tanh()
        return x.square().mean()


def train(wrap, ranks):
    torch.manual_seed(0)
    model, batches = Routed(), torch.rand(4, 2, 5, 3) * torch.tensor([1.0, -1.0]).view(2, 1, 1)
    wrapped, optimiser = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, batch in enumerate(batches):
        optimiser.zero_grad()
        (sum(wrapped(batch[(rank + step) % 2], 3 * rank) for rank in ranks) / len(ranks)).backward()
        optimiser.step()
    return model.state_dict()


def work(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=200))

    def weights(find_unused):
        def wrap(model):
            compiled = ab.jit(model, backend="native")
            return nn.parallel.DistributedDataParallel(compiled, find_unused_parameters=find_unused)

        return train(wrap, [rank])

    torch.save([weights(False), weights(True)], folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_get_the_weights_of_one_process(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    wanted = train(lambda model: model, [0, 1])
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), [wanted, wanted])


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
