"""The bundled Fashion-MNIST checkpoint."""
