"""The collectives that sharded tables use, and how one rank's error reaches the others."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from longtail.core import errors
from longtail.core.errors import InputError, LongtailError, PeerError


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError(
            "Lost touch with another rank: it died, or did not make the same call in time. Look at "
            f"that rank's own output, and start all ranks again from a checkpoint. ({error})"
        ) from error


class Arrival:
    """A tensor on its way here."""

    def __init__(self, tensor: Tensor, work: Any) -> None:
        self._tensor, self._work = tensor, work

    def wait(self) -> Tensor:
        with _explained():
            self._work.wait()
        return self._tensor


class Wire:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def send(self, tensor: Tensor, sizes_out: Sequence[int], sizes_in: Sequence[int]) -> Arrival:
        """Starts an all-to-all of a flat tensor. Sizes count elements, for each rank in turn."""
        tensor = tensor.to(self.device).view(-1)
        received = tensor.new_empty(sum(sizes_in))
        with _explained():
            work = dist.all_to_all_single(
                received, tensor, list(sizes_in), list(sizes_out), self.group, async_op=True
            )
        return Arrival(received, work)

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers. Each rank gives as many."""
        sizes = [len(numbers)] * self.size
        sent = torch.tensor([*numbers] * self.size, dtype=torch.int64, device="cpu")
        return self.send(sent, sizes, sizes).wait().view(self.size, -1).tolist()

    def exchange(self, objects: Sequence[Any]) -> list[Any]:
        """Sends plain data and host tensors, an object to each rank, and returns one from each."""
        buffer, sizes_out = io.BytesIO(), []
        for item in objects:
            own = io.BytesIO()
            torch.save(item, own)
            sizes_out.append(buffer.write(own.getbuffer()))
        ones = [1] * self.size
        sizes_in = self.send(torch.tensor(sizes_out), ones, ones).wait().tolist()
        payload = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        parts = self.send(payload, sizes_out, sizes_in).wait().cpu().split(sizes_in)  # type: ignore[no-untyped-call]
        return [torch.load(io.BytesIO(part.numpy().tobytes()), weights_only=True) for part in parts]

    def share(self, item: Any) -> list[Any]:
        return self.exchange([item] * self.size)

    def agree(self, error: Exception | None, numbers: Sequence[int] = ()) -> list[list[int]]:
        """Raises on every rank if any has an error. Otherwise it gathers their numbers."""
        reports = self.gather([error is not None, *numbers])
        if not any(report[0] for report in reports):
            return [report[1:] for report in reports]
        accounts = self.share(error and (type(error).__name__, str(error)))
        if error is not None:
            raise error
        rank, (name, text) = next((rank, own) for rank, own in enumerate(accounts) if own)
        # The same type everywhere, so that ranks which catch it stay in step.
        kind = getattr(errors, name, None)
        if isinstance(kind, type) and issubclass(kind, LongtailError):
            raise kind(f"On rank {rank}: {text}")
        raise PeerError(f"Rank {rank} failed with {name}: {text}")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Surrounds local work. If it fails on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.agree(error)
        self.agree(None)


def wire_for(group: dist.ProcessGroup | None, device: torch.device) -> Wire:
    if not dist.is_available() or not dist.is_initialized():
        raise InputError(
            "ShardedEmbeddings needs a process group: start the program with torchrun and call "
            "torch.distributed.init_process_group(), or use Embeddings in a single process."
        )
    if device.type == "cpu" and dist.get_backend(group) == "nccl":
        raise InputError("NCCL carries only tensors on a GPU; give device='cuda', or use gloo.")
    return Wire(group, device)
