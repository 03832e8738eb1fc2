"""`meanflow evaluate`: evaluates every combination of models and settings against one reference.

Each result is stored under a hash of all its inputs. A later sweep in the same directory reuses
it, unless the model, the settings or the reference changed.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from meanflow_serve.checkpoints.loading import load_generator
from meanflow_serve.checkpoints.overrides import Overrides
from meanflow_serve.checkpoints.snapshots import list_run_checkpoints
from meanflow_serve.clients.sample_plan import SamplePlan, parse_classes
from meanflow_serve.errors import MeanFlowError, translate_disk_full_errors
from meanflow_serve.evaluation import rendering, sweep_report
from meanflow_serve.evaluation.fid import (
    STANDARD_REFERENCE_COUNT,
    STANDARD_SAMPLE_COUNT,
    FeatureOptions,
    FeaturePipeline,
    FeatureSource,
    compute_metrics,
    get_image_size,
    open_source,
)
from meanflow_serve.evaluation.frechet import FeatureStatistics
from meanflow_serve.evaluation.sweep_directory import TABLE_FILE, SweepDirectory
from meanflow_serve.export.fingerprint import compute_content_digest, compute_digest
from meanflow_serve.export.options import ExportOptions, list_candidates
from meanflow_serve.model.generator import Generator
from meanflow_serve.model.image_grid import make_preview_grid
from meanflow_serve.protocol.encoding import encode_image
from meanflow_serve.system.devices import resolve_devices
from meanflow_serve.system.files import RUN_CHECKPOINT_FILE, SWEEP_PLOT_FILE, write_file
from meanflow_serve.system.logs import suppress_info_logs

log = logging.getLogger(__name__)

MAX_ROW_COUNT = 1000


@dataclass(frozen=True)
class SweepConfig:
    models: Sequence[str | None]  # None selects the demo model
    guidance: Sequence[float | None]
    steps: Sequence[int | None]
    overrides: Overrides
    plan: SamplePlan
    classes: str | None  # the text of --classes, which is parsed for each model
    reference: Path
    feature_options: FeatureOptions
    export_options: ExportOptions


@dataclass(frozen=True)
class SweepCombination:
    model: str | None  # the MODEL argument, which may expand to several checkpoints
    source: str | None  # one of those checkpoints
    training_step: int | None
    overrides: Overrides


@dataclass(frozen=True)
class SweepRow:
    combination: SweepCombination
    plan: SamplePlan
    reference_size: tuple[int, int]  # width and height of the reference images at the extractor
    key: str  # hash of all inputs that determine the result
    settings: dict[str, Any]  # table columns that describe the inputs


def run_sweep(
    sweep: SweepConfig, output_directory: Path
) -> tuple[list[dict[str, Any]], list[MeanFlowError]]:
    """Returns the table rows, and the errors of the rows that could not be evaluated."""
    SweepDirectory.check_overwrite(output_directory)
    options = sweep.feature_options
    reference = open_source(sweep.reference, options.extractor_name)
    pipeline = FeaturePipeline(options, {sweep.reference: reference}, has_images=True)
    reference_key = compute_digest(
        _hash_reference(reference), pipeline.extractor_name, options.size
    )
    is_legacy = SweepDirectory.uses_legacy_rules(output_directory)
    max_reference_count = STANDARD_SAMPLE_COUNT if is_legacy else STANDARD_REFERENCE_COUNT
    load_row = partial(_load_row, sweep, reference, reference_key, is_legacy)
    rows = list(_validate_combinations(sweep, load_row))
    table_rows: list[sweep_report.TableRow] = []
    errors = []
    advice = "Finished work is kept. Free disk space and rerun the command."
    with (
        translate_disk_full_errors(output_directory, advice),
        SweepDirectory.open_locked(output_directory) as directory,
    ):

        @cache
        def get_reference_statistics(size: tuple[int, int]) -> FeatureStatistics:
            compute = partial(pipeline.compute_source_statistics, sweep.reference, reference, size)
            return directory.load_or_compute_reference(compute_digest(reference_key, size), compute)

        def evaluate_row(row: SweepRow, title: str) -> tuple[SweepRow, dict[str, Any]]:
            if (result := directory.read_result(row.key)) is not None:
                return row, result
            # A running trainer may have replaced the checkpoint since validation, so recompute the
            # key from the weights that are evaluated.
            with suppress_info_logs():
                row, generator = load_row(_update_training_step(row.combination))
            if (result := directory.read_result(row.key)) is None:
                reference_statistics = get_reference_statistics(row.reference_size)
                row_statistics = _compute_row_statistics(
                    row, generator.to(pipeline.device), sweep, pipeline, directory, title
                )
                result = compute_metrics(
                    [Path("This row"), sweep.reference],
                    [row_statistics, reference_statistics],
                    options.device,
                    max_reference_count,
                )
                directory.save_result(row.key, result)
                for warning in () if table_rows else result["warnings"]:
                    log.warning("%s", warning)
            return row, result

        for row_number, row in enumerate(rows, 1):
            title = f"Row {row_number} of {len(rows)}"
            log.info("%s: %s.", title, sweep_report.format_label(row.settings))
            try:
                row, result = evaluate_row(row, title)
            except MeanFlowError as error:  # for example, a snapshot that produces NaN
                log.error("%s failed: %s", title, error)
                errors.append(error)
                continue
            grid_path = directory.get_grid_path(row.key).relative_to(output_directory)
            table_rows.append(sweep_report.build_table_row(row.settings, result, grid_path))
            write_file(output_directory / TABLE_FILE, sweep_report.encode_csv(table_rows))
        if table_rows:
            write_file(output_directory / SWEEP_PLOT_FILE, sweep_report.render_plot(table_rows))
    return table_rows, errors


def _hash_reference(reference: FeatureSource) -> str:
    if isinstance(reference, FeatureStatistics):
        return compute_digest(reference.mu.tobytes(), reference.sigma.diagonal().tobytes())
    return reference.hash_file_metadata()


def _validate_combinations(
    sweep: SweepConfig, load_row: Callable[[SweepCombination], tuple[SweepRow, Generator]]
) -> Iterator[SweepRow]:
    """Loads each combination once, to reject invalid ones before any image is generated."""
    if _requires_export(sweep.export_options):
        # Raises for an unsupported engine or precision.
        list_candidates(sweep.export_options, resolve_devices(sweep.export_options.device))
    sources = [source for model in sweep.models for source in list_run_checkpoints(model)]
    combinations = list(dict.fromkeys(product(sources, sweep.guidance, sweep.steps)))
    if len(combinations) > MAX_ROW_COUNT:
        raise MeanFlowError(
            f"The sweep has {len(combinations)} rows, and the limit is {MAX_ROW_COUNT}."
        )
    progress_bar = tqdm(combinations, "Checking the models", leave=False, disable=None)
    for (source, training_step, model), guidance, steps in progress_bar:
        overrides = replace(sweep.overrides, guidance=guidance, steps=steps)
        with suppress_info_logs((guidance, steps) != (sweep.guidance[0], sweep.steps[0])):
            row, _ = load_row(SweepCombination(model, source, training_step, overrides))
        yield row


def _load_row(
    sweep: SweepConfig,
    reference: FeatureSource,
    reference_key: str,
    numbers_first: bool,
    combination: SweepCombination,
) -> tuple[SweepRow, Generator]:
    """Loads a combination's generator. Returns the row keyed by its content, and the generator."""
    source, classes_text = combination.source, sweep.classes
    try:
        generator = load_generator(source, combination.overrides)
        classes = (
            None
            if classes_text is None
            else parse_classes(classes_text, generator.class_names, numbers_first)
        )
    except MeanFlowError as error:
        raise MeanFlowError(f"{source or 'The demo'}: {error}") from error
    plan, content_digest = replace(sweep.plan, classes=classes), compute_content_digest(generator)
    height, width, _ = generator.image_shape
    size = sweep.feature_options.square_size or get_image_size(reference) or (width, height)
    # The key hashes the reprs of SamplePlan and ExportOptions, so their names must not change.
    export_options = replace(sweep.export_options, device="")
    key = compute_digest(content_digest, plan, reference_key, size, export_options)
    settings = sweep_report.build_settings_columns(
        source, combination.model, combination.training_step, generator.spec, plan
    )
    settings["reference"] = sweep.reference
    return SweepRow(combination, plan, size, key, settings), generator


