"""gRPC clients and the bulk sampler. This package does not import PyTorch."""

from meanflow_serve.clients.client import AsyncClient, Batch, Client

__all__ = ["AsyncClient", "Batch", "Client"]
