"""Build a TensorRT plan: `python export/to_trt.py CKPT`, with the options of `meanflow export`."""

import sys

from meanflow_serve.cli import main

if __name__ == "__main__":
    main(["export", "--engine", "tensorrt", *sys.argv[1:]])
