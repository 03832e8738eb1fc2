"""The stages that run in Triton's Python backend. Stored exports import these module names."""
