"""Quantised matrices: how we make them, and how published checkpoints store them."""
