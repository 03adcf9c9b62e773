"""The model in plain PyTorch: the kernel's reference, its prefill, and the backend without a GPU."""
