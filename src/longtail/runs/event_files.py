"""The histories and vocabularies that a run keeps in order to recommend."""

from pathlib import Path

from longtail.data.events.log import ITEMS, USERS, EventLog
from longtail.runs.run import Run
from longtail.runs.weights import WeightFile, damaged, map_weights


def event_files(log: EventLog) -> list[WeightFile]:
    return [WeightFile.of(name, arrays) for name, arrays in log.files().items()]


def open_event_log(run: Run, weights: Path) -> EventLog:
    assert run.schema.events is not None
    files = {name: map_weights(weights, name) for name in (USERS, ITEMS)}
    try:
        return EventLog.restored(files, run.schema.events)
    except (ValueError, LookupError) as error:
        raise damaged(weights, f"its users and items do not fit each other: {error}") from error
