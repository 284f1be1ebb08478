"""Checks the arguments from which a module is built."""

from collections import Counter
from collections.abc import Iterable
from numbers import Integral

import torch

from longtail.core.errors import InputError
from longtail.core.layout import WEIGHT_DTYPES
from longtail.core.storage import SSD
from longtail.core.table import Table
from longtail.rules.rule import Rule


def checked_tables(tables: Iterable[Table]) -> tuple[Table, ...]:
    checked = tuple(tables) if isinstance(tables, Iterable) else ()
    if not checked or not all(isinstance(table, Table) for table in checked):
        raise InputError("Give the tables as a list of one or more longtail.Table.")
    names = {
        "table": [table.name for table in checked],
        "feature": [feature for table in checked for feature in table.features],
    }
    for kind, all_names in names.items():
        if repeated := [name for name, count in Counter(all_names).items() if count > 1]:
            raise InputError(f"The {kind} {repeated[0]!r} is declared twice; rename one of them.")
    folders = Counter(
        ssd.path for ssd in {table.storage for table in checked} if isinstance(ssd, SSD)
    )
    if shared := [path for path, count in folders.items() if count > 1]:
        raise InputError(
            f"Tables name the folder {shared[0]} with different settings; give them one SSD, or "
            "a folder each."
        )
    return checked


def rules_of(tables: Iterable[Table], default: Rule | None) -> list[Rule | None]:
    """Each table's rule, or `None` if it is frozen."""
    declared = [(table, declared_rule(table, default)) for table in tables]
    return [rule if table.trainable else None for table, rule in declared]


def declared_rule(table: Table, default: Rule | None) -> Rule | None:
    """The rule by which the table learns whenever it is not frozen."""
    rule = default if table.rule is None else table.rule
    if not (rule is None or isinstance(rule, Rule)):
        raise InputError(
            f"The rule for table {table.name!r} is {rule!r}; give one such as "
            "longtail.rules.SGD(lr=0.1), or None to freeze the tables."
        )
    return rule


def checked_seed(seed: int) -> int:
    if not isinstance(seed, Integral):
        raise InputError(f"The seed is {seed!r}; give an integer.")
    return int(seed)


def checked_device(device: torch.device | str | int | None) -> torch.device:
    try:
        chosen = torch.get_default_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"{device!r} is not a device; give 'cpu' or 'cuda'.") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise InputError(f"Tables cannot be kept on {chosen.type!r}; give device='cpu' or 'cuda'.")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no GPU {str(chosen)!r}: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()}. Use device='cpu', or a CUDA build of torch on a "
            "machine with an NVIDIA GPU."
        )
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def checked_output_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in WEIGHT_DTYPES:
        raise InputError(
            f"Tables give float32, bfloat16 or float16, not {dtype}; convert their output instead."
        )
    return dtype
