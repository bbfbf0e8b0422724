"""Programs of usual size from other fields, for `everyday.py --workloads varied_workloads.py`. The first five train."""

from random import randint

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class VolumeTraining(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(1, 16, 3, padding=1), nn.BatchNorm3d(16), nn.ReLU(), nn.MaxPool3d(2))
        self.middle = nn.Sequential(nn.Conv3d(16, 32, 3, padding=1), nn.InstanceNorm3d(32), nn.ReLU())
        self.up = nn.Sequential(nn.ConvTranspose3d(32, 16, 2, 2), nn.ReLU(), nn.Conv3d(16, 2, 1))

    def forward(self, scans: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.up(self.middle(self.down(scans))), labels)

    def example(self):
        depth = 2 * randint(10, 14)
        return torch.randn(2, 1, depth, 32, 32), torch.randint(2, (2, depth, 32, 32))


class GanTraining(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        ups = nn.ConvTranspose2d(64, 128, 4), nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.ConvTranspose2d(64, 32, 4, 2, 1)
        downs = nn.Conv2d(3, 32, 4, 2, 1), nn.Conv2d(32, 64, 4, 2, 1), nn.Conv2d(64, 128, 4, 2, 1)
        self.generator = nn.Sequential(*(m for up in ups for m in (up, nn.BatchNorm2d(up.out_channels), nn.ReLU())))
        self.colours = nn.Sequential(nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())
        self.critic = nn.Sequential(*(m for down in downs for m in (down, nn.LeakyReLU(0.2))), nn.Conv2d(128, 1, 4))

    def forward(self, noise: Tensor) -> Tensor:
        return F.softplus(-self.critic(self.colours(self.generator(noise)))).mean()

    def example(self):
        return (torch.randn(randint(28, 36), 64, 1, 1),)


class GraphTraining(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(64, 64) for _ in range(3)), nn.Linear(64, 7)

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
        scales = torch.ones(x.shape[0]).index_add(0, targets, torch.ones(targets.shape[0])).rsqrt()
        weights = (scales[sources] * scales[targets]).unsqueeze(1)
        for layer in self.layers:
            x = F.relu(torch.zeros_like(x).index_add(0, targets, layer(x)[sources] * weights))
        return F.cross_entropy(self.head(x), labels)

    def example(self):
        nodes = randint(2500, 3500)
        return torch.randn(nodes, 64), *torch.randint(nodes, (2, 8 * nodes)), torch.randint(7, (nodes,))


class CharacterTraining(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 64), nn.Linear(256, 100)
        self.lstm = nn.LSTM(64, 256, 2, batch_first=True)

    def forward(self, text: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.lstm(self.embed(text[:, :-1]))[0]).transpose(1, 2), text[:, 1:])

    def example(self):
        return (torch.randint(100, (16, randint(40, 60))),)


class DigitTraining(nn.Module):
    """A step of under a millisecond, much of which is the call itself."""

    trains = True

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(images), labels)

    def example(self):
        batch = randint(56, 72)
        return torch.randn(batch, 784), torch.randint(10, (batch,))


class AtariServing(nn.Module):
    def __init__(self):
        super().__init__()
        convs = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
        self.features = nn.Sequential(*(m for conv in convs for m in (conv, nn.ReLU())), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6))

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.features(frames / 255))

    def example(self):
        return (torch.randint(256, (randint(28, 36), 4, 84, 84), dtype=torch.uint8),)


class GaussianMixture(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        identity = torch.eye(x.shape[1])
        means, covariances, counts = x[:8], identity.repeat(8, 1, 1), torch.ones(8)
        for _ in range(8):
            factors = torch.linalg.cholesky(covariances)
            whitened = torch.linalg.solve_triangular(factors, (x - means[:, None]).mT, upper=False)
            offsets = counts.log() - factors.diagonal(dim1=1, dim2=2).log().sum(1)
            shares = (offsets[:, None] - whitened.square().sum(1) / 2).softmax(0)
            counts = shares.sum(1)
            means = shares @ x / counts[:, None]
            centred = x - means[:, None]
            covariances = (centred * shares[..., None]).mT @ centred / counts[:, None, None] + 0.1 * identity
        return means

    def example(self):
        return (torch.randn(randint(3000, 5000), 16),)


class Gravity(nn.Module):
    def forward(self, places: Tensor, speeds: Tensor, masses: Tensor) -> Tensor:
        for _ in range(10):
            gaps = places[None] - places[:, None]
            pulls = masses * ((gaps * gaps).sum(-1) + 0.1) ** -1.5
            speeds = speeds + 0.01 * (gaps * pulls[..., None]).sum(1)
            places = places + 0.01 * speeds
        return places

    def example(self):
        bodies = randint(400, 600)
        return torch.randn(bodies, 3), torch.randn(bodies, 3), torch.rand(bodies)


class Denoising(nn.Module):
    """Total variation, by updates of slices in place."""

    def forward(self, noisy: Tensor) -> Tensor:
        image, flow = noisy, torch.zeros(2, noisy.shape[0], noisy.shape[1])
        for _ in range(30):
            flow[0, :-1] += 0.25 * (image[1:] - image[:-1])
            flow[1, :, :-1] += 0.25 * (image[:, 1:] - image[:, :-1])
            flow = flow / ((flow * flow).sum(0).sqrt() / 0.2).clamp(min=1)
            image = noisy + flow[0] + flow[1]
            image[1:] -= flow[0, :-1]
            image[:, 1:] -= flow[1, :, :-1]
        return image

    def example(self):
        return (torch.rand(randint(280, 360), randint(280, 360)),)
