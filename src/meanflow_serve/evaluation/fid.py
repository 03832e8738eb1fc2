"""Computes FID and the secondary metrics of two image sets, with metadata and validity warnings."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from meanflow_serve import __version__
from meanflow_serve.clients.sample_files import get_work_directory, read_record
from meanflow_serve.data.arrays import open_npz
from meanflow_serve.data.dataset import ImageDataset, load_dataset, resize_pixels
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.evaluation.frechet import FeatureStatistics, compute_frechet_distance
from meanflow_serve.protocol.fidelity import CITABLE_MIN_PSNR
from meanflow_serve.system.devices import resolve_devices

INCEPTION = "inception-2015-12-05"
FEATURE_DIMENSIONS = {
    INCEPTION: 2048,
    "dinov2-small": 384,
    "dinov2-base": 768,
    "dinov2-large": 1024,
}
EXTRACTOR_ALIASES = {"inception": INCEPTION, "dinov2": "dinov2-small"}
STANDARD_SAMPLE_COUNT = 50_000  # the sample count of published FID values
STANDARD_REFERENCE_COUNT = 10_000  # the reference count of published precision and recall values
ADM_KEYS = {"mu", "sigma", "mu_s", "sigma_s"}  # only the files of ADM's evaluator have all four
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 8, 128
SECONDARY_METRICS = ("inception_score", "precision", "recall", "kid")

WidthAndHeight = tuple[int, int]
FeatureSource = FeatureStatistics | ImageDataset


@dataclass(frozen=True)
class FeatureOptions:
    """The feature extraction options of `meanflow fid`."""

    features: str | None = None
    weights: Path | None = None
    size: int | None = None
    device: str = "auto"

    @property
    def extractor_name(self) -> str | None:
        return self.features and EXTRACTOR_ALIASES.get(self.features, self.features)

    @property
    def square_size(self) -> WidthAndHeight | None:
        return (self.size, self.size) if self.size else None


class FeaturePipeline:
    """Selects the extractor that matches `options` and any saved statistics in `sources`.

    The extractor is loaded only if `has_images` is set.
    """

    def __init__(
        self, options: FeatureOptions, sources: Mapping[Path, FeatureSource], has_images: bool
    ) -> None:
        self.extractor_name = _resolve_extractor_name(
            sources, options.extractor_name, INCEPTION if has_images else None
        )
        if options.weights and self.extractor_name not in (None, INCEPTION):
            raise MeanFlowError(
                f"--weights applies only to Inception, but the extractor is {self.extractor_name}."
            )
        if has_images:
            from meanflow_serve.evaluation.extractors import load_extractor

            assert self.extractor_name is not None
            self.device = resolve_devices(options.device).primary_device
            self.feature_dimension = FEATURE_DIMENSIONS[self.extractor_name]
            self.extractor = load_extractor(self.extractor_name, options.weights, self.device)
            self.batch_size = CPU_BATCH_SIZE if self.device == "cpu" else GPU_BATCH_SIZE

    def extract_features(
        self, images: NDArray[np.uint8], size: WidthAndHeight
    ) -> NDArray[np.float32]:
        """Returns the features of `images` [N,H,W,C], preprocessed as image files would be."""
        return self.extractor(np.stack([resize_pixels(image, size) for image in images]))

    def fit_statistics(
        self,
        batches: Iterable[NDArray[np.float32]],
        count: int,
        size: WidthAndHeight,
        **record: Any,
    ) -> FeatureStatistics:
        """Computes the statistics of `count` feature rows.

        A random subset of at most STANDARD_SAMPLE_COUNT rows is retained for the secondary metrics.
        """
        indices = _subsample_indices(count, STANDARD_SAMPLE_COUNT)
        subset = np.empty((0, 0), np.float32)

        def collect_subset() -> Iterator[NDArray[np.float32]]:
            nonlocal subset
            start = 0
            for batch in batches:
                subset = subset if start else np.empty((len(indices), batch.shape[1]), np.float32)
                rows = slice(*indices.searchsorted([start, start + len(batch)]))
                subset[rows], start = batch[indices[rows] - start], start + len(batch)
                yield batch

        statistics = FeatureStatistics.from_batches(
            collect_subset(), extractor=self.extractor_name, size=list(size), **record
        )
        return replace(statistics, features=subset, classifier=self.extractor.classifier)

    def compute_source_statistics(
        self, path: Path, source: FeatureSource, size: WidthAndHeight
    ) -> FeatureStatistics:
        """Returns the statistics of `source`, extracting features from any images at `size`."""
        if isinstance(source, FeatureStatistics):
            if "arr_0" not in open_npz(path):
                return source
            # Like ADM's evaluator, use the file's statistics for the distance and its images for
            # the secondary metrics.
            dataset = load_dataset(path)
            statistics = self.compute_source_statistics(path, dataset, dataset.uniform_size or size)
            return replace(source, features=statistics.features)
        count, record = len(source.labels), read_record(path)
        indices = tqdm(range(count), path.name, unit="image")
        batches = source.iter_batches(indices, self.batch_size, size, 3)
        metadata = record.model_dump(mode="json", include={"model", "samples"}) if record else {}
        return self.fit_statistics(map(self.extractor, batches), count, size, **metadata)


def _subsample_indices(row_count: int, max_count: int) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(0).choice(row_count, min(row_count, max_count), False))


def compute_statistics(paths: list[Path], options: FeatureOptions) -> list[FeatureStatistics]:
    """Returns the statistics of each path. All paths are validated before feature extraction."""
    sources = [open_source(path, options.extractor_name) for path in paths]
    datasets = [source for source in sources if isinstance(source, ImageDataset)]
    pipeline = FeaturePipeline(options, dict(zip(paths, sources, strict=True)), bool(datasets))
    if not datasets:
        return [source for source in sources if isinstance(source, FeatureStatistics)]

    def select_size(source: FeatureSource) -> WidthAndHeight:
        # Without --size, images of mixed sizes are cropped and resized to match the other set.
        sizes = [options.square_size, get_image_size(source), *map(get_image_size, sources)]
        fallback_size = (source if isinstance(source, ImageDataset) else datasets[0]).image_size
        return next(filter(None, sizes), (min(fallback_size, 256),) * 2)

    return [
        pipeline.compute_source_statistics(path, source, select_size(source))
        for path, source in zip(paths, sources, strict=True)
    ]


def open_source(path: Path, extractor: str | None) -> FeatureSource:
    """Opens `path` as saved statistics or as an image dataset."""
    if read_record(get_work_directory(path, path.is_dir())) and not read_record(path):
        raise MeanFlowError(f"{path} is an unfinished sample run. Run `meanflow sample` again.")
    if not path.exists():
        raise MeanFlowError(f"{path} does not exist.")
    if path.is_file() and path.suffix.lower() == ".npz":
        arrays = open_npz(path)
        # ADM's reference files store Inception statistics. Other extractors use their images.
        needs_images = "arr_0" in arrays and extractor not in (None, INCEPTION)
        if not needs_images and (statistics := FeatureStatistics.from_npz(arrays, path)):
            if arrays.keys() >= ADM_KEYS and len(statistics.mu) == FEATURE_DIMENSIONS[INCEPTION]:
                return replace(statistics, record={"extractor": INCEPTION})
            return statistics
    if path.is_file() and path.suffix.lower() in (".pkl", ".pickle"):
        from meanflow_serve.evaluation.pickled_statistics import read_pickled_statistics

        return read_pickled_statistics(path, extractor)
    dataset = load_dataset(path)
    if len(dataset.labels) < 2:
        raise MeanFlowError(f"{path} has one image, but a covariance requires at least two.")
    return dataset


def get_image_size(source: FeatureSource) -> WidthAndHeight | None:
    """Returns the size of the source's images, or None if it is mixed or unknown."""
    if isinstance(source, ImageDataset):
        return source.uniform_size
    width, height = source.record.get("size", (0, 0))
    return (width, height) if width else None


