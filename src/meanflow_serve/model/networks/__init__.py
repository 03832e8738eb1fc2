"""Networks for the average velocity u(z, r, t)."""
