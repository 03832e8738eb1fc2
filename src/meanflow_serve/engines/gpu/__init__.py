"""Custom GPU kernels, which the torch engine uses in fp16 where they measure faster."""
