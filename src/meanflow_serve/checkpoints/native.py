"""The native checkpoint format: a ModelConfig, the EMA weights and optional training state."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from meanflow_serve.checkpoints.files import read_checkpoint_file
from meanflow_serve.checkpoints.limits import check_limit, check_transformer_limits
from meanflow_serve.errors import MeanFlowError, check_format_version, summarize_error
from meanflow_serve.model.networks.dit import Architecture, DiT
from meanflow_serve.protocol.spec import Guidance, Latents, Spec
from meanflow_serve.system.files import atomic_write

FORMAT_NAME = "meanflow-serve"
FORMAT_VERSION = 1


def is_native_checkpoint(content: object) -> bool:
    return isinstance(content, dict) and content.get("format") == FORMAT_NAME


@dataclass(frozen=True)
class ModelConfig:
    """Everything except the weights that is needed to sample. Stored under the key "card"."""

    architecture: Architecture
    class_names: tuple[str, ...]
    guidance: Guidance = field(default_factory=Guidance)
    latents: Latents | None = None

    @property
    def spec(self) -> Spec:
        suffix = " predicting x" if self.architecture.predicts == "x" else ""
        return Spec(
            f"DiT-{self.architecture}{suffix}", self.class_names, self.guidance, self.latents
        )


@dataclass(frozen=True)
class Checkpoint:
    model_config: ModelConfig
    ema: dict[str, Tensor]  # state dict of the EMA weights
    training: dict[str, Any] | None = None  # trainer state for resuming, with the raw weights

    def save(self, path: Path) -> None:
        content = {
            "format": FORMAT_NAME,
            "version": FORMAT_VERSION,
            "card": asdict(self.model_config),
            "ema": self.ema,
            "training": self.training,
        }
        with atomic_write(path) as file:
            torch.save(content, file)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        return cls.parse(read_checkpoint_file(path), path)

    @classmethod
    def parse(cls, content: Any, path: Path) -> "Checkpoint":
        if not is_native_checkpoint(content):
            raise MeanFlowError(f"{path} is not a checkpoint written by `meanflow train`.")
        check_format_version(path, "checkpoint", content.get("version"), FORMAT_VERSION)
        try:
            model_config = TypeAdapter(ModelConfig).validate_python(content["card"])
            return cls(model_config, dict(content["ema"]), content.get("training"))
        except (KeyError, TypeError, ValidationError) as error:
            raise MeanFlowError(
                f"{path} is a corrupt checkpoint: {summarize_error(error, 3)}"
            ) from error

    def build_network(self, weights: str = "ema") -> DiT:
        """Builds the network and strictly loads the "ema" or the "raw" weights."""
        state_dicts = {"ema": self.ema}
        if self.training:
            state_dicts["raw"] = self.training["weights"]
        if weights not in state_dicts:
            raise MeanFlowError(
                f"The checkpoint has no {weights!r} weights. "
                f"Set --weights to one of: {', '.join(state_dicts)}."
            )
        architecture = self.model_config.architecture
        class_count = len(self.model_config.class_names)
        check_transformer_limits(
            architecture.width,
            architecture.depth,
            architecture.patch,
            architecture.side,
            class_count,
        )
        try:
            with torch.device("meta"):
                network = DiT(architecture, class_count)
            check_limit("parameters", sum(weight.numel() for weight in network.parameters()))
            network.load_weights(state_dicts[weights], assign=True)
        except RuntimeError as error:
            raise MeanFlowError(
                "The checkpoint's tensors do not match its architecture: "
                f"{summarize_error(error, 3):.400}"
            ) from error
        return network.float().eval().requires_grad_(False)
