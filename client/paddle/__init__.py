"""Watches PaddlePaddle."""
