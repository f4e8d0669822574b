"""Errors that the command reports without a traceback."""


class UserError(Exception):
    """Its message names the cause and the fix."""
