"""Errors that reach the user as one sentence."""


class UsageError(Exception):
    """Bad usage or config. Nothing was launched, and the exit status is 2."""
