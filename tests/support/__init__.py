"""Servers and process helpers shared by the tests and the benchmark."""
