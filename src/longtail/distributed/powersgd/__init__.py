"""Dense gradients sent as low-rank factors. `low_rank.py` holds the whole method."""

from longtail.distributed.powersgd.hook import PowerSGD

__all__ = ["PowerSGD"]
