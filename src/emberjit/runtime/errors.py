"""The errors that emberjit raises in the middle of a user's program."""


class Refusal(RuntimeError):
    """The program's `finally` blocks run, but it cannot swallow this."""


class FallbackError(Refusal):
    """Under `strict=True`, something would have run as plain Python."""
