"""Image quality metrics, evaluation sweeps and image grids."""
