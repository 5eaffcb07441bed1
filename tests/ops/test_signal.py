"""Fourier transforms, window functions and mel filters."""

import numpy as np
import pytest
from harness import normal
from tables import Fixed, node, table

from onnxjit.errors import ModelError, RunError


def joined(x):
    return x.astype(float) @ np.array([1, 1j])[: x.shape[-1]]


def parted(z, dtype=np.float32):
    return np.stack([z.real, z.imag], -1).astype(dtype)


@table(
    "length",
    {
        "one": 1,
        "small prime": 13,
        "prime in one matrix": 251,
        "composite": 400,
        "three passes": 8192,
        "large prime": 1009,
        "twice a large prime": 514,
    },
)
def test_transforms_every_kind_of_length(length):
    case = node("DFT", normal(2, length, 2, dtype=np.float64))
    case.check(
        [normal(0, length, 2, dtype=np.float64)],
        expected=lambda x0: [parted(np.fft.fft(joined(x0)), np.float64)],
        rtol=1e-11,
        atol=1e-11,
    )


@pytest.mark.parametrize("given, length", [(100, 75), (70, 512), (5, 263), (0, 263), (0, 100)])
def test_a_real_signal_is_cut_or_padded(given, length):
    x = normal(2, given, 3, 1)
    padded = np.pad(joined(x), [(0, 0), (0, length), (0, 0)])
    case = node("DFT", x, Fixed(length), Fixed(-3), onesided=1, opset=20)
    case.check(expected=[parted(np.fft.rfft(padded.real, length, 1))])


@pytest.mark.parametrize("length", [None, 75, 263])
def test_half_a_spectrum_inverts_to_a_real_signal(length):
    x = normal(2, 51, 2)
    case = node("DFT", x, length and Fixed(length), inverse=1, onesided=1, opset=20)
    case.check(expected=[np.float32(np.fft.irfft(joined(x), length))[..., None]])


def test_the_length_changes_between_runs():
    case = node("DFT", normal(1, 3, 90, 2), axis=2, inverse=1, opset=17)
    case.check([normal(2, 1, 7, 1)], expected=lambda x0: [parted(np.fft.ifft(joined(x0)))])


def test_float16_is_rounded_only_once():
    x = normal(1, 200, 1, dtype=np.float16)
    node("DFT", x).check(expected=[parted(np.fft.fft(joined(x)), np.float16)], rtol=1e-3)


@pytest.mark.parametrize("parts, length", [(1, 400), (2, 15)])
def test_frames_of_any_signal_at_any_step(parts, length):
    window = normal(length, dtype=np.float64)

    def spectra(x0, x1):
        frames = np.lib.stride_tricks.sliding_window_view(joined(x0), length, 1)[:, ::x1]
        bins = length // 2 + 1 if parts == 1 else length
        return [parted(np.fft.fft(frames * window)[..., :bins], np.float64)]

    x = normal(2, 1001, parts, dtype=np.float64)
    case = node("STFT", x, 160, Fixed(window), onesided=int(parts == 1))
    case.check([x[:1, :length], 7], [x[:, :450], 2**62], expected=spectra)


@pytest.mark.parametrize("name", ["Hann", "Hamming", "Blackman"])
def test_windows_of_any_size(name):
    node(f"{name}Window", 9, periodic=int(name == "Hann"), output_datatype=11).check([2], [400])


def test_mel_filters():
    case = node("MelWeightMatrix", 40, 400, 16000, np.float32(20), np.float32(7600))
    case.check([13, 255, 8000, np.float32(0), np.float32(3900)])


@table(
    "case, error, message",
    {
        "three parts": (node("DFT", normal(1, 4, 3)), RunError, "has size 3"),
        "last axis": (node("DFT", normal(1, 4, 2), axis=2), ModelError, "real and imaginary"),
        "no length": (node("DFT", normal(1, 4, 2), -3), RunError, "has length -3"),
        "huge length": (node("DFT", normal(1, 4, 2), 2**40), RunError, "has length 1099511627776"),
        "no step": (node("STFT", normal(1, 9, 1), 0, normal(4)), RunError, "frame_step is 0"),
        "short signal": (node("STFT", normal(1, 3, 1), 2, normal(8)), RunError, "too short"),
        "window": (node("STFT", normal(1, 9, 1), 2, normal(4), 6), RunError, "window has shape"),
        "negative size": (node("HannWindow", -1), RunError, "would be -1"),
    },
)
def test_refuses(case, error, message):
    case.refused(error, message)
