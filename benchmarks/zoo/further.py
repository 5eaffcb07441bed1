"""Yet more architectures for wider.py, with few layers and seeded random weights."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from assorted import PICTURE, Residual, exported, library, unit
from torch import nn
from zoo import TEXT_AXES, Cases, Recipe, from_torch

VOCABULARY = 4000


def encoder(name: str, shape: tuple[int, int], settings: dict, path: Path) -> Cases:
    def feeds(batch: int, length: int) -> dict[str, np.ndarray]:
        ids = np.random.default_rng(0).integers(5, VOCABULARY, (batch, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    torch.manual_seed(0)
    model = library(name, vocab_size=VOCABULARY, **settings)()
    call = lambda m, ids, mask: m(ids, attention_mask=mask)[0]  # noqa: E731
    from_torch(model, call, feeds(2, shape[1]), TEXT_AXES, ["y"], path, dynamo=False)
    return {"x".join(map(str, shape)): feeds(*shape)}


class LineReader(nn.Module):
    """Convolutions, then a bidirectional LSTM along a line of text, as in CRNN."""

    def __init__(self):
        super().__init__()
        steps = zip((1, 32, 64), (32, 64, 128), (2, 2, (8, 1)))
        pooled = (nn.Sequential(unit(a, b, 3), nn.MaxPool2d(pool)) for a, b, pool in steps)
        self.features = nn.Sequential(*pooled)
        self.context, self.letters = nn.LSTM(128, 256, 2, bidirectional=True), nn.Linear(512, 97)

    def forward(self, x):
        columns = self.features(x).squeeze(2).permute(2, 0, 1)
        return self.letters(self.context(columns)[0]).softmax(-1)


def video() -> nn.Module:
    def step(before: int, after: int, window: tuple, stride: int | tuple = 1) -> nn.Module:
        convolution = nn.Conv3d(before, after, window, stride, tuple(n // 2 for n in window))
        return nn.Sequential(convolution, nn.BatchNorm3d(after), nn.ReLU())

    return nn.Sequential(
        step(3, 24, (1, 7, 7), (1, 2, 2)),
        step(24, 48, (3, 1, 1)),
        nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)),
        Residual(step(48, 48, (3, 3, 3)), step(48, 48, (1, 3, 3))),
        step(48, 96, (3, 3, 3), 2),
        nn.AdaptiveAvgPool3d(1),
    )


def image_decoder() -> nn.Module:
    """Group norms and upsampling, as in a diffusion model's autoencoder."""

    def step(before: int, after: int) -> list[nn.Module]:
        return [nn.GroupNorm(16, before), nn.SiLU(), nn.Conv2d(before, after, 3, 1, 1)]

    layers = []
    for before, width in ((4, 128), (128, 64), (64, 32)):
        layers += [nn.Upsample(scale_factor=2)] if layers else []
        layers += [nn.Conv2d(before, width, 3, 1, 1)]
        layers += [Residual(*step(width, width), *step(width, width))]
    return nn.Sequential(*layers, *step(32, 3))


def with_head(name: str, head: str, **settings) -> nn.Module:
    return getattr(transformers, name + head)(getattr(transformers, f"{name}Config")(**settings))


SMALL = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
SMALL |= {"num_hidden_layers": 3}
SPECIAL = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
PHOTO, SHALLOW, SAMPLES = (1, 3, 224, 224), [1, 1, 2, 1], {1: "samples"}
MODELS = {
    "levit": (library("Levit", depths=[2, 2, 2]), PHOTO, {}),
    "poolformer": (library("PoolFormer", depths=SHALLOW), (1, 3, 224, 208), PICTURE),
    "cvt": (library("Cvt", depth=[1, 2, 3]), PHOTO, {}),
    "bit": (
        library("Bit", depths=SHALLOW, hidden_sizes=[128, 256, 512, 1024]),
        (1, 3, 192, 160),
        PICTURE,
    ),
    "focalnet": (
        library("FocalNet", depths=SHALLOW, embed_dim=64, hidden_sizes=[128, 256, 512, 512]),
        PHOTO,
        {},
    ),
    "swiftformer": (library("SwiftFormer"), PHOTO, {}),
    "pvt2": (library("PvtV2"), PHOTO, {}),
    "swin2sr": (
        partial(
            with_head,
            "Swin2SR",
            "ForImageSuperResolution",
            embed_dim=60,
            depths=[2, 2],
            num_heads=[6, 6],
        ),
        (1, 3, 64, 64),
        {},
    ),
    "glpn": (partial(with_head, "GLPN", "ForDepthEstimation"), (1, 3, 192, 256), {}),
    "convnext2": (
        library("ConvNextV2", hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 4, 2]),
        (2, 3, 160, 224),
        PICTURE,
    ),
    "sew": (library("SEW", **SMALL, apply_spec_augment=False), (1, 40003), SAMPLES),
    "encodec": (lambda: library("Encodec")().decoder, (1, 128, 75), {2: "frames"}),
    "hifigan": (
        partial(with_head, "SpeechT5HifiGan", "", upsample_initial_channel=128),
        (1, 61, 80),
        {1: "frames"},
    ),
    "line-reader": (LineReader, (4, 1, 32, 212), {3: "width"}),
    "video": (video, (1, 3, 8, 112, 112), {}),
    "image-decoder": (image_decoder, (1, 4, 33, 40), PICTURE),
}
ENCODERS = {
    "Albert": ((3, 57), SMALL),
    "MobileBert": ((1, 77), {"num_hidden_layers": 4}),
    "SqueezeBert": ((1, 77), SMALL | {"embedding_size": 256}),
    "ConvBert": ((2, 77), SMALL | {"embedding_size": 128}),
    "ModernBert": ((1, 700), SMALL | SPECIAL),
    "XLNet": ((2, 61), {"d_model": 256, "n_layer": 3, "n_head": 4, "d_inner": 1024}),
    "RoFormer": ((5, 33), SMALL),
}
RECIPES: dict[str, Recipe] = {name: partial(exported, *entry) for name, entry in MODELS.items()} | {
    name.lower(): partial(encoder, name, *entry) for name, entry in ENCODERS.items()
}
