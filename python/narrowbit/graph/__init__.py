"""Capturing and rewriting a model's graphs."""
