"""Operating system utilities for all packages: files, processes, logging, memory and devices."""
