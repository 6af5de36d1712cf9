"""The library's own exceptions."""


class UnsupportedError(RuntimeError):
    """The call is valid, but the back end that was forced, or every back end, cannot serve it."""


class CacheFullError(ValueError):
    """A cache has no room for a change, and is as it was before."""
