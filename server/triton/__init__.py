"""Starts the Triton process, stages its models, and supervises it."""
