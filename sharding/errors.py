"""The error that every package raises for bad input. It lives here because every package may import `sharding`."""


class UserError(ValueError):
    """A fault in the settings, data or rewards. Its message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
