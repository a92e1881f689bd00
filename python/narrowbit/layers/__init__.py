"""What runs inside an optimized model: its layers and its attention calls."""
