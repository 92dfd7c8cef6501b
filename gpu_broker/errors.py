"""The base of every error whose text is meant for the user."""


class UserError(Exception):
    """Its message names the cause and the cure, so it is shown without a traceback."""
