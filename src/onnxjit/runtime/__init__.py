"""Loads generated code, and gives it threads, memory and a way back into Python."""
