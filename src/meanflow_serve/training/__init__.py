"""The reference trainer for MeanFlow models."""
