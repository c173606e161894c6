"""The errors that dali-pipes raises about a user's data."""


class DataError(ValueError):
    """A list, a folder or a saved state cannot be used. The message names it and the cause."""


class BrokenFile(Exception):
    """One file cannot give right pictures. The message is the reason, without the name."""
