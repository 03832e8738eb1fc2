"""The HTTP gateway. It communicates with Triton only through gRPC."""
