"""The one error that users are meant to see."""


class InputError(Exception):
    """Bad input or usage. The message names the cause and the next step; the command line exits with status 2."""
