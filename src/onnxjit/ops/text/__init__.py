"""Operators on strings. They are host steps."""
