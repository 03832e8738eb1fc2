"""Evaluates a Fashion-MNIST model's one-step images with a classifier trained on real data.

    python benchmarks/demo_quality.py [CKPT ...] [--grid docs/demo.png]

Prints the classifier's accuracy on the requested classes, and the Fréchet distance to the test set
in its feature space. The same number of real training images is the baseline for the distance.
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from PIL import Image, ImageOps

import meanflow_serve
from meanflow_serve.model.image_grid import make_grid
from support.fashion_mnist import FASHION_MNIST_DIRECTORY, ClassifierEvaluator


def main(
    checkpoints: Annotated[list[Path] | None, typer.Argument(help="Default: the demo.")] = None,
    data: Path = FASHION_MNIST_DIRECTORY,
    count: int = 2000,
    grid_file: Annotated[
        Path | None, typer.Option("--grid", help="Save an image grid of seeds 0 to 39.")
    ] = None,
) -> None:
    evaluator = ClassifierEvaluator(data)
    real_distance = evaluator.compute_real_data_distance(count)
    real_accuracy = evaluator.compute_accuracy(*evaluator.test_split)
    print(f"real: accuracy {real_accuracy:.1%}; distance {real_distance:.2f}")
    class_ids = torch.arange(count) % 10
    for path in checkpoints or [None]:
        images = torch.from_numpy(meanflow_serve.load(path).images(class_ids, range(count)))
        distance = evaluator.compute_frechet_distance(images)
        print(
            f"{path or 'demo'}: accuracy {evaluator.compute_accuracy(images, class_ids):.1%}; "
            f"distance {distance:.2f}, {distance / real_distance:.1f} times that of real images"
        )
        if grid_file:
            image_grid = Image.fromarray(make_grid(images[:40].numpy(), column_count=10)[..., 0])
            ImageOps.scale(image_grid, 2, Image.Resampling.NEAREST).save(grid_file)


if __name__ == "__main__":
    typer.run(main)
