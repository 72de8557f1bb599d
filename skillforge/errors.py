"""The one kind of error that ends a script with a line and no traceback."""


class UserError(ValueError):
    """Something that the user can mend. The message is one line: the cause, then the remedy."""
