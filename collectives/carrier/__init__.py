"""The micro-step carrier."""
