"""Evaluates generated Fashion-MNIST images with a classifier trained on the real dataset."""

from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn
from tqdm import tqdm

from meanflow_serve.data.arrays import open_idx
from meanflow_serve.evaluation.frechet import FeatureStatistics, compute_frechet_distance

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def load_split(dataset_directory: Path, prefix: str) -> tuple[Tensor, Tensor]:
    """Returns the images and labels of the split `prefix`, which is "train" or "t10k"."""
    images, labels = (
        torch.tensor(open_idx(next(dataset_directory.glob(f"{prefix}-{kind}*"))).read_all())
        for kind in ("images", "labels")
    )
    return images, labels.long()


def normalize_images(images: Tensor) -> Tensor:
    return images.view(-1, 1, 28, 28) / 127.5 - 1


def train_classifier(images: Tensor, labels: Tensor, epochs: int) -> nn.Sequential:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    batches = [indices for _ in range(epochs) for indices in torch.randperm(len(images)).split(128)]
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for indices in tqdm(batches, desc="classifier", disable=None):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(normalize_images(images[indices])), labels[indices]
        ).backward()
        optimizer.step()
        scheduler.step()
    return model.eval().requires_grad_(False)


class ClassifierEvaluator:
    def __init__(self, dataset_directory: Path, epochs: int = 3) -> None:
        self.train_split = load_split(dataset_directory, "train")
        self.test_split = load_split(dataset_directory, "t10k")
        self.model = train_classifier(*self.train_split, epochs)
        self.test_features = self.extract_features(self.test_split[0])

    def extract_features(self, images: Tensor) -> Tensor:
        return torch.cat([self.model[:-1](normalize_images(chunk)) for chunk in images.split(500)])

    def compute_accuracy(self, images: Tensor, class_ids: Tensor) -> float:
        return float(
            (self.model[-1](self.extract_features(images)).argmax(1) == class_ids).float().mean()
        )

    def compute_frechet_distance(self, images: Tensor) -> float:
        """Returns the Fréchet distance between the features of `images` and of the test set."""
        return compute_frechet_distance(
            FeatureStatistics.from_batches([self.extract_features(images).numpy()]),
            FeatureStatistics.from_batches([self.test_features.numpy()]),
        )

    def compute_real_data_distance(self, count: int) -> float:
        """Returns the Fréchet distance of `count` training images, averaged over ten subsets."""
        return fmean(
            map(self.compute_frechet_distance, self.train_split[0][: 10 * count].split(count))
        )
