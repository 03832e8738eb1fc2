"""Loaders for native and published checkpoints, from a local path or the Hugging Face Hub."""
