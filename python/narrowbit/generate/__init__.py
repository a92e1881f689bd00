"""Replaying the decoding steps of transformers' `generate`."""
