"""Further architectures for wider.py, at their usual sizes and with seeded random weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.nn import functional
from zoo import TEXT_AXES, Cases, Recipe, from_torch, normal, text


def exported(make: Callable[[], nn.Module], shape: tuple, axes: dict, path: Path) -> Cases:
    torch.manual_seed(0)
    model, feeds = make(), {"x": normal(*shape)}
    with torch.no_grad():  # Without real statistics, the signal dies away layer by layer.
        for norm in (m for m in model.modules() if hasattr(m, "running_mean")):
            norm.momentum = 1.0
        model(torch.randn(2, *shape[1:]))
    call = lambda m, x: y if isinstance(y := m(x), torch.Tensor) else y[0]  # noqa: E731
    from_torch(model, call, feeds, {"x": {0: "batch"} | axes}, ["y"], path, dynamo=False)
    return {"x".join(map(str, shape)): feeds}


def library(name: str, **settings) -> Callable[[], nn.Module]:
    config = getattr(transformers, f"{name}Config")(**settings)
    return partial(transformers.AutoModel.from_config, config)


def encoder(name: str, path: Path) -> Cases:
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
    model = library(
        name, num_hidden_layers=4, **sizes, **(relative if name == "DebertaV2" else {})
    )()
    feeds = partial(text, "google-bert/bert-base-uncased")
    call = lambda m, ids, mask: m(ids, attention_mask=mask)[0]  # noqa: E731
    from_torch(model, call, feeds(2, 9), TEXT_AXES, ["y"], path, dynamo=False)
    return {"2x93": feeds(2, 93)}


def unit(before: int, after: int, side: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, side, stride, side // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.SiLU())


class Joined(nn.Module):
    """Each step is given what came before, and all the results are concatenated."""

    def __init__(self, parts: int, *steps: nn.Module):
        super().__init__()
        self.parts, self.steps = parts, nn.ModuleList(steps)

    def forward(self, x):
        results = list(x.chunk(self.parts, 1))
        for step in self.steps:
            results.append(step(results[-1]))
        return torch.cat(results, 1)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def detector() -> nn.Module:
    """The backbone of a small YOLO."""
    layers = [unit(3, 16, 3, 2)]
    for width in (32, 64, 128, 256):
        half = width // 2
        split = Joined(2, Residual(unit(half, half, 3), unit(half, half, 3)))
        layers += [unit(half, width, 3, 2), unit(width, width), split, unit(3 * half, width)]
    pools = Joined(1, *(nn.MaxPool2d(5, 1, 2) for _ in range(3)))
    return nn.Sequential(*layers, unit(256, 128), pools, unit(512, 84), nn.Upsample(scale_factor=2))


class Dense(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


def densenet() -> nn.Module:
    def step(before: int, after: int, side: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(before), nn.ReLU(), nn.Conv2d(before, after, side, 1, side // 2)]

    layers, width = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for count in (6, 12, 16):
        for _ in range(count):
            layers.append(Dense(*step(width, 128, 1), *step(128, 32, 3)))
            width += 32
        layers += [*step(width, width // 2, 1), nn.AvgPool2d(2)]
        width //= 2
    return nn.Sequential(*layers)


class Shuffle(nn.Sequential):
    def forward(self, x):
        kept, changed = x.chunk(2, 1)
        joined = torch.cat([kept, super().forward(changed)], 1)
        return joined.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def shufflenet() -> nn.Module:
    layers, before = [unit(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)], 24
    for half, count in ((58, 3), (116, 7), (232, 3)):
        layers += [unit(before, before, 3, 2, before), unit(before, before := 2 * half)]
        for _ in range(count):
            layers.append(Shuffle(unit(half, half), unit(half, half, 3, 1, half), unit(half, half)))
    return nn.Sequential(*layers)


def stylist() -> nn.Module:
    def step(before: int, after: int, side: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(before, after, side, stride, side // 2, padding_mode="reflect")
        return nn.Sequential(convolution, nn.InstanceNorm2d(after, affine=True), nn.ReLU())

    middle = (Residual(step(64, 64, 3), step(64, 64, 3)) for _ in range(3))
    up = step(64, 128, 3), nn.PixelShuffle(2), nn.Upsample(scale_factor=2), step(32, 16, 3)
    down = step(3, 16, 9), step(16, 32, 3, 2), step(32, 64, 3, 2)
    return nn.Sequential(*down, *middle, *up, nn.Conv2d(16, 3, 9, padding=4))


def separator() -> nn.Module:
    """Dilated depthwise convolutions over audio, as in Conv-TasNet."""
    blocks = (
        Residual(
            nn.Conv1d(64, 192, 1), nn.PReLU(), nn.GroupNorm(1, 192),
            nn.Conv1d(192, 192, 3, padding=2**i, dilation=2**i, groups=192), nn.PReLU(),
            nn.GroupNorm(1, 192), nn.Conv1d(192, 64, 1),
        )
        for i in range(7)
    )  # fmt: skip
    return nn.Sequential(nn.Conv1d(1, 64, 16, 8), *blocks, nn.ConvTranspose1d(64, 1, 16, 8))


class LogMel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("filters", torch.rand(80, 201))

    def forward(self, x):
        x = functional.pad(x[:, 1:] - 0.97 * x[:, :-1], (1, 0))
        spectrum = torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=False)
        mel = (self.filters @ spectrum.square().sum(-1)).clamp(1e-10).log()
        return (mel - mel.mean(-1, keepdim=True)) / mel.std(-1, keepdim=True)


PICTURE = {2: "height", 3: "width"}
CONFORMER = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
CONFORMER |= {"num_hidden_layers": 4, "conv_dim": [64] * 7, "apply_spec_augment": False}
EFFICIENT = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
MODELS = {
    "convnext": (library("ConvNext", depths=[2, 2, 4, 2]), (1, 3, 224, 192), PICTURE),
    "swin": (library("Swin", depths=[2, 2, 2, 2]), (1, 3, 224, 224), {}),
    "efficientnet": (library("EfficientNet", **EFFICIENT), (1, 3, 224, 224), {}),
    "mobilenet2": (library("MobileNetV2", tf_padding=False), (1, 3, 224, 224), {}),
    "mobilevit": (library("MobileViT"), (1, 3, 256, 256), {}),
    "regnet": (
        library("RegNet", depths=[1, 2, 3, 1], groups_width=8, hidden_sizes=[48, 104, 208, 440]),
        (1, 3, 201, 233),
        PICTURE,
    ),
    "segformer": (library("Segformer"), (1, 3, 320, 352), PICTURE),
    "conformer": (library("Wav2Vec2Conformer", **CONFORMER), (1, 59001), {1: "samples"}),
    "detector": (detector, (1, 3, 384, 640), PICTURE),
    "densenet": (densenet, (1, 3, 224, 224), {}),
    "shufflenet": (shufflenet, (1, 3, 224, 224), {}),
    "stylist": (stylist, (1, 3, 188, 252), PICTURE),
    "separator": (separator, (1, 1, 16008), {2: "samples"}),
    "log-mel": (LogMel, (1, 117001), {1: "samples"}),
}
RECIPES: dict[str, Recipe] = {name: partial(exported, *entry) for name, entry in MODELS.items()} | {
    "mpnet": partial(encoder, "MPNet"),
    "deberta": partial(encoder, "DebertaV2"),
}
