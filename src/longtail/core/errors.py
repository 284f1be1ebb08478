"""The errors that a user can cause. Each message names the cause and the remedy."""


class LongtailError(Exception):
    """Base of every error that longtail raises on purpose."""


class InputError(LongtailError, ValueError):
    """A setting, an argument or a file cannot be used as given."""


class IdError(InputError, IndexError):
    """An id lies outside its fixed table."""


class CapacityError(LongtailError, MemoryError):
    """A table does not fit where it was placed."""


class NonFiniteGradientError(LongtailError, FloatingPointError):
    """A step was refused because its gradient holds NaN or infinity."""


class StorageError(LongtailError, OSError):
    """A folder of rows or a checkpoint cannot be opened, read or written."""


class PeerError(LongtailError, RuntimeError):
    """Another rank failed, died, or is not doing what this one does."""
