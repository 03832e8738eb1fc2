import pytest

from meanflow_serve import MeanFlowError
from meanflow_serve.engines.failures import raise_if_programming_error
from meanflow_serve.system.processes import UnexpectedChildError

PACKAGE_MODULE, LIBRARY_MODULE = "meanflow_serve.export.builder", "openvino.runtime"


def add_traceback(error, module_name):
    """Returns `error` with a traceback whose innermost frame is in `module_name`."""
    with pytest.raises(type(error)):
        exec("raise error", {"__name__": module_name, "error": error})
    return error


def is_reraised(error):
    try:
        raise_if_programming_error(error)
    except type(error):
        return True
    return False


@pytest.mark.parametrize(
    "error_type", [TypeError, AttributeError, NameError, AssertionError, KeyError, ValueError]
)
def test_error_is_reraised_only_if_this_package_raised_it(error_type):
    assert is_reraised(add_traceback(error_type(), PACKAGE_MODULE))
    assert not is_reraised(add_traceback(error_type(), LIBRARY_MODULE))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error"),
        MemoryError(),
        OSError(),
        MeanFlowError("unsupported model"),
        TypeError("pybind11::init(): factory function returned nullptr"),
        ModuleNotFoundError(name="openvino"),
    ],
    ids=repr,
)
def test_runtime_failure_without_library_frame_is_not_reraised(error):
    assert not is_reraised(add_traceback(error, PACKAGE_MODULE))


@pytest.mark.parametrize(
    ("wrapper_type", "expected"), [(RuntimeError, True), (MeanFlowError, False)]
)
def test_wrapped_error_is_reraised_unless_handled_deliberately(wrapper_type, expected):
    wrapper = wrapper_type()
    wrapper.__cause__ = add_traceback(TypeError(), PACKAGE_MODULE)
    assert is_reraised(wrapper) == expected


def test_child_error_and_internal_import_error_are_reraised():
    assert is_reraised(UnexpectedChildError("the child raised TypeError"))
    assert is_reraised(ImportError(name=PACKAGE_MODULE))
