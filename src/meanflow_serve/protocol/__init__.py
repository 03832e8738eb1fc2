"""Types and constants shared by the server and its clients. Nothing here imports PyTorch."""
