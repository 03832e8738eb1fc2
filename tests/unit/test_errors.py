from meanflow_serve.errors import describe_root_cause


def test_describe_root_cause_reports_innermost_exception():
    error = RuntimeError("Failed to export. Next steps:\n- read on")
    error.__cause__ = KeyError("aten._fused_rms_norm")
    assert describe_root_cause(error) == "KeyError: 'aten._fused_rms_norm'"
