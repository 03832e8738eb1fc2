"""The gRPC proxy: authorizes each call and forwards it to Triton's private Unix socket."""