def _update_training_step(combination: SweepCombination) -> SweepCombination:
    """Rereads the step of a run's latest checkpoint, which may advance during the sweep."""
    source, step = combination.source, combination.training_step
    if source is None or step is None or Path(source).name != RUN_CHECKPOINT_FILE:
        return combination
    return replace(combination, training_step=list_run_checkpoints(combination.model)[-1][1])


def _requires_export(options: ExportOptions) -> bool:
    return options.engine != "auto" or options.precision not in ("no-int8", "fp32")


def _compute_row_statistics(
    row: SweepRow,
    generator: Generator,
    sweep: SweepConfig,
    pipeline: FeaturePipeline,
    directory: SweepDirectory,
    title: str,
) -> FeatureStatistics:
    """Generates a row's images and accumulates their features, resuming from any saved ones."""
    with ExitStack() as stack:
        saved_metadata = directory.read_engine_metadata(row.key)
        renderer = _select_renderer(generator, row, sweep, saved_metadata, stack)
        grid = make_preview_grid(generator, row.plan.classes, renderer.generate_images)
        write_file(directory.get_grid_path(row.key), encode_image(grid, "png"))
        height, width, _ = generator.image_shape
        size = sweep.feature_options.square_size or (width, height)

        def compute_features(start: int) -> Iterator[NDArray[np.float32]]:
            pairs = row.plan.iterate_rows(generator.num_classes, start)
            with tqdm(desc=title, initial=start, total=row.plan.count, unit="image") as progress:
                while batch := list(islice(pairs, renderer.batch_size)):
                    images = renderer.generate_images(*map(list, zip(*batch, strict=True)))
                    offsets = range(pipeline.batch_size, len(images), pipeline.batch_size)
                    for chunk in np.split(images, offsets):
                        yield pipeline.extract_features(chunk, size)
                        progress.update(len(chunk))

        batches = directory.iterate_features(
            row.key, renderer.metadata, pipeline.feature_dimension, compute_features
        )
        return pipeline.fit_statistics(batches, row.plan.count, size, model=renderer.metadata)


def _select_renderer(
    generator: Generator,
    row: SweepRow,
    sweep: SweepConfig,
    saved_metadata: dict[str, Any] | None,
    stack: ExitStack,
) -> rendering.Renderer:
    """Selects a renderer. A resumed row reuses its engine, so its saved features stay valid."""
    options, source = sweep.export_options, row.combination.source
    if saved_metadata and saved_metadata["fingerprint"] is None:
        return rendering.create_eager_renderer(generator)
    if saved_metadata:
        fields = {name: saved_metadata[name] for name in ("engine", "precision", "fingerprint")}
        try:
            original_options = replace(options, **fields)
            return rendering.create_engine_renderer(generator, original_options, source, stack)
        except MeanFlowError as error:
            log.warning("The row's original export is unavailable on this host: %s", error)
    elif not (_requires_export(options) or rendering.is_export_faster(generator, row.plan.count)):
        return rendering.create_eager_renderer(generator)
    return rendering.create_engine_renderer(generator, options, source, stack)
