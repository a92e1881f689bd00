"""The names of our attention in transformers. Importing this imports nothing of that library."""

IMPLEMENTATION = "narrowbit"
"""Takes every module's attention."""
OPTIMIZED = "narrowbit_optimized"
"""Takes the attention of the modules that `optimize` gave settings."""
