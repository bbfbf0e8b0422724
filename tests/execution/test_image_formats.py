"""Eager picks the format of a convolution's result by the strides of its input, those of axes of size 1 included."""

import random

import pytest
import torch
import torch.nn.functional as F

import anabranch as ab

LAST = torch.channels_last
HEIGHT, WIDTH = 4, 5


def photo(count, channels):
    return torch.randn(HEIGHT, WIDTH, channels)


def photos(count, channels):
    return torch.randn(count, HEIGHT, WIDTH, channels)


def planes(count, channels):
    return torch.randn(count, channels, HEIGHT, WIDTH)


def tokens(count, channels):
    return torch.randn(count, HEIGHT * WIDTH, channels)


# An argument, and what makes a batch of images of it.
SOURCES = [
    (photo, lambda x: x.permute(2, 0, 1).unsqueeze(0)),
    (photo, lambda x: x[None].permute(0, 3, 1, 2)),
    (photo, lambda x: (x.permute(2, 0, 1) / 255)[None]),
    (photo, lambda x: torch.stack([x.permute(2, 0, 1)])),
    (lambda *sizes: photo(*sizes).permute(2, 0, 1)[None], lambda x: x),
    (lambda *sizes: photo(*sizes).permute(2, 0, 1), lambda x: x[None]),
    (lambda *sizes: photo(*sizes).numpy(), lambda x: torch.from_numpy(x[None]).permute(0, 3, 1, 2)),
    (lambda *sizes: torch.from_numpy(photo(*sizes).numpy()[None]).permute(0, 3, 1, 2), lambda x: x),
    (photos, lambda x: x.permute(0, 3, 1, 2)),
    (photos, lambda x: x.permute(0, 3, 1, 2)[:1]),
    (planes, lambda x: x.to(memory_format=LAST)),
    (planes, lambda x: x.contiguous(memory_format=LAST)),
    (tokens, lambda x: x.transpose(1, 2).reshape(len(x), -1, HEIGHT, WIDTH)),
    (tokens, lambda x: x.transpose(1, 2).unsqueeze(-1)),
]
STEPS = [
    lambda x: x / 255,
    lambda x: x.relu(),
    lambda x: x * x.sigmoid(),
    lambda x: x - x.mean((2, 3), keepdim=True),
    lambda x: x.double().float(),
    lambda x: x.clone().div_(2),
    lambda x: x.flip(-1),
    lambda x: (x > 0).float(),
    lambda x: torch.where(x > 0, x, 0.0),
    lambda x: x.contiguous(),
    lambda x: x[:, torch.arange(x.size(1))],
    lambda x: x.expand(2, -1, -1, -1) if len(x) == 1 else x,
    lambda x: torch.cat([x, x]),
    lambda x: F.pad(x, (1, 1, 1, 1)),
    lambda x: F.max_pool2d(x, 1),
    lambda x: x + torch.randn_like(x),
]


