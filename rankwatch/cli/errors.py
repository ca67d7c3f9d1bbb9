"""The one exception that the command line prints as a line instead of a traceback."""


class UserError(Exception):
    """Something that the user can put right. `main` prints it and exits with status 2."""
