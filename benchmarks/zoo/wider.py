"""More model families, as each of PyTorch's two exporters writes them, and in fp16 and QDQ form.

    benchmarks/zoo/build --wider              # all of them
    benchmarks/zoo/build --wider t5-dynamo    # some

They land in $ONNX_ZOO (default ~/.cache/onnx-zoo-wider), laid out as zoo.py's are. Every case has
sizes that differ from the export's. The small torch.nn models have seeded random weights.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import assorted
import further
import numpy as np
import tabular
import torch
import transformers
import zoo
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from zoo import TEXT_AXES, Cases, Feeds, Recipe, from_torch, normal, text, tokens

IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}


def export(
    model, call, feeds: Callable[..., Feeds], sizes: list[tuple], axes: dict, outputs: list[str],
    path: Path, dynamo: bool,
) -> Cases:  # fmt: skip
    """Export at the first of the sizes. The others are the cases."""
    cases = {"x".join(map(str, size)): feeds(*size) for size in sizes[1:]}
    from_torch(model, call, feeds(*sizes[0]), axes, outputs, path, dynamo=dynamo)
    return cases


def t5(path: Path, dynamo: bool) -> Cases:
    repo = "google-t5/t5-small"
    # The current exporter fails on T5's default attention.
    attention = "eager" if dynamo else None
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(repo, attn_implementation=attention)

    def feeds(batch: int, length: int, target: int) -> Feeds:
        return text(repo, batch, length) | {"targets": tokens(repo, batch, 40)[:, :target].copy()}

    def call(m, ids, mask, targets):
        return m(ids, mask, decoder_input_ids=targets, use_cache=False).logits

    axes = TEXT_AXES | {"targets": {0: "batch", 1: "target"}}
    sizes = [(2, 9, 5), (1, 67, 1), (3, 141, 19)]
    return export(model, call, feeds, sizes, axes, ["logits"], path, dynamo)


def whisper_decoder(path: Path, dynamo: bool) -> Cases:
    repo = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(repo)

    def feeds(batch: int, length: int, frames: int) -> Feeds:
        return {"input_ids": tokens(repo, batch, length), "audio": normal(batch, frames, 384)}

    def call(m, ids, audio):
        mask = torch.ones_like(ids)  # Without one, the TorchScript exporter meets aten::diff.
        out = m.model.decoder(ids, mask, encoder_hidden_states=audio, use_cache=False)
        return m.proj_out(out.last_hidden_state)

    axes = {"input_ids": {0: "batch", 1: "length"}, "audio": {0: "batch", 1: "frames"}}
    sizes = [(2, 6, 20), (1, 37, 1500), (3, 5, 333)]
    return export(model, call, feeds, sizes, axes, ["logits"], path, dynamo)


def whisper_cached(path: Path, dynamo: bool) -> Cases:
    """Whisper's decoder, with its own and the audio's keys and values as inputs."""
    repo = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(repo)
    slots = [f"{i}.{kind}" for i in range(4) for kind in ("key", "value")]

    def feeds(batch: int, new: int, past: int, frames: int) -> Feeds:
        return (
            {"input_ids": tokens(repo, batch, 12)[:, 3 : 3 + new].copy()}
            | {f"own.{s}": normal(batch, 6, past, 64) for s in slots}
            | {f"audio.{s}": normal(batch, 6, frames, 64) for s in slots}
        )

    def call(m, ids, *kept):
        pairs = list(zip(kept[::2], kept[1::2], strict=True))
        own, heard = transformers.DynamicCache(pairs[:4]), transformers.DynamicCache(pairs[4:])
        audio = kept[-1].transpose(1, 2).flatten(2)  # Only its presence matters.
        cache = transformers.EncoderDecoderCache(own, heard)
        out = m.model.decoder(ids, encoder_hidden_states=audio, past_key_values=cache)
        return m.proj_out(out.last_hidden_state), *(
            t for x in own.layers for t in (x.keys, x.values)
        )

    axes = {"input_ids": {0: "batch", 1: "length"}}
    axes |= {f"own.{s}": {0: "batch", 2: "past"} for s in slots}
    axes |= {f"audio.{s}": {0: "batch", 2: "frames"} for s in slots}
    outputs = ["logits", *(f"present.{s}" for s in slots)]
    sizes = [(2, 3, 5, 20), (1, 1, 61, 1500), (3, 2, 7, 333)]
    return export(model, call, feeds, sizes, axes, outputs, path, dynamo)


def gpt2(path: Path, dynamo: bool) -> Cases:
    repo = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(repo)
    call = lambda m, ids, mask: m(ids, attention_mask=mask, use_cache=False).logits  # noqa: E731
    sizes = [(2, 9), (1, 67), (3, 21)]
    return export(model, call, partial(text, repo), sizes, TEXT_AXES, ["logits"], path, dynamo)


def pictures(batch: int, height: int, width: int) -> Feeds:
    return {"pixels": normal(batch, 3, height, width)}


def vision(model, call, sizes: list[tuple], outputs: list[str], path: Path, dynamo: bool) -> Cases:
    return export(model, call, pictures, sizes, {"pixels": IMAGE_AXES}, outputs, path, dynamo)


def timm_name(name: str) -> str:
    """What timm calls a tensor of transformers' ResNet."""
    *place, kind, tensor = name.split(".")
    layer = {"convolution": "conv", "normalization": "bn"}[kind]
    match place:
        case ["encoder", "stages", stage, "layers", block, "layer", step]:
            return f"layer{int(stage) + 1}.{block}.{layer}{int(step) + 1}.{tensor}"
        case ["encoder", "stages", stage, "layers", block, "shortcut"]:
            return f"layer{int(stage) + 1}.{block}.downsample.{int(layer == 'bn')}.{tensor}"
    return f"{layer}1.{tensor}"


