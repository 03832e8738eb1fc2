"""`meanflow check`: host diagnostics, and a parity check and benchmark of each engine."""
