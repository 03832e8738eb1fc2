"""A served model's metadata, which is stored in its Triton configuration and returned by /info."""

from collections.abc import Collection

from pydantic import BaseModel, Field

from meanflow_serve.errors import InvalidInput
from meanflow_serve.protocol.inputs import DEFAULT_MODEL_NAME
from meanflow_serve.protocol.spec import Guidance, Latents, Rounding

# Ensemble configuration parameter: the ModelInfo, as JSON.
INFO_PARAMETER = "meanflow_info"
# Ensemble configuration parameter: the names of all models on the server, as JSON.
MODEL_NAMES_PARAMETER = "meanflow_models"
# Request parameter that marks a request as low-priority bulk work.
BULK_PARAMETER = "bulk"
# Upper limit on the queueing delay that bulk requests should add to other requests.
MAX_BULK_BACKLOG_SECONDS = 0.12
API_KEY_HEADER = "triton-grpc-protocol-api-key"
# Triton's error messages for a full queue and for a wrong API key.
QUEUE_FULL_MESSAGE = "Exceeds maximum queue size"
RESTRICTED_MESSAGE = "This protocol is restricted"
# Replaces gRPC's connection error, which refers to an internal socket.
RESTARTING_MESSAGE = "Triton is starting or restarting"


class ModelInfo(BaseModel):
    name: str
    description: str = Field(description="Model family and size.")
    fingerprint: str
    engine: str
    precision: str
    device: str
    max_batch: int
    max_queue: int | None = Field(None, description="Queue capacity in images. Set when served.")
    images_per_second: float | None = Field(None, description="Measured when the server starts.")
    psnr: float | None = Field(
        description="Minimum PSNR against float32 over the export's validation samples, in dB. "
        "Null for a TensorRT plan built without a GPU."
    )
    image_shape: tuple[int, int, int] = Field(description="Height, width, channels.")
    noise_shape: tuple[int, int, int] = Field(description="Channels, height, width.")
    weights: str
    steps: int
    guidance: Guidance | None = Field(description="Null if the checkpoint does not record it.")
    latents: Latents | None
    noise_scale: float
    rounding: Rounding
    assumed: dict[str, str] = Field(description="Assumed settings that the checkpoint omits.")
    num_classes: int
    class_names: tuple[str, ...]

    @property
    def throughput(self) -> float:
        """Images per second. If it was not measured, one batch per second is assumed."""
        return self.images_per_second or self.max_batch

    @property
    def engine_count(self) -> int:
        """The number of engine instances: one per GPU, or one on the CPU."""
        return len(self.device.split(","))

    @property
    def batch_seconds(self) -> float:
        return self.max_batch * self.engine_count / self.throughput

    @property
    def max_bulk_backlog(self) -> int:
        """Bulk requests are admitted only while fewer images than this are queued or running."""
        return max(2 * self.engine_count, int(self.throughput * MAX_BULK_BACKLOG_SECONDS))

    def __str__(self) -> str:
        height, width, _ = self.image_shape
        classes = f"{self.num_classes} classes" if self.num_classes > 1 else "unconditional"
        return (
            f"{self.name}: {self.description}, {width}x{height}, {classes}, {self.engine} "
            f"{self.precision} on {self.device}, batches of up to {self.max_batch}"
        )


def is_public_model(name: str) -> bool:
    """Returns whether clients may call the model. A name with a dot is an internal stage."""
    return "." not in name


def resolve_model_name(name: str | None, served_names: Collection[str]) -> str:
    """Validates `name`. None selects the only served model, or else DEFAULT_MODEL_NAME."""
    if name is None and len(served_names) == 1:
        return next(iter(served_names))
    if (resolved_name := DEFAULT_MODEL_NAME if name is None else name) in served_names:
        return resolved_name
    suffix = "" if name is None else f", not {name!r:.60}"
    raise InvalidInput(f"model must be one of {', '.join(sorted(served_names))}{suffix}")
