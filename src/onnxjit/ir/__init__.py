"""The tensor graph, and the functions that build it."""
