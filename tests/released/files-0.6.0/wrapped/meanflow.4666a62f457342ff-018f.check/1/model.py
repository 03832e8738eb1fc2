from meanflow_serve.server.stages.check import TritonPythonModel
