"""Putting whole models on the kernels."""
