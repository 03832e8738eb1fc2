"""Generator rewrites for all engines. Each returns a copy that shares the original's weights."""
