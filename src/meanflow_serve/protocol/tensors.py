"""The name, dtype and shape of every tensor passed between a client, Triton and an engine.

    class_id, seed -> noise stage -> engine -> check stage -> image, fingerprint

Stored exports contain these tensor names, so they cannot change.
"""

CLASS_ID, SEED = PUBLIC_INPUTS = ("class_id", "seed")
IMAGE, FINGERPRINT = PUBLIC_OUTPUTS = ("image", "fingerprint")
NOISE, _ = ENGINE_INPUTS = ("noise", CLASS_ID)
PIXELS, FINITE = ENGINE_OUTPUTS = ("pixels", "finite")
# The noise stage outputs class_id under this name, so the engine runs only after its validation.
CHECKED_CLASS_ID = "checked_class_id"

# Each tensor's dtype, by its NumPy and PyTorch name.
DTYPES = {
    **dict.fromkeys((CLASS_ID, CHECKED_CLASS_ID, SEED), "int64"),
    **dict.fromkeys((PIXELS, IMAGE), "uint8"),
    NOISE: "float32",
    FINITE: "bool",
    FINGERPRINT: "object",
}
_TRITON_TYPE_OVERRIDES = {"float32": "FP32", "object": "STRING"}
TRITON_TYPES = {
    name: _TRITON_TYPE_OVERRIDES.get(dtype, dtype.upper()) for name, dtype in DTYPES.items()
}

Shape = tuple[int, ...]


def get_row_shape(name: str, noise_shape: Shape = (), image_shape: Shape = ()) -> Shape:
    """Returns the shape without the batch axis: [C,H,W] for noise, [H,W,C] for pixels, else [1]."""
    return {NOISE: noise_shape, PIXELS: image_shape, IMAGE: image_shape}.get(name, (1,))


def get_engine_input_shapes(batch_size: int, noise_shape: Shape) -> dict[str, Shape]:
    return {name: (batch_size, *get_row_shape(name, noise_shape)) for name in ENGINE_INPUTS}


def round_down_batch_size(limit: float) -> int:
    """Rounds `limit` down to a power of two, at least 1. Engines are compiled for those sizes."""
    return 1 << (max(1, int(limit)).bit_length() - 1)
