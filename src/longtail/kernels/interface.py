"""The one interface behind which the CPU's and the GPU's kernels stand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from longtail.kernels.memory import CPU
from longtail.kernels.routing import Outputs, Routing

ABSENT = -1
"""The slot of an id that has no row."""
UNADMITTED = -5
"""The slot of an id that has no row, and will get none in this step. It gives zeros."""

# A run of new rows: `count` slots from `slot`, for the ids from `position` in an array of ids.
NEW_ROWS = np.dtype([(name, "i8") for name in ("table", "slot", "count", "position")], align=True)
# `rows` x `width` values, from an element of one flat tensor to an element of another. One that
# `adds` follows a strip with the same target and shape, and is added to it.
_STRIP_FIELDS = ("source", "source_stride", "target", "target_stride", "rows", "width", "adds")
STRIP = np.dtype([(name, "i8") for name in _STRIP_FIELDS], align=True)


@dataclass(slots=True)
class KernelBatch:
    """A batch as kernels see it. Nothing in it is shared with the caller's tensors."""

    routing: Routing
    offsets: Tensor
    """int64, checked."""
    weights: Tensor | None
    """float32."""
    slots: Tensor
    """int32, one for each id. The stores fill it in."""
    ids: Tensor | None = None
    """int64. Kept only if some table's slots are not its ids."""


class Gradient(NamedTuple):
    """The gradient of one lookup, waiting for a step."""

    batch: KernelBatch
    packed: Tensor
    """float32, feature after feature, and already divided by the length for a mean."""


class Kernels(Protocol):
    """All the work on rows, for all the tables of one catalog."""

    asynchronous: bool
    """Whether calls return before their work is done, so that faults surface in `check`."""

    def checked_offsets(self, offsets: Tensor, id_count: int) -> Tensor:
        """Returns an int64 copy, which rises from 0 to `id_count`."""

    def use_ids_as_slots(self, batch: KernelBatch, ids: Tensor) -> None:
        """Fills in the slots of fixed tables, checking that each id is in range."""

    def create_rows(self, new_rows: np.ndarray, ids: Tensor | None) -> None:
        """Writes first values, and each slot's id from the host's `ids`, if slots are not ids."""

    def pool(self, batch: KernelBatch, outputs: Outputs, training: bool) -> None:
        """Fills `outputs`.

        An absent row gives its first value. In a growing table it gives zeros instead, unless
        both `training` and its route trains.
        """

    def weight_gradient(self, batch: KernelBatch, grads: Outputs, training: bool) -> Tensor:
        """Returns the gradient of the per-id weights."""

    def pack(
        self,
        batch: KernelBatch,
        grads: Outputs,
        health: Tensor,
        parts: Sequence[Tensor] = (),
        packed: Tensor | None = None,
    ) -> Tensor:
        """Copies the gradient, and sets `health` to NaN if any of it that counts is not finite.

        `parts`, one contiguous tensor for each sequence feature, may stand for `grads.sequences`.
        The copy goes into `packed`, if that is given.
        """

    def add_gradients(
        self, batch: KernelBatch, grads: Outputs, health: Tensor, parts: Sequence[Tensor]
    ) -> None:
        """Adds each id's gradient to its row, in float32 tables whose rule is `SGD(1.0)`.

        `health` and `parts` are as in `pack`.
        """

    def copy_strips(self, source: Tensor, target: Tensor, listed: np.ndarray) -> None:
        """Both are contiguous float32, and `listed` has `STRIP` records.

        A strip's source may lie in other memory of the device, as far from `source` as it says.
        """

    def squared_norm(self, gradients: Sequence[Gradient]) -> Tensor:
        """The sum of the squares of every row's summed gradient, in float64."""

    def count_step(self, routings: Sequence[Routing], scale: Tensor, raises: bool) -> None:
        """Adds one to the steps of each table that one of the routings trains.

        A `scale` that is not finite skips the step, and with `raises` that is a fault.
        """

    def sum_stage(
        self, gradients: Sequence[Gradient], scale: Tensor, sums: Tensor, stage: int
    ) -> None:
        """Takes one stage's sums over the columns held here, for the tables that share sums.

        `sums` is float32 `[a program's sums, all the gradients' ids]`. A row uses the place of its
        first occurrence. The caller adds other blocks' sums before the next stage or `update`.
        """

    def update(self, gradients: Sequence[Gradient], scale: Tensor, sums: Tensor | None) -> None:
        """Updates each row that has a slot once, unless `count_step` skipped the step.

        The next `pack` may reuse the gradients' memory.
        """

    def check(self, wait: bool) -> None:
        """Raises for a fault that an earlier asynchronous call met."""

    def has_fault(self) -> Tensor:
        """Whether `check` will raise, as a 0-dim tensor that stays on the device."""


def strips_of(**fields: np.ndarray | int) -> np.ndarray:
    strips = np.zeros(np.size(fields["width"]), STRIP)
    for name, values in fields.items():
        strips[name] = values
    return strips


def capturing(device: torch.device) -> bool:
    return device != CPU and torch.cuda.is_current_stream_capturing()