def _resolve_extractor_name(
    sources: Mapping[Path, FeatureSource], requested_name: str | None, default_name: str | None
) -> str | None:
    """Returns the extractor named by --features and by saved statistics, which must agree."""
    saved_statistics = {
        path: source for path, source in sources.items() if isinstance(source, FeatureStatistics)
    }
    names = {"--features is": requested_name} | {
        f"{path} is from": statistics.record.get("extractor")
        for path, statistics in saved_statistics.items()
    }
    names = {origin: name for origin, name in names.items() if name}
    if len(set(names.values())) > 1:
        conflict = ", and ".join(f"{origin} {name}" for origin, name in names.items())
        raise MeanFlowError(f"Features of different extractors cannot be compared: {conflict}.")
    name = next(iter(names.values()), default_name)
    dimensions = {str(path): len(statistics.mu) for path, statistics in saved_statistics.items()}
    if name in FEATURE_DIMENSIONS:
        dimensions[name] = FEATURE_DIMENSIONS[name]
    elif default_name:
        raise MeanFlowError(f"The statistics are from the unsupported extractor {name!s:.60}.")
    if len(set(dimensions.values())) > 1:
        conflict = ", and ".join(f"{origin} has {size}" for origin, size in dimensions.items())
        raise MeanFlowError(f"The feature dimensions differ: {conflict}.")
    return name


