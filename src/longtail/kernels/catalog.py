"""What kernels know about a module's tables, as arrays that one call can walk."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.core.block import Block
from longtail.core.errors import InputError
from longtail.core.layout import LAST_STEP, USES, WEIGHT, Field, RowLayout
from longtail.core.table import Table, Uniform
from longtail.kernels import generator
from longtail.kernels.interface import capturing
from longtail.rules.program import MAX_STATE_FIELDS, Program, trace
from longtail.rules.rule import Rule, flat_settings

# The weights, the state, and the two fields of usage.
MAX_FIELDS = 1 + MAX_STATE_FIELDS + 2

# Every field is 8 bytes wide, so that a GPU kernel can read an entry as a row of int64.
ENTRY = np.dtype(
    [
        ("dim", "i8"),
        ("rows", "i8"),  # where ids are slots, how many there are; otherwise 0
        ("grows", "i8"),
        ("key", "i8"),  # a row's key is mixed from key + id * id_factor
        ("id_factor", "i8"),
        ("first_column", "i8"),
        ("init_low", "f8"),
        ("init_spacing", "f8"),
        ("admit_after", "i8"),  # only the host reads these two
        ("admission_step", "i8"),
        ("ids", "i8"),  # address of each slot's id, or 0 where the slot is the id
        ("planes", "i8", (MAX_FIELDS,)),  # address of each field's values
    ],
    align=True,
)

# Slots are int32.
MAX_SLOTS = 2**31 - 1


class Signature(NamedTuple):
    """Tables with one signature share their compiled kernels."""

    layout: RowLayout
    program: Program | None
    """`None` for a frozen table."""
    full_dim: int
    """More than `dim` where other blocks hold the rest of each row."""

    @property
    def shares_sums(self) -> bool:
        """Whether the rule's sums over the row need the other blocks' columns."""
        return self.full_dim != self.dim and self.program is not None and self.program.stages > 0

    @property
    def dim(self) -> int:
        return self.layout.dim

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.fields[0].dtype


def signature_of(table: Table, rule: Rule | None, full_dim: int | None = None) -> Signature:
    weight, full_dim = Field(WEIGHT, table.dtype), full_dim or table.dim
    if rule is None:
        return Signature(RowLayout(table.dim, (weight,)), None, full_dim)
    usage = (USES, LAST_STEP) if table.track_usage else ()
    layout = RowLayout(table.dim, (weight, *rule.all_fields(), *usage))
    return Signature(layout, trace(rule, table.track_usage), full_dim)


class Catalog:
    """One entry, one row of settings and one step count for each table.

    The tensors keep their addresses for life, so a CUDA graph sees later changes to them.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        rules: Sequence[Rule | None],
        blocks: Sequence[Block],
        device: torch.device,
    ) -> None:
        self.tables, self.blocks = tuple(tables), tuple(blocks)
        self.device = device
        self.signatures = [
            signature_of(table, rule, block.full_dim)
            for table, rule, block in zip(tables, rules, blocks, strict=True)
        ]
        self.entries = np.zeros(len(tables), ENTRY)
        self.entries["dim"] = [table.dim for table in tables]
        self.entries["first_column"] = [block.first_column for block in blocks]
        self.entries["grows"] = [table.rows is None for table in tables]
        self.entries["admit_after"] = [table.admit_after for table in tables]
        self.has_admission = any(table.admit_after > 1 for table in tables)
        self._host_entries = torch.from_numpy(self.entries.view(np.int64).reshape(len(tables), -1))
        self.device_entries = self._host_entries.to(device)

        settings = [[] if rule is None else flat_settings(rule) for rule in rules]
        width = max(1, *map(len, settings))
        self._settings = np.array([row + [0.0] * (width - len(row)) for row in settings])
        self.settings = torch.from_numpy(self._settings).to(device)
        self.steps = torch.zeros(len(tables), dtype=torch.int64, device=device)
        self._steps_on_host = (
            self.steps.numpy() if self.steps.is_cpu else np.zeros(len(tables), int)
        )
        """Only admission reads these. Where it is used, the host decides on each step."""
        self.capacities = np.ones(len(tables), np.int64)
        self.origins: dict[int, tuple[int, Uniform]] = {}

    def trains(self, table: int) -> bool:
        return self.signatures[table].program is not None

    def give_rule(self, table: int, signature: Signature, rule: Rule) -> None:
        """Lets a frozen table learn, from step 0. Only here may `settings` move."""
        numbers = flat_settings(rule)
        if (lacking := len(numbers) - self.settings.shape[1]) > 0:
            self._settings = np.pad(self.settings.cpu().numpy(), ((0, 0), (0, lacking)))
            self.settings = torch.from_numpy(self._settings).to(self.device)
        for position, number in enumerate(numbers):
            self.set_setting(table, position, number)
        self.signatures[table] = signature
        self.set_step(table, 0)

    def set_step(self, table: int, step: int) -> None:
        self.steps[table].fill_(step)
        self._steps_on_host[table] = step

    def count_on_host(self, trains: Iterable[np.ndarray]) -> None:
        """Follows `Kernels.count_step`, given each routing's `trains`."""
        if self.has_admission and self.device.type != "cpu":
            self._steps_on_host += functools.reduce(np.maximum, trains)

    def set_origin(self, table: int, seed: int, init: Uniform) -> None:
        """Sets the seed and the range from which the table's first values come."""
        self.origins[table] = seed, init
        entry = self.entries[table]
        # A part of a fixed table sees `id // parts`. These two turn that back into the id's key.
        block = self.blocks[table]
        part, parts = (0, 1) if entry["grows"] else (block.part, block.parts)
        key = generator.table_key(seed, self.tables[table].name)
        entry["key"] = generator.signed(key + part * generator.GOLDEN_64)
        entry["id_factor"] = generator.signed(parts * generator.GOLDEN_64)
        entry["init_low"], entry["init_spacing"] = init.low, generator.spacing(init)

    def set_planes(self, table: int, planes: Sequence[Tensor], ids: Tensor | None) -> None:
        self.capacities[table] = len(planes[0])
        entry = self.entries[table]
        entry["planes"][: len(planes)] = [plane.data_ptr() for plane in planes]
        entry["ids"] = 0 if ids is None else ids.data_ptr()

    def start_admission(self) -> None:
        """Keys the draws by the present step counts, which change before a step's last pass."""
        if self.has_admission:
            self.entries["admission_step"] = self._steps_on_host

    def publish(self) -> None:
        """Makes changes to `entries` visible on the device."""
        if self.device.type != "cpu":
            self.device_entries.copy_(self._host_entries.pin_memory(), non_blocking=True)

    def set_setting(self, table: int, position: int, value: float | Tensor) -> None:
        """Position 0 is the learning rate. A tensor is read where it lies, with no wait."""
        if isinstance(value, Tensor) and value.is_cpu and self.device.type != "cpu":
            if capturing(self.device):
                raise InputError(
                    "The tables' lr is a CPU tensor, so a CUDA graph would not see it change. "
                    f"Put it on {self.device}, or give a number."
                )
            value = value.item()
        if isinstance(value, Tensor):
            self.settings[table, position].copy_(value.detach().reshape(()))
        elif self.device.type == "cpu":
            self._settings[table, position] = value
        else:
            self.settings[table, position].fill_(value)
