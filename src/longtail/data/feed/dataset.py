"""The rows of a run, as every rank sees them while rank 0 goes on parsing in the background."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.feed.parsing import Estimates, Input, Parser, Round
from longtail.data.feed.spool import Chunk, Spool, count_rows
from longtail.data.schema.columns import Label
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.rows import RecordLayout

_SPOOLS = ".train-rows", ".valid-rows"
_SECONDS_WAITED = 0.2


@dataclass
class Dataset:
    """`rounds` are those that have been asked for, so they are the same whatever the timing."""

    train: Spool
    valid: Spool
    estimates: Estimates
    in_rounds: bool
    joined: JoinedRows | None  # on rank 0
    _coming: deque[Future[Round]]
    _progress: Progress
    _team: Team
    rounds: list[Round] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        return self.rounds[-1].is_last

    @property
    def labels(self) -> tuple[Label, ...]:
        """They know more classes as more is read."""
        return self.rounds[-1].labels

    @property
    def train_chunks(self) -> list[Chunk]:
        return [chunk for each in self.rounds for chunk in each.train]

    @property
    def valid_chunks(self) -> list[Chunk]:
        return [chunk for each in self.rounds for chunk in each.valid]

    def await_round(self) -> None:
        """Adds the next round, unless that takes more than a moment. Collective."""
        if (arrived := self._team.lead(self._next)) is not None:
            self.add(arrived)

    def await_all(self) -> None:
        """Collective."""
        waiting, before = len(self._coming), count_rows(self.train_chunks)
        self._progress.start("Reading the other rows")
        while not self.is_whole:
            self.await_round()
            share = 1 - len(self._coming) / max(waiting, 1)
            self._progress.update(share, count_rows(self.train_chunks) - before)

    def _next(self) -> Round | None:
        for future in self._coming:
            if future.done():
                future.result()  # a bad row stops the run as soon as it is found
        is_ready = wait([self._coming[0]], _SECONDS_WAITED).done
        return self._coming.popleft().result() if is_ready else None

    def add(self, arrived: Round) -> None:
        self.rounds.append(arrived)
        for note in arrived.bad_rows.notes() if arrived.is_last else ():
            self._progress.note(note)


@contextmanager
def open_dataset(given: Input, folder: Path, progress: Progress, team: Team) -> Iterator[Dataset]:
    """Returns once the first round is parsed. Collective.

    The spools live in `folder`, since a system's temporary folder is often small or in RAM.
    """
    spools: list[Spool] = []
    coming: deque[Future[Round]] = deque()
    joined: JoinedRows | None = None

    def begin() -> tuple[Round, Estimates]:
        nonlocal joined
        parser = Parser(given, folder, progress)
        joined = parser.joined
        for name in _SPOOLS:
            (folder / name).unlink(missing_ok=True)  # left by ranks that were killed
            spool = Spool(folder, parser.layout, name if team.size > 1 else None)
            spools.append(stack.enter_context(closing(spool)))
        begun = parser.first_round(spools[0], spools[1])
        worker = ThreadPoolExecutor(1, "longtail-parser")
        stack.callback(worker.shutdown, cancel_futures=True)
        stack.callback(parser.cancel)
        coming.extend([worker.submit(parser.next_round) for _ in range(parser.rounds_left)])
        return begun

    with ExitStack() as stack:
        first, estimates = team.lead(begin)
        with suppress(FileNotFoundError):
            for name in _SPOOLS if team.rank else ():
                spool = Spool.open(folder, RecordLayout.of(estimates.schema), name)
                spools.append(stack.enter_context(closing(spool)))
        if not all(found := team.gather(len(spools) == len(_SPOOLS))):
            raise unshared_folder(folder, found.index(False))
        dataset = Dataset(
            spools[0], spools[1], estimates, given.in_rounds, joined, coming, progress, team
        )
        dataset.add(first)
        yield dataset


def unshared_folder(folder: Path, rank: int) -> InputError:
    return InputError(
        f"{folder} is not the same folder on ranks 0 and {rank}. Give --out a folder on a file "
        "system that all the hosts share."
    )
