"""Measures decode speed through the public Python API."""
