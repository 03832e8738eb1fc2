"""Builds the benchmark models that are not cached, and prints the path of each.

    python benchmarks/build_models.py [NAME ...]

Builds all models if no NAME is given.
"""

import sys

from support.models import MODELS, get_model_path

if __name__ == "__main__":
    if unknown_names := set(sys.argv[1:]) - set(MODELS):
        sys.exit(f"Unknown model {min(unknown_names)!r}. Choose from: {', '.join(MODELS)}.")
    for name in sys.argv[1:] or MODELS:
        print(get_model_path(name), flush=True)
