"""The error for a wrong option, which any layer may find."""


class OptionError(ValueError, TypeError):
    """A misspelt, out-of-range or conflicting option.

    It is both of the errors that torch's optimizers raise for these.
    """
