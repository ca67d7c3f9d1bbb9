"""The PyTorch integration. It uses the torch that the program has loaded, and never imports one."""

from rankwatch.client.pytorch.groups import attach

__all__ = ["attach"]
