"""Columns to ids, numbers and labels: `infer` chooses a `Schema`, and `encode` applies it."""

from longtail.data.schema.columns import Column, Feature, Label, Schema

__all__ = ["Column", "Feature", "Label", "Schema"]
