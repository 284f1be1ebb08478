"""Checkpoints that are replaced atomically and load under any placement."""

from longtail.checkpoint.loading import load
from longtail.checkpoint.saving import save

__all__ = ["load", "save"]
