"""Resolves the settings of a run. Precedence: command-line options, TOML file, preset."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.decoder import resolve_vae_source
from meanflow_serve.protocol.spec import SD_VAE
from meanflow_serve.training.config import TrainingConfig

IMAGENET_IMAGE_COUNT = 1_281_167


def _create_imagenet_preset(
    model: str, epochs: int, omega: float, kappa: float, t_max: float
) -> dict[str, Any]:
    """Returns the MeanFlow paper's settings for ImageNet 256x256."""
    return {
        **{"model": model, "vae": SD_VAE, "size": 256, "flip": True, "objective": "mf"},
        **{"steps": epochs * IMAGENET_IMAGE_COUNT // 256, "batch_size": 256},
        **{"optimizer": "adam", "learning_rate": 1e-4, "clip": 0.0, "weight_init": "paper"},
        **{"omega": omega, "kappa": kappa, "t_max": t_max},
    }


PRESETS = {
    "quick": {"steps": 1200, "cooldown": 300, "max_size": 32},
    "imagenet-b4": _create_imagenet_preset("B/4", 80, 3.0, 0.0, 1.0),
    "imagenet-b2": _create_imagenet_preset("B/2", 240, 1.0, 0.5, 1.0),
    "imagenet-m2": _create_imagenet_preset("M/2", 240, 1.0, 0.5, 1.0),
    "imagenet-l2": _create_imagenet_preset("L/2", 240, 0.2, 0.92, 0.8),
    "imagenet-xl2": _create_imagenet_preset("XL/2", 240, 0.2, 0.92, 0.75),
}
CONFIG_KEYS = (*TrainingConfig.__annotations__, "preset", "latent")


def resolve_settings(options: dict[str, Any], config_path: Path | None) -> dict[str, Any]:
    """Validates and returns the TrainingConfig fields that the user set. None means unset."""
    settings = _read_config_file(config_path) if config_path else {}
    settings |= {key: options[key] for key in CONFIG_KEYS if options.get(key) is not None}
    preset = str(settings.pop("preset", "")).lower()
    if preset and preset not in PRESETS:
        raise MeanFlowError(f"Unknown preset {preset!r}. Use one of {', '.join(PRESETS)}.")
    settings = {**PRESETS.get(preset, {}), **settings}
    if not isinstance(latent := settings.pop("latent", False), bool):
        raise MeanFlowError(f"latent must be true or false, not {latent!r}.")
    if latent and "init" not in settings:
        settings.setdefault("vae", SD_VAE)
    if isinstance(names := settings.get("class_names"), str):
        settings["class_names"] = [name.strip() for name in names.split(",")]
    try:
        config = TypeAdapter(TrainingConfig).validate_python(settings)
    except ValidationError as error:
        detail = error.errors()[0]
        raise MeanFlowError(
            f"{detail['loc'][0]} = {detail['input']!r}: {detail['msg']}."
        ) from error
    settings = {key: getattr(config, key) for key in settings}
    normalizers = {"model": str.upper, "vae": resolve_vae_source}
    return settings | {
        key: normalizers[key](settings[key]) for key in normalizers if key in settings
    }


def _read_config_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise MeanFlowError(f"{path} is not a TOML file: {error}") from error
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise MeanFlowError(f"{path} has duplicate keys that differ only in case or in - and _.")
    for key in settings.keys() - CONFIG_KEYS:
        matches = difflib.get_close_matches(key, CONFIG_KEYS, 1)
        hint = f"Did you mean {matches[0]}?" if matches else f"Use {', '.join(CONFIG_KEYS)}."
        raise MeanFlowError(f"{path} has the unknown key {key!r}. {hint}")
    return settings
