import json

import pytest

from meanflow_serve.engines import ENGINES, LAYER_CONFIGS_FILE


@pytest.mark.parametrize(
    ("precision", "float_precision", "unsupported", "expected"),
    [
        ("bf16", "bf16", {"bf16"}, "fp32"),
        ("int8", "bf16", {"bf16"}, "int8"),
        ("int8", "fp32", {"int8"}, "int8"),
    ],
)
def test_openvino_fallback_precision(tmp_path, precision, float_precision, unsupported, expected):
    engine = ENGINES["openvino"]
    actual = engine.get_fallback_precision(tmp_path, precision, float_precision, unsupported)
    assert actual == expected


@pytest.mark.parametrize(
    ("formats", "expected"),
    [
        (["int7"], None),
        (["int8", "int7"], "int8"),
        (["int8", "int16"], "int16"),
        (["int8"], "fp32"),
    ],
)
def test_llvm_fallback_precision_depends_on_layer_formats(tmp_path, formats, expected):
    layer_configs = {f"{name}.weight": {"format": name} for name in formats}
    (tmp_path / LAYER_CONFIGS_FILE).write_text(json.dumps(layer_configs))
    assert ENGINES["llvm"].get_fallback_precision(tmp_path, "int8", "fp32", {"int8"}) == expected
