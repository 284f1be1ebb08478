"""The log engine: append-only segments on disk, and an index of them in memory."""

from longtail.stores.log.engine import Log

__all__ = ["Log"]
