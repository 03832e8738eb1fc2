"""Argument types for the benchmark commands that use argparse."""

import argparse


def parse_positive_int(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number