def agrees(function, arguments, backend="torch"):
    compiled = ab.jit(function, backend=backend)
    for args in arguments:
        found = []
        for run in (compiled, function):
            torch.manual_seed(0)
            found.append((run(*args), torch.rand(1)))
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(4 * len(SOURCES)))
def test_dropout_after_a_convolution_drops_eagers_elements(seed):
    make, first = SOURCES[seed % len(SOURCES)]
    steps = random.Random(seed).choices(STEPS, k=seed // len(SOURCES))

    def features(x, weight):
        x = first(x)
        for step in steps:
            x = step(x)
        return F.dropout(F.conv2d(x, weight, padding=1))

    sizes = [(2, 3), (1, 3), (2, 1), (1, 1)]
    agrees(features, [(make(count, channels), torch.rand(4, channels, 3, 3)) for count, channels in sizes])


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("batched", [lambda x: x.permute(2, 0, 1)[None], lambda x: x[None].permute(0, 3, 1, 2)])
def test_a_write_after_contiguous_reaches_what_it_reaches_in_eager(batched, backend):
    def lowered(image, weight):
        y = F.conv2d(batched(image).float() / 255, weight)
        y.contiguous().sub_(10)
        return y

    images = [torch.randint(256, (5, 6, channels), dtype=torch.uint8) for channels in (3, 3, 1)]
    agrees(lowered, [(image, torch.rand(4, image.size(2), 3, 3)) for image in images], backend)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_noise_like_a_transposed_batch_of_one(backend):
    agrees(lambda x: torch.randn_like(x.transpose(0, 1)), [(torch.ones(n, 6, 8),) for n in (2, 1, 2)], backend)


@pytest.mark.parametrize("equation", ["bihw,oi->bohw", "oi,bihw->bohw", "bihw,oi->bhwo"])
def test_dropout_after_an_einsum_of_a_batch_of_one(equation):
    def mixed(x, weight):
        return F.dropout(torch.einsum(equation, *((x, weight) if equation[0] == "b" else (weight, x))))

    agrees(mixed, [(planes(count, 3), torch.rand(2, 3)) for count in (2, 1)])


def with_residual(x):
    return x.flatten(2).transpose(1, 2).contiguous().transpose(1, 2).reshape(x.shape) + x


@pytest.mark.parametrize(
    "prepare",
    [
        with_residual,
        lambda x: torch.from_numpy(x[0].permute(1, 2, 0).contiguous().numpy()[None].copy()).permute(0, 3, 1, 2),
        lambda x: torch.from_numpy(x[0].permute(1, 2, 0).contiguous().numpy()[None].astype("f4")).permute(0, 3, 1, 2),
        lambda x: torch.from_numpy(x[:, 0].contiguous().numpy()[..., None]).permute(0, 3, 1, 2),
        lambda x: x[0].permute(1, 2, 0).contiguous().expand(len(x), -1, -1, -1).contiguous().permute(0, 3, 1, 2),
        lambda x: x[..., 0].transpose(1, 2).contiguous().transpose(1, 2).reshape(len(x), -1, HEIGHT, 1),
    ],
)
def test_other_ways_to_an_image(prepare):
    def features(x, weight):
        x = prepare(x)
        return F.dropout(F.conv2d(x, weight[:, : x.size(1)].contiguous(), padding=1))

    agrees(features, [(planes(count, 3), torch.rand(4, 3, 3, 3)) for count in (2, 1)])


def test_the_parts_of_a_spectrum_lie_like_it():
    def dropped(x):
        spectrum = torch.stft(x, 16, 4, window=torch.ones(16), return_complex=True)
        return F.dropout(torch.view_as_real(spectrum)), F.dropout(spectrum.real), torch.rand_like(spectrum.angle())

    agrees(dropped, [(torch.randn(2, 64),)])


def test_a_batch_of_one_needs_no_code_of_its_own(monkeypatch):
    compiled, weight = ab.jit(lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w), backend="torch"), torch.rand(4, 3, 3, 3)
    compiled(photos(2, 3), weight)
    monkeypatch.setattr("anabranch.execution.executable.variant_module", None)
    assert compiled(photos(1, 3), weight).stride() == (24, 1, 12, 4)


def test_nor_does_it_where_another_input_has_a_variant(monkeypatch):
    def masked(x, w, mask):
        return F.conv2d(x.permute(0, 3, 1, 2) * mask, w)

    compiled, rest = ab.jit(masked, backend="torch"), (torch.rand(4, 3, 3, 3), torch.rand(3, 1, 1))
    compiled(photos(2, 3), *rest)
    monkeypatch.setattr("anabranch.execution.executable.variant_module", None)
    got, want = compiled(x := photos(1, 3), *rest), masked(x, *rest)
    torch.testing.assert_close(got, want, check_stride=True)


VOLUMES = {
    "plain": lambda: torch.nn.Conv3d(2, 4, 3, padding=1),
    "pointwise": lambda: torch.nn.Conv3d(2, 4, 1),
    "strided": lambda: torch.nn.Conv3d(2, 4, 1, stride=2),
    "grouped": lambda: torch.nn.Conv3d(2, 4, 3, groups=2),
    "wide": lambda: torch.nn.Conv3d(2, 4, (1, 4, 4)),
    "transposed": lambda: torch.nn.ConvTranspose3d(2, 4, 2, stride=2),
    "double": lambda: torch.nn.Conv3d(2, 4, 3).double(),
    "bfloat16": lambda: torch.nn.Conv3d(2, 4, 3).bfloat16(),
}


@pytest.mark.parametrize("kind", VOLUMES)
def test_a_volume_stays_channels_last_only_with_the_kernel_that_keeps_it(kind):
    layer = VOLUMES[kind]()

    def encode(video):
        return F.dropout(layer(video.movedim(-1, -4)), 0.5)

    compiled = ab.jit(encode, backend="torch")
    for shape in [(1, 4, 5, 6), (2, 4, 5, 6), (16, 4, 5, 6), (1, 110, 100, 5), (4, 5, 6)]:
        video, results = torch.randn(*shape, 2, dtype=layer.weight.dtype), []
        for function in (encode, compiled):
            torch.manual_seed(0)
            results.append(function(video))
        assert results[1].stride()[-4:] == results[0].stride()[-4:], shape
        torch.testing.assert_close(*results, atol=0.05, rtol=0.05)
