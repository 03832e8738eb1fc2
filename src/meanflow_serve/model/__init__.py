"""The generator and its components: the only implementation of image generation."""
