"""A small classifier of handwritten digits, with images that it was not trained on.

The images are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI
Machine Learning Repository), as scikit-learn ships it: 8 by 8 pixels, each from 0 to 16.
"""

from pathlib import Path

MODEL = Path(__file__).with_name("digits.onnx")
SAMPLES = Path(__file__).with_name("samples.npz")
BRIGHTEST = 16
