"""Loads image datasets from directories and array files, for training and evaluation."""
