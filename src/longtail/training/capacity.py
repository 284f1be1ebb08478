"""Tells a user, in the command's flags, that something does not fit."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from longtail.core.errors import CapacityError
from longtail.core.sizes import format_bytes
from longtail.core.table import Table
from longtail.training.config import Config
from longtail.training.placement import Full, Placement


def check_room(tables: Sequence[Table], run: Path) -> None:
    """A fixed table is saved whole, however few of its rows were trained."""
    needed = sum((table.rows or 0) * table.dim * table.dtype.itemsize for table in tables)
    if needed > (free := shutil.disk_usage(run).free):
        raise CapacityError(
            f"The saved tables would take {format_bytes(needed)}, and {run} has "
            f"{format_bytes(free)} free. Lower --dim, leave out or lower --buckets, or give "
            "another --out."
        )


def shown_budget(config: Config, placement: Placement) -> str:
    return f"--memory {config.memory or format_bytes(placement.budget.device).replace(' ', '')}"


def outgrown_warning(full: Full, config: Config, placement: Placement) -> str:
    limit, place = shown_budget(config, placement), "all on SSD"
    if full == Full.HOST:
        limit = f"--host-memory, at {format_bytes(placement.budget.host)} a rank"
    elif placement.budget.host and not config.is_all_on_ssd:
        place = "in host memory as far as they fit"
    return (
        f"Warning: the tables outgrew their estimate. To keep within {limit}, they are placed "
        f"again, {place}."
    )


def explained(error: Exception, config: Config, placement: Placement) -> CapacityError:
    """The library's remedies are for programs. This gives them as flags."""
    size, least = shown_budget(config, placement), vars(error).get("least_cache")
    if "most_cache" in vars(error):
        return CapacityError(f"{size} is more than there is. Give a smaller --memory.")
    if least is not None:
        # Twice that, since a later batch may have more rows, and one is prefetched.
        enough = math.ceil((placement.reserved + 2 * least) / 2**20)
        remedy = f"--memory {enough}MB or more" if least else "a larger --memory"
        return CapacityError(
            f"{size} leaves too small a cache for the rows of one batch. Give {remedy}, or lower "
            "--batch-size."
        )
    shortage = vars(error).get("shortage", "The tables do not fit in the device's memory.")
    bound = "lower --buckets" if config.buckets else "bound them with --buckets"
    if placement.ssd or placement.host or (config.device != "cpu" and not config.cuda_graph):
        return CapacityError(f"{shortage} Give a lower --memory, --dim or --batch-size.")
    return CapacityError(
        f"{shortage} Keep the tables on disk with --ssd DIR --memory SIZE, lower --dim, or {bound}."
    )
