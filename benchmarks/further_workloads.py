"""More programs of usual size, for `everyday.py --workloads further_workloads.py`. The first six train."""

from random import randint

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int):
        super().__init__()
        self.body = nn.Sequential(*conv_norm(inputs, outputs, 3, stride), nn.ReLU(), *conv_norm(outputs, outputs, 3))
        self.shortcut = nn.Sequential(*conv_norm(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class ResNet18Training(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem = nn.Sequential(*conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(*(Residual(a, b, b // a) for a, b in zip(widths, widths[1:], strict=False)))
        self.head = nn.Linear(512, 1000)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)

    def example(self):
        return torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))


class Inverted(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int):
        super().__init__()
        wide, self.adds = 4 * inputs, stride == 1 and inputs == outputs
        depthwise = conv_norm(wide, wide, 3, stride, wide)
        self.body = nn.Sequential(
            *conv_norm(inputs, wide, 1), nn.SiLU(), *depthwise, nn.SiLU(), *conv_norm(wide, outputs, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.adds else self.body(x)


def mobile_net() -> nn.Module:
    blocks = Inverted(16, 24, 2), Inverted(24, 24, 1), Inverted(24, 48, 2), Inverted(48, 48, 1), Inverted(48, 96, 2)
    return nn.Sequential(*conv_norm(3, 16, 3, 2), nn.SiLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class MobileNetTraining(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        self.features, self.head = mobile_net(), nn.Linear(96, 10)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.features(images)), labels)

    def example(self):
        batch = randint(14, 18)
        return torch.randn(batch, 3, 64, 64), torch.randint(10, (batch,))


class UNetTraining(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(4, b), nn.GELU())
            for a, b in ((3, 32), (32, 64), (64, 32))
        )
        self.up, self.out = nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.Conv2d(32, 3, 1)

    def forward(self, noisy: Tensor, clean: Tensor) -> Tensor:
        fine = self.first(noisy)
        coarse = self.up(self.middle(F.avg_pool2d(fine, 2)))
        return F.mse_loss(self.out(self.last(torch.cat([fine, coarse], 1))), clean)

    def example(self):
        clean = torch.rand(8, 3, 2 * randint(20, 26), 2 * randint(20, 26))
        return clean + 0.1 * torch.randn_like(clean), clean


class DecoderBlock(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attend(x).view(x.shape[0], x.shape[1], 3, 4, -1).permute(2, 0, 3, 1, 4).unbind(0)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class LanguageModelTraining(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(2000, 192), nn.Embedding(256, 192)
        self.blocks = nn.Sequential(*(DecoderBlock(192) for _ in range(3)), nn.LayerNorm(192), nn.Linear(192, 2000))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids[:, :-1]) + self.places(torch.arange(ids.shape[1] - 1))
        return F.cross_entropy(self.blocks(x).flatten(0, 1), ids[:, 1:].flatten())

    def example(self):
        return (torch.randint(2000, (4, randint(100, 160))),)


class TaggerTraining(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, 96), nn.Linear(256, 20)
        self.lstm = nn.LSTM(96, 128, batch_first=True, bidirectional=True)

    def forward(self, words: Tensor, tags: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.lstm(self.embed(words))[0]).flatten(0, 1), tags.flatten())

    def example(self):
        length = randint(30, 50)
        return torch.randint(5000, (32, length)), torch.randint(20, (32, length))


class TabularTraining(nn.Module):
    trains = True

    def __init__(self):
        super().__init__()
        layers = (m for width in (100, 256, 256) for m in (nn.Linear(width, 256), nn.BatchNorm1d(256), nn.ReLU()))
        self.layers = nn.Sequential(*layers, nn.Linear(256, 1))

    def forward(self, rows: Tensor, wanted: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.layers(rows).squeeze(1), wanted)

    def example(self):
        count = randint(400, 600)
        return torch.randn(count, 100), torch.rand(count).round()


class SentenceTraining(nn.Module):
    """Convolutions over whole word vectors, and a maximum over the whole sentence."""

    trains = True

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10_000, 100), nn.Linear(192, 2)
        self.convs = nn.ModuleList(nn.Conv2d(1, 64, (words, 100)) for words in (3, 4, 5))

    def forward(self, words: Tensor, labels: Tensor) -> Tensor:
        x, found = self.embed(words).unsqueeze(1), []
        for conv in self.convs:
            features = conv(x).relu().squeeze(3)
            found.append(F.max_pool1d(features, features.size(2)).squeeze(2))
        return F.cross_entropy(self.head(torch.cat(found, 1)), labels)

    def example(self):
        return torch.randint(10_000, (32, randint(40, 60))), torch.randint(2, (32,))


class DepthTraining(nn.Module):
    """A decoder with reflected borders, ELU and bilinear upsampling."""

    trains = True

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(a, b, 3, padding=1, padding_mode="reflect") for a, b in ((64, 32), (32, 16))
        )
        self.out = nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, x: Tensor, depths: Tensor) -> Tensor:
        for conv in self.convs:
            x = F.interpolate(F.elu(conv(x)), scale_factor=2.0, mode="bilinear")
        return F.mse_loss(F.softplus(self.out(x)), depths)

    def example(self):
        height, width = randint(16, 24), randint(24, 32)
        return torch.randn(8, 64, height, width), torch.rand(8, 1, 4 * height, 4 * width)


class MobileNetServing(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = mobile_net()

    def forward(self, images: Tensor) -> Tensor:
        return self.features(images)

    def example(self):
        return (torch.randn(2, 3, randint(200, 240), randint(200, 240)),)


class VocoderServing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(80, 128, 7, padding=3), nn.Conv1d(32, 1, 7, padding=3)
        self.ups = nn.ModuleList(nn.ConvTranspose1d(2 * width, width, 8, 4, 2) for width in (64, 32))
        self.convs = nn.ModuleList(nn.Conv1d(width, width, 3, dilation=3, padding=3) for width in (64, 32))

    def forward(self, spectrum: Tensor) -> Tensor:
        x = self.first(spectrum)
        for up, conv in zip(self.ups, self.convs):  # noqa: B905 (TorchScript takes no `strict`)
            x = up(F.leaky_relu(x, 0.1))
            x = x + conv(F.leaky_relu(x, 0.1))
        return torch.tanh(self.last(x))

    def example(self):
        return (torch.randn(2, 80, randint(300, 500)),)


class SpeechServing(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(40, 128, 5, 2, 2)
        self.gru, self.head = nn.GRU(128, 192, 2, batch_first=True), nn.Linear(192, 32)

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.gru(F.gelu(self.front(frames)).transpose(1, 2))[0]).log_softmax(-1)

    def example(self):
        return (torch.randn(randint(6, 10), 40, randint(150, 250)),)


class Retrieval(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("index", F.normalize(torch.randn(20000, 128), dim=1))
        self.project = nn.Linear(384, 128)

    def forward(self, queries: Tensor) -> Tensor:
        scores, places = (F.normalize(self.project(queries), dim=1) @ self.index.t()).topk(10)
        return (scores.softmax(1).unsqueeze(2) * self.index[places]).sum(1)

    def example(self):
        return (torch.randn(randint(40, 80), 384),)
