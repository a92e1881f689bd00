"""The operations on tensors, and PyTorch's operators for them."""
