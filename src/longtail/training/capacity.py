"""Tells a user, in the command's flags, that something does not fit."""

import math
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from longtail.core.errors import CapacityError
from longtail.core.sizes import format_bytes
from longtail.core.table import Table
from longtail.training.config import DEFAULT_CACHE, Config
from longtail.training.placement import Placement


def check_room(tables: Sequence[Table], run: Path) -> None:
    """A fixed table is saved whole, however few of its rows were trained."""
    needed = sum((table.rows or 0) * table.dim * table.dtype.itemsize for table in tables)
    if needed > (free := shutil.disk_usage(run).free):
        raise CapacityError(
            f"The saved tables would take {format_bytes(needed)}, and {run} has "
            f"{format_bytes(free)} free. Lower --dim, leave out or lower --buckets, or give "
            "another --out."
        )


def explained(error: Exception, config: Config, placement: Placement) -> CapacityError:
    """The library's remedies are for programs. This gives them as flags."""
    text = str(error)
    if placement.ssd is not None and "cache" in text:
        size = f"--memory {config.memory or DEFAULT_CACHE}"
        if "smaller cache" in text:
            return CapacityError(f"{size} is more than there is. Give a smaller --memory.")
        remedy = "a larger --memory"
        if least := re.search(r"cache=(\d+)", text):
            # Twice that, since a later batch may have more rows, and one is prefetched.
            remedy = (
                f"--memory {math.ceil((placement.reserved + 2 * int(least[1])) / 2**20)}MB or more"
            )
        return CapacityError(
            f"{size} leaves too small a cache for the rows of one batch. Give {remedy}, or lower "
            "--batch-size."
        )
    cause = text.partition(". ")[0].partition("; ")[0].rstrip(".")
    bound = "lower --buckets" if config.buckets else "bound them with --buckets"
    if placement.ssd is not None:
        return CapacityError(f"{cause}. Lower --memory, --dim or --batch-size.")
    return CapacityError(
        f"{cause}. Keep the tables on disk with --ssd DIR --memory SIZE, lower --dim, or {bound}."
    )