def compute_metrics(
    paths: list[Path],
    statistics: list[FeatureStatistics],
    device: str = "cpu",
    max_reference_count: int = STANDARD_REFERENCE_COUNT,
) -> dict[str, Any]:
    """Returns all metrics as a JSON record. Each list is ordered [generated, reference]."""
    generated, reference = statistics
    generated_record = {"path": str(paths[0])} | generated.record
    reference_record = {"path": str(paths[1])} | reference.record
    extractor = generated.record.get("extractor") or reference.record.get("extractor") or None
    return {
        "metric": {INCEPTION: "FID", None: "Frechet distance"}.get(extractor, f"FD-{extractor}"),
        "value": compute_frechet_distance(generated, reference),
        **_compute_secondary_metrics(generated, reference, extractor, device, max_reference_count),
        "extractor": extractor,
        "generated": generated_record,
        "reference": reference_record,
        "warnings": list(_generate_warnings(generated_record, reference_record, len(generated.mu))),
        "version": __version__,
    }


def _compute_secondary_metrics(
    generated: FeatureStatistics,
    reference: FeatureStatistics,
    extractor: str | None,
    device: str,
    max_reference_count: int,
) -> dict[str, Any]:
    """Returns SECONDARY_METRICS. A skipped metric is None, with its reason under "left_blank"."""
    values: dict[str, Any] = dict.fromkeys(SECONDARY_METRICS)
    reasons = dict.fromkeys(SECONDARY_METRICS, "Requires images, not only their statistics.")
    x, y = generated.features, reference.features
    if x is not None:
        from meanflow_serve.evaluation import metrics

        if generated.classifier is None:
            reasons["inception_score"] = f"Requires Inception features, not {extractor}."
        elif len(x) < (required_count := 2 * metrics.INCEPTION_SCORE_SPLIT_COUNT):
            reasons["inception_score"] = f"Requires {required_count} images."
        else:
            values["inception_score"] = metrics.compute_inception_score(x, generated.classifier)
        if y is not None:
            device, min_count = resolve_devices(device).primary_device, min(len(x), len(y))
            format_reason = "Requires {} images in each set.".format
            reasons["precision"] = reasons["recall"] = format_reason(metrics.NEIGHBOR_COUNT + 1)
            reasons["kid"] = format_reason(metrics.KID_SUBSET_SIZE)
            if min_count > metrics.NEIGHBOR_COUNT:
                # Both metrics depend on the reference count: more references shrink each radius.
                subset = y[_subsample_indices(len(y), max_reference_count)]
                precision, recall = metrics.compute_precision_and_recall(x, subset, device)
                counts = {"generated": len(x), "reference": len(subset)}
                values.update(precision=precision, recall=recall, precision_recall_counts=counts)
            if min_count >= metrics.KID_SUBSET_SIZE:
                values["kid"] = metrics.compute_kid(x, y, device)
    skip_reasons = {name: reasons[name] for name in SECONDARY_METRICS if values[name] is None}
    return values | {"left_blank": skip_reasons}


def _generate_warnings(
    generated_record: dict[str, Any], reference_record: dict[str, Any], feature_dimension: int
) -> Iterator[str]:
    """Yields the reasons why the result may not be comparable with published values."""
    for record in (generated_record, reference_record):
        path, count = record["path"], record.get("count", STANDARD_SAMPLE_COUNT)
        if count < STANDARD_SAMPLE_COUNT:
            note = f", and the covariance of {feature_dimension} features is singular"
            yield (
                f"{path} has {count} samples; published FID values use {STANDARD_SAMPLE_COUNT:,}. "
                f"Fewer samples bias the distance upward{note * (count <= feature_dimension)}."
            )
        if "extractor" not in record:
            note = (
                " Files with ref_mu come from a JAX port of Inception, which resizes differently."
            )
            is_jax_port = record.get("keys") == ["ref_mu", "ref_sigma"]
            yield f"{path} does not record its extractor.{note * is_jax_port}"
        if description := _describe_low_precision(record.get("model")):
            yield (
                f"{path} was generated by a reduced-precision engine: {description}. "
                "For a publishable result, sample it again with --precision fp32."
            )
    generated_size, reference_size = generated_record.get("size"), reference_record.get("size")
    if generated_size and reference_size and generated_size != reference_size:
        yield (
            f"The image sizes differ: {generated_size} and {reference_size} pixels. "
            "Use --size to resize both sets."
        )


def _describe_low_precision(model: dict[str, Any] | None) -> str | None:
    """Describes a sample run's engine if it used int8, or if its PSNR is low or unknown."""
    if not model:
        return None
    precision, psnr = model.get("precision"), model.get("psnr")
    engine = f"{model.get('engine')} {precision}"
    if not isinstance(psnr, int | float):  # a TensorRT plan that was built without a GPU
        return None if precision == "fp32" else f"{engine}, whose error was not measured"
    is_low_precision = precision == "int8" or psnr < CITABLE_MIN_PSNR
    return f"{engine}, at {psnr:.1f} dB PSNR against float32" if is_low_precision else None
