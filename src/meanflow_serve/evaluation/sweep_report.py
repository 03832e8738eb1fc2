"""Formats a sweep's results as a CSV table and a plot."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from meanflow_serve.clients.sample_plan import SamplePlan
from meanflow_serve.evaluation.fid import SECONDARY_METRICS
from meanflow_serve.protocol.spec import Spec

TableRow = dict[str, Any]

# Label formats of the columns that can be the plot's x axis, in order of preference.
AXIS_LABEL_FORMATS = {
    "training_step": "training step {}",
    "guidance": "guidance {:g}",
    "steps": "steps {}",
    "run": "{}",
}
# Text that a spreadsheet would parse as a formula, number or date.
NEEDS_ESCAPE_PATTERN = re.compile(r"\s*[=+@-]|[\t\r]|[0-9][0-9\s.,:/eE+%-]*$")


def build_settings_columns(
    source: str | None, run: str | None, training_step: int | None, spec: Spec, plan: SamplePlan
) -> TableRow:
    """Returns the columns for a row's inputs. `run` is the MODEL that expanded to `source`."""
    guidance, latents = spec.guidance, spec.latents
    return {
        "model": source or "demo",
        "run": run or "demo",
        "training_step": training_step,
        "steps": spec.steps,
        "guidance": guidance and round(guidance.scale, 6),
        "t_min": guidance and guidance.t_min,
        "t_max": guidance and guidance.t_max,
        "description": spec.description,
        "weights": spec.weights,
        "vae": latents and latents.vae,
        "latent_scale": latents and latents.scale,
        "noise_scale": spec.noise_scale,
        "rounding": spec.rounding,
        "count": plan.count,
        "first_seed": plan.first_seed,
        "order": plan.order,
        "classes": "; ".join(spec.class_names[i] for i in plan.classes) if plan.classes else "all",
    }


def format_label(
    row: TableRow, columns: Iterable[str] = tuple(reversed(AXIS_LABEL_FORMATS))
) -> str:
    present_columns = (column for column in columns if row[column] is not None)
    return ", ".join(AXIS_LABEL_FORMATS[column].format(row[column]) for column in present_columns)


def build_table_row(settings: TableRow, result: dict[str, Any], grid_path: Path) -> TableRow:
    """Returns one table row, with the swept settings and the metrics in the first columns."""
    model, skip_reasons = result["generated"]["model"], result["left_blank"]
    precision_recall_counts = result.get("precision_recall_counts", {})
    return {
        **{name: settings[name] for name in ("model", "training_step", "steps", "guidance")},
        "metric": result["metric"],
        "distance": result["value"],
        **{name: result[name] for name in SECONDARY_METRICS},
        **settings,
        "reference_count": result["reference"].get("count"),
        "precision_recall_references": precision_recall_counts.get("reference"),
        "extractor": result["extractor"],
        "size": "{}x{}".format(*result["generated"]["size"]),
        "engine": f"{model['engine']} {model['precision']}",
        "psnr": model["psnr"],
        "fingerprint": model["fingerprint"],
        "grid": grid_path,
        "left_blank": " ".join(f"{name}: {reason}" for name, reason in skip_reasons.items()),
        "warnings": " ".join(result["warnings"]),
        "version": result["version"],
    }


def encode_csv(rows: Sequence[TableRow]) -> bytes:
    """Encodes `rows` as CSV with a UTF-8 byte order mark, which Excel requires.

    Python's readers prepend the mark to the first column's name, so that column is a row number.
    """
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(["row", *rows[0]])
    for row_number, row in enumerate(rows, 1):
        writer.writerow([row_number, *(_escape_cell(name, value) for name, value in row.items())])
    return buffer.getvalue().encode("utf-8-sig", "backslashreplace")


def _escape_cell(column: str, value: object) -> object:
    is_text = isinstance(value, str | Path) and column != "version"
    return f"'{value}" if is_text and NEEDS_ESCAPE_PATTERN.match(str(value)) else value


def render_plot(rows: Sequence[TableRow]) -> bytes:
    """Returns a PNG plot of the distance against the first swept column.

    Each combination of the other swept columns gets its own curve.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    swept_columns = [column for column in AXIS_LABEL_FORMATS if _is_swept(column, rows)]
    complete_columns = (
        column for column in swept_columns if all(row[column] is not None for row in rows)
    )
    x_column = next(complete_columns, "run")
    if len({row["run"] for row in rows}) > 1:
        swept_columns.append("run")
    label_columns = [column for column in reversed(swept_columns) if column != x_column]
    curves = defaultdict(list)
    for row in rows:
        curves[format_label(row, label_columns)].append((row[x_column], row["distance"]))
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(7, 4.5), layout="constrained")
        axes, handles = figure.subplots(), []
        for points in curves.values():
            if x_column == "run":
                names, distances = zip(*points, strict=True)
                handles += axes.plot(list(map(_escape_surrogates, names)), distances, "o")
            else:
                handles += axes.plot(*zip(*sorted(points), strict=True), "o-")
        if x_column == "run":
            axes.tick_params("x", labelrotation=20)
        elif x_column == "steps":
            axes.set_xticks(sorted({row["steps"] for row in rows}))
        axes.set(
            xlabel="model" if x_column == "run" else x_column.replace("_", " "),
            ylabel=f"{rows[0]['metric']}, {rows[0]['count']:,} images",
        )
        axes.grid(alpha=0.3)
        if len(curves) > 1:
            axes.legend(handles, list(map(_escape_surrogates, curves)))
        figure.savefig(file := io.BytesIO(), format="png", dpi=150)
    return file.getvalue()


def _is_swept(column: str, rows: Sequence[TableRow]) -> bool:
    """Returns whether `column` varies within one model, and not just between models' defaults."""
    return len({(row["run"], row[column]) for row in rows}) > len({row["run"] for row in rows})


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
