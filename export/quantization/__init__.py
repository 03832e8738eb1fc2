"""Per-layer integer quantization, within the error that the parity check allows."""