def detr(path: Path, dynamo: bool) -> Cases:
    """The checkpoint's backbone is timm's. Its weights go into transformers' own ResNet-50."""
    repo = "facebook/detr-resnet-50"
    config = transformers.DetrConfig.from_pretrained(repo)
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection.from_pretrained(repo, config=config)
    stored = load_file(hf_hub_download(repo, "model.safetensors"))
    backbone = model.model.backbone.model
    prefix = "model.backbone.conv_encoder.model."
    backbone.load_state_dict({k: stored[prefix + timm_name(k)] for k in backbone.state_dict()})
    call = lambda m, pixels: m(pixels).to_tuple()[:2]  # noqa: E731
    sizes = [(2, 128, 160), (1, 427, 641), (3, 97, 75)]
    return vision(model, call, sizes, ["logits", "boxes"], path, dynamo)


def dinov2(path: Path, dynamo: bool) -> Cases:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    call = lambda m, pixels: m(pixels).last_hidden_state  # noqa: E731
    sizes = [(2, 56, 84), (1, 238, 182), (3, 45, 101)]
    return vision(model, call, sizes, ["hidden"], path, dynamo)


def wav2vec2(path: Path, dynamo: bool) -> Cases:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    feeds = lambda batch, samples: {"audio": normal(batch, samples)}  # noqa: E731
    axes = {"audio": {0: "batch", 1: "samples"}}
    sizes = [(2, 4000), (1, 48017), (3, 7001)]
    return export(model, lambda m, x: m(x).logits, feeds, sizes, axes, ["logits"], path, dynamo)


def recurrent(path: Path, dynamo: bool) -> Cases:
    torch.manual_seed(0)
    model = nn.ModuleList([
        nn.LSTM(40, 128, 2, batch_first=True, bidirectional=True),
        nn.GRU(256, 96, batch_first=True),
        nn.Linear(96, 29),
    ])  # fmt: skip
    feeds = lambda batch, length: {"frames": normal(batch, length, 40)}  # noqa: E731
    call = lambda m, x: m[2](m[1](m[0](x)[0])[0]).log_softmax(-1)  # noqa: E731
    axes = {"frames": {0: "batch", 1: "length"}}
    sizes = [(2, 6), (1, 201), (5, 33)]
    if dynamo:  # It writes the example's length into the graph, whatever the axes say.
        sizes, axes = [(2, 7), (1, 7), (5, 7)], {"frames": {0: "batch"}}
    return export(model, call, feeds, sizes, axes, ["scores"], path, dynamo)


class InvertedResidual(nn.Module):
    """MobileNetV3's block: expand, filter depthwise, squeeze and excite, project."""

    def __init__(self, before: int, after: int, side: int, stride: int):
        super().__init__()
        wide = before * 4
        self.filter = nn.Sequential(
            nn.Conv2d(before, wide, 1), nn.BatchNorm2d(wide), nn.ReLU6(),
            nn.Conv2d(wide, wide, side, stride, side // 2, groups=wide), nn.BatchNorm2d(wide),
            nn.Hardswish(),
        )  # fmt: skip
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, before, 1), nn.ReLU(),
            nn.Conv2d(before, wide, 1), nn.Hardsigmoid(),
        )  # fmt: skip
        self.project = nn.Sequential(nn.Conv2d(wide, after, 1), nn.BatchNorm2d(after))
        self.skips = before == after and stride == 1

    def forward(self, x):
        y = self.filter(x)
        y = self.project(y * self.gate(y))
        return x + y if self.skips else y


