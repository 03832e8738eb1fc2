"""Modules shared by the benchmark commands and the tests."""
