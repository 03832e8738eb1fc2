"""Resumable bulk sampling: streams images from servers to an npz file or a PNG directory."""

import logging
import shutil
from pathlib import Path

from tqdm import tqdm

from meanflow_serve.clients.client import Client
from meanflow_serve.clients.sample_files import (
    SampleWriter,
    read_record,
    select_writer_class,
    write_record,
)
from meanflow_serve.clients.sample_plan import SamplePlan, SampleRecord
from meanflow_serve.errors import MeanFlowError, Unavailable, translate_disk_full_errors
from meanflow_serve.protocol.info import ModelInfo
from meanflow_serve.system.files import SAMPLE_RECORD_FILE, lock_directory
from meanflow_serve.system.row_file import save_progress_periodically

log = logging.getLogger(__name__)

PROGRESS_FILE = "done"  # holds the number of rows flushed to disk
SAVE_INTERVAL_SECONDS = 0.5
DISK_MARGIN_BYTES = 2**20


def write_samples(
    client: Client, info: ModelInfo, plan: SamplePlan, output_path: Path
) -> SampleRecord:
    """Writes the images of `plan` to `output_path`, without overwriting existing output."""
    writer_class = select_writer_class(output_path)
    writer = writer_class(output_path, SampleRecord.from_plan(plan, info))
    if writer.output_exists():
        return _verify_finished_run(writer)
    _check_disk_space(writer, _read_saved_row_count(writer))
    writer.work_directory.mkdir(parents=True, exist_ok=True)
    with (
        translate_disk_full_errors(
            output_path, "The saved rows are kept. Free disk space and rerun the command."
        ),
        lock_directory(writer.work_directory, f"Another run is writing {output_path}."),
    ):
        if writer.output_exists():  # another run finished before the lock was acquired
            return _verify_finished_run(writer)
        saved_row_count = _read_saved_row_count(writer)
        write_record(writer.work_directory / SAMPLE_RECORD_FILE, writer.record)
        _write_remaining_rows(client, writer, writer.resume(saved_row_count))
        writer.finish()
        shutil.rmtree(writer.work_directory, ignore_errors=True)
    return writer.record


def _verify_finished_run(writer: SampleWriter) -> SampleRecord:
    """Returns the existing output's record. Raises unless it matches the requested run."""
    record = read_record(writer.output_path)
    if record is None:
        raise MeanFlowError(
            f"{writer.output_path} exists and is not a sample run. Choose another --out."
        )
    if difference := record.describe_difference(writer.record):
        raise MeanFlowError(
            f"{writer.output_path} is a finished run with {difference}. Choose another --out."
        )
    log.info("%s is already finished.", writer.output_path)
    work_record = read_record(writer.work_directory)
    if work_record and not work_record.describe_difference(record):
        shutil.rmtree(writer.work_directory)  # the run was killed before its cleanup
    return record


def _read_saved_row_count(writer: SampleWriter) -> int:
    """Returns the number of rows saved so far. Raises if they belong to a different run."""
    directory = writer.work_directory
    record = read_record(directory)
    if record is None:
        # The directory is deleted at the end, so it may contain only the lock and temporary files
        # of a run that was killed during startup.
        prefixes = (".lock", f".{SAMPLE_RECORD_FILE}.")
        paths = directory.glob("*")
        if directory.is_file() or not all(path.name.startswith(prefixes) for path in paths):
            raise MeanFlowError(
                f"{directory} is not a sample run's work directory. Choose another --out."
            )
        return 0
    if difference := record.describe_difference(writer.record):
        raise MeanFlowError(
            f"{directory} contains an unfinished run with {difference}. Its rows are kept. "
            "Resume it with its original options, delete it, or choose another --out."
        )
    progress_path = directory / PROGRESS_FILE
    return int(progress_path.read_text()) if progress_path.exists() else 0


def _check_disk_space(writer: SampleWriter, saved_row_count: int) -> None:
    remaining_row_count = writer.record.samples.count - saved_row_count
    required_bytes = remaining_row_count * writer.bytes_per_row + DISK_MARGIN_BYTES
    directories = (writer.work_directory, *writer.work_directory.absolute().parents)
    free_bytes = shutil.disk_usage(next(filter(Path.exists, directories))).free
    if required_bytes > free_bytes:
        raise MeanFlowError(
            f"The samples need {tqdm.format_sizeof(required_bytes, 'B')}, but the file system "
            f"of --out has {tqdm.format_sizeof(free_bytes, 'B')} free."
        )


def _write_remaining_rows(client: Client, writer: SampleWriter, row_count: int) -> None:
    plan, model = writer.record.samples, writer.record.model
    if row_count:
        log.info("Resuming at row %d.", row_count)
    rows = plan.iterate_rows(model["num_classes"], row_count)
    progress_saver = save_progress_periodically(
        writer.work_directory / PROGRESS_FILE,
        lambda: str(row_count),
        writer.flush,
        SAVE_INTERVAL_SECONDS,
    )
    try:
        with (
            progress_saver as save_if_due,
            tqdm(initial=row_count, total=plan.count, unit="image", mininterval=1) as progress_bar,
        ):
            for batch in client.stream(rows, bulk=True, fingerprint=model["fingerprint"]):
                writer.write(row_count, batch)
                row_count += len(batch.seed)
                progress_bar.update(len(batch.seed))
                save_if_due()
    except Unavailable as error:
        raise Unavailable(
            f"{error}\n{row_count} rows are kept. Rerun the same command to resume."
        ) from error
