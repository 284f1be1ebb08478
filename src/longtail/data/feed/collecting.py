"""Hands each rank's parser its lots, and tells every rank what they all gave."""

from collections import deque
from collections.abc import Sequence

from longtail.core.errors import relayed
from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.feed.parsing import Job, Parsed, Parser
from longtail.data.feed.rounds import Lot


class Collector:
    """Every rank makes the same calls, and those that return results are collective."""

    def __init__(self, parser: Parser, team: Team) -> None:
        self._parser, self._team = parser, team
        self._jobs: deque[range] = deque()  # as their lots' numbers
        self._parsed: dict[int, Parsed] = {}
        self._end = self._bytes = 0
        self._read = self._read_before = 0.0, 0

    @property
    def done(self) -> tuple[float, int]:
        """The share that has been read, and its rows, since there was last nothing to do."""
        (size, rows), (size_before, rows_before) = self._read, self._read_before
        return min((size - size_before) / max(self._bytes, 1), 1), rows - rows_before

    def submit(self, job: Job, lots: Sequence[Lot]) -> None:
        """Their numbers go on from those of the last job."""
        if not self._jobs:
            self._read_before, self._bytes = self._read, 0
        self._jobs.append(numbers := range(self._end, self._end + len(lots)))
        self._end, self._bytes = numbers.stop, self._bytes + sum(lot.size for lot in lots)
        self._parser.submit(job, [lot for lot in lots if lot.rank == self._team.rank], self._end)

    def awaited(self, task: str, progress: Progress) -> list[Parsed]:
        """The lots of the one job in hand."""
        progress.start(task)
        while not (jobs := self.finished(waits=True)):
            progress.update(*self.done)
        progress.update(*self.done)
        return jobs[0]

    def finished(self, waits: bool) -> list[list[Parsed]]:
        """The lots of each job that every rank has finished, after a moment at most."""
        if not self._jobs:
            return []
        reached, jobs = self._exchange_news(self._jobs[0].stop if waits else 0), []
        while self._jobs and self._jobs[0].stop <= reached:
            jobs.append([self._parsed.pop(number) for number in self._jobs.popleft()])
        return jobs

    def _exchange_news(self, awaited: float) -> int:
        """Returns the first lot that is not done. A failure is raised once it is known to be the
        first, as one process would have met it."""
        while True:
            news = self._team.gather(self._parser.news(awaited))
            for own in news:
                self._parsed |= own.parsed
            self._read = sum(own.bytes for own in news), sum(own.rows for own in news)
            rank = min(range(len(news)), key=lambda at: (news[at].reached, not news[at].failure))
            if failure := news[rank].failure:
                if rank == self._team.rank and self._parser.failure:
                    raise self._parser.failure
                raise relayed(failure, None if failure[0] == "InputError" else rank)
            if not (failed := [own.reached for own in news if own.failure]):
                return news[rank].reached
            awaited = min(failed)
