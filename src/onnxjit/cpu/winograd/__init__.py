"""Winograd's fast convolution."""
