"""The library's own exception."""


class UnsupportedError(RuntimeError):
    """The call is valid, but the back end that was forced cannot serve it."""
