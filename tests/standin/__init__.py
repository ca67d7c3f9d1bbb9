"""Stand-ins for a GPU, for NCCL and for PyTorch's NCCL backend. They prove nothing about speed."""
