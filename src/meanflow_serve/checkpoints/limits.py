"""Limits on the sizes that a checkpoint declares, checked before any memory is allocated."""

from meanflow_serve.errors import MeanFlowError

# The largest published model has 1e9 parameters, 48 blocks and 1,024 patches of width 1,280.
# Each key is also the unit in the error message.
LIMITS = {
    "parameters": 4 * 10**9,
    "elements in one tensor": 10**9,
    "blocks": 256,
    "classes": 10**6,
    "patches per image": 2**16,
    "embedding dimensions": 2**13,
    "pixels per side": 2**12,
    "entries": 10**6,
    "levels of nesting": 100,
    "bytes of metadata": 2**28,
}


class CheckpointTooLargeError(MeanFlowError):
    """A checkpoint exceeds a limit. The caller prefixes the message with the file name."""


def check_limit(limit_name: str, count: int) -> None:
    if count > LIMITS[limit_name]:
        raise CheckpointTooLargeError(
            f"it has {count:,} {limit_name}, and the limit is {LIMITS[limit_name]:,}."
        )


def check_transformer_limits(
    width: int, depth: int, patch_size: int, input_size: int, class_count: int
) -> None:
    """Checks the dimensions that cost time or memory even on the meta device."""
    check_limit("embedding dimensions", width)
    check_limit("blocks", depth)
    check_limit("pixels per side", input_size)
    check_limit("patches per image", (input_size // patch_size) ** 2)
    check_limit("classes", class_count)
