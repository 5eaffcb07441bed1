"""Streams tokens from decoder models."""
