"""A fake TensorRT runtime. The plan is real, and ONNX Runtime runs its graph via raw addresses.

Each fake allows only the attributes of the real class, and asserts NVIDIA's API requirements.
"""

import ctypes
import os
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx as trt

from meanflow_serve.engines import ONNX_FILE, onnx_runtime, tensor_rt
from meanflow_serve.export import trt_plan
from meanflow_serve.protocol.tensors import ENGINE_INPUTS, ENGINE_OUTPUTS


class StrictFake:
    real_class = None

    def __getattribute__(self, name):
        assert name.startswith("_") or hasattr(type(self).real_class, name), name
        return super().__getattribute__(name)

    def __setattr__(self, name, value):
        assert name.startswith("_") or hasattr(type(self).real_class, name), name
        super().__setattr__(name, value)


class FakeRuntimeConfig(StrictFake):
    real_class = trt.IRuntimeConfig
    dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return object()

    def set_runtime_cache(self, cache):
        return True


class FakeExecutionContext(StrictFake):
    real_class = trt.IExecutionContext
    _profile = 0

    def __init__(self, session, enqueue):
        self._session, self._enqueue, self._shapes, self._addresses = session, enqueue, {}, {}

    def set_device_memory(self, address, size):
        self._memory = size

    def set_optimization_profile_async(self, index, stream):
        assert not self._shapes, "a profile must be selected before the input shapes are set"
        self._profile = index
        return index < FakeCudaEngine.num_optimization_profiles

    def set_input_shape(self, name, shape):
        assert (self._profile == 1) == (shape[0] == 1), "profile 1 is tuned for batch size 1"
        self._shapes[name] = shape
        return True

    def get_tensor_shape(self, name):
        declared_shape = self._session.get_outputs()[ENGINE_OUTPUTS.index(name)].shape
        return (self._shapes["noise"][0], *declared_shape[1:])

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def is_stream_capturable(self, stream):
        return "NOT_CAPTURABLE" not in os.environ

    def execute_async_v3(self, stream):
        assert self._memory >= FakeCudaEngine.device_memory_size_v2
        shapes = self._shapes | {name: self.get_tensor_shape(name) for name in ENGINE_OUTPUTS}
        element_types = (ctypes.c_float, ctypes.c_int64, ctypes.c_uint8, ctypes.c_bool)
        arrays = {
            name: np.ctypeslib.as_array(
                ctypes.cast(self._addresses[name], ctypes.POINTER(element_type)), shapes[name]
            )
            for name, element_type in zip(
                ENGINE_INPUTS + ENGINE_OUTPUTS, element_types, strict=True
            )
        }

        def run_session():
            results = self._session.run(
                ENGINE_OUTPUTS, {name: arrays[name] for name in ENGINE_INPUTS}
            )
            for name, result in zip(ENGINE_OUTPUTS, results, strict=True):
                arrays[name][...] = result

        return self._enqueue(run_session, capturable=self.is_stream_capturable(stream))


class FakeCudaEngine(StrictFake):
    real_class = trt.ICudaEngine
    device_memory_size_v2 = 1024
    num_optimization_profiles = 2

    def __init__(self, session, enqueue):
        self._session, self._enqueue = session, enqueue

    def create_runtime_config(self):
        return FakeRuntimeConfig()

    def create_execution_context(self, config):
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        assert config.dynamic_shapes_kernel_specialization_strategy == eager
        assert config._strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return FakeExecutionContext(self._session, self._enqueue)


def install_fakes(torch, make_proxy, enqueue):
    real_load_engine, loaded_paths = tensor_rt.load_engine, []

    def deserialize_engine(content):
        return FakeCudaEngine(
            onnx_runtime.ort.InferenceSession(loaded_paths[-1].with_name(ONNX_FILE)), enqueue
        )

    def load_and_record_path(path, setup):
        loaded_paths.append(path)
        return real_load_engine(path, setup)

    library = make_proxy(
        trt,
        Runtime=lambda logger: SimpleNamespace(
            deserialize_cuda_engine=deserialize_engine,
            engine_header_size=64,
            get_engine_validity=lambda header: (trt.EngineValidity.VALID, 0),
        ),
        ComputeCapability=SimpleNamespace(CURRENT=trt.ComputeCapability.SM89),
    )
    tensor_rt.import_library = lambda device, name=None: library
    tensor_rt.load_engine, trt_plan.torch = load_and_record_path, torch
    onnx_runtime.GPU_PROVIDER = "CPUExecutionProvider"
