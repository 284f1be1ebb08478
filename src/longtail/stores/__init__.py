"""Stores keep rows, and turn ids into the slots that kernels see."""
