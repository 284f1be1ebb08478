"""Optimizers for the dense half of a model, and a way to step them with the tables'."""

from longtail.optim.asgd import ASGD
from longtail.optim.combined import combine

__all__ = ["ASGD", "combine"]
