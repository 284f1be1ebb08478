"""`convert`, which puts tables behind the embedding modules of any model, and `revert`."""

from longtail.conversion.converting import convert, revert

__all__ = ["convert", "revert"]
