"""Follows operations on a GPU with CUDA events, for PyTorch's NCCL groups and our own alike."""
