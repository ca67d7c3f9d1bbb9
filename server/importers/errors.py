"""Why an import gives no verdict. Each message is for the user, and names the file."""

from rankwatch.protocol.blocks import FormatError, TooLargeError

__all__ = ["MALFORMED", "FormatError", "TooLargeError", "UnusableError"]

# What reading a document raises when a field is absent, or is not what its format says.
MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


class UnusableError(Exception):
    """The files as a whole cannot be judged: none is readable, or they are ambiguous."""
