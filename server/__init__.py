"""The server: the Triton process and its stages, the gRPC proxy and the HTTP gateway."""
