from meanflow_serve.server.stages.noise import TritonPythonModel