def mobilenet(path: Path, dynamo: bool) -> Cases:
    torch.manual_seed(0)
    blocks = [(16, 24, 3, 2), (24, 24, 3, 1), (24, 40, 5, 2), (40, 40, 5, 1), (40, 96, 3, 2)]
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1), nn.Hardswish(), *(InvertedResidual(*b) for b in blocks),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 100),
    )  # fmt: skip
    with torch.no_grad():  # Without real statistics, the signal dies away layer by layer.
        for _ in range(40):
            model(torch.randn(4, 3, 64, 64))
    sizes = [(2, 64, 96), (1, 225, 223), (3, 97, 51)]
    return vision(model, lambda m, x: m(x), sizes, ["logits"], path, dynamo)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before: int, after: int) -> nn.Module:
            convolution = nn.Conv2d(before, after, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(8, after), nn.SiLU())

        self.down = nn.ModuleList([block(3, 32), block(32, 64), block(64, 128)])
        self.up = nn.ModuleList([block(192, 64), block(96, 32)])
        self.head = nn.ConvTranspose2d(32, 4, 2, 2)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block, skip, mode in zip(self.up, skips[::-1], ("nearest", "bilinear"), strict=True):
            x = nn.functional.interpolate(x, skip.shape[2:], mode=mode)
            x = block(torch.cat([x, skip], 1))
        return self.head(x)


def unet(path: Path, dynamo: bool) -> Cases:
    torch.manual_seed(0)
    sizes = [(2, 32, 48), (1, 129, 127), (3, 37, 50)]
    return vision(UNet(), lambda m, x: m(x), sizes, ["mask"], path, dynamo)


def derived(source: str, convert: Callable[[Path, Path, Cases], None], path: Path) -> Cases:
    folder = zoo.build(source, RECIPES[source])
    cases = {case.stem: dict(np.load(case)) for case in sorted(folder.glob("*.npz"))}
    convert(folder / "model.onnx", path, cases)
    return cases


def to_fp16(source: Path, path: Path, cases: Cases) -> None:
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))


def to_q4(source: Path, path: Path, cases: Cases) -> None:
    """4-bit weights at the quantiser's default accuracy, which keeps activations in float32."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def to_qdq(source: Path, path: Path, cases: Cases, **options) -> None:
    """Static quantisation, calibrated on the cases themselves."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(cases.values())

        def get_next(self):
            return next(self.remaining, None)

    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder) / "model.onnx"
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, path, Reader(), **options)


def resnet18(path: Path) -> Cases:
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=100
    )
    model = transformers.ResNetForImageClassification(config)
    sizes = [(2, 64, 96), (1, 225, 223), (3, 97, 51)]
    return vision(model, lambda m, x: m(x).logits, sizes, ["logits"], path, dynamo=False)


FAMILIES = (
    t5,
    whisper_decoder,
    whisper_cached,
    gpt2,
    detr,
    dinov2,
    wav2vec2,
    recurrent,
    mobilenet,
    unet,
)
PRODUCTS = {"op_types_to_quantize": ["MatMul", "Gemm"]}
RECIPES: dict[str, Recipe] = {
    f"{family.__name__.replace('_', '-')}-{exporter}": partial(family, dynamo=exporter == "dynamo")
    for family in FAMILIES
    for exporter in ("script", "dynamo")
} | {
    "resnet18": resnet18,
    "resnet18-qdq": partial(derived, "resnet18", partial(to_qdq, per_channel=True)),
    "mobilenet-qdq": partial(derived, "mobilenet-script", to_qdq),
    "dinov2-qdq": partial(derived, "dinov2-script", partial(to_qdq, **PRODUCTS)),
    "whisper-cached-q4": partial(derived, "whisper-cached-dynamo", to_q4),
    "dinov2-fp16": partial(derived, "dinov2-script", to_fp16),
    "resnet18-fp16": partial(derived, "resnet18", to_fp16),
}
RECIPES |= assorted.RECIPES | further.RECIPES | tabular.RECIPES

if __name__ == "__main__":
    zoo.ROOT = Path(os.environ.get("ONNX_ZOO", Path.home() / ".cache" / "onnx-zoo-wider"))
    zoo.main(RECIPES)
