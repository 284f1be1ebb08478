"""The model that answers, and taking up the next one when its folder changes."""

import gc
import logging
import os
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from longtail.core.devices import usable_device
from longtail.core.errors import InputError, LongtailError
from longtail.core.progress import Progress
from longtail.runs.checksums import bytes_in
from longtail.runs.run import MANIFEST, WEIGHTS
from longtail.runs.verifying import check_file
from longtail.runs.weights import weight_path
from longtail.serving.predictor import Predictor
from longtail.serving.server.settings import ServerSettings

BYTES_CHECKED = 16 << 30  # of files that are new
_TRIES_AT_THE_START = 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    predictor: Predictor
    version: str
    folder: Path
    since: float


class LiveModel:
    """A request reads `served` once, and so keeps one whole model whatever happens meanwhile."""

    served: Served

    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._checked = settings, set[Hashable]()
        self._device = usable_device(settings.device)
        self._failure: tuple[Hashable, str] | None = None  # the files' state, and the cause
        self._has_retired = self._has_warned = False
        self.is_stale = False
        """Whether the folder holds something newer, which cannot be used."""
        for _ in range(_TRIES_AT_THE_START):
            self._manifest = self._manifest_state()
            try:
                self.served = self._opened()
            except (LongtailError, OSError):
                if self._manifest_state() == self._manifest:
                    raise
            if self._manifest_state() == self._manifest:
                return
        raise InputError(f"{settings.folder} changes faster than it can be opened. Try again.")

    def refresh(self) -> None:
        """Looks at the folder once. Call it from one thread."""
        if self._has_retired:  # Its files, though deleted, fill the disk while they are mapped.
            self._has_retired = False
            gc.collect()
        manifest = self._manifest_state()
        if manifest != self._manifest:
            self._manifest, self._has_warned = manifest, False
        elif self._failure is None:
            return
        files = self._files_state()
        if self._failure and self._failure[0] == (manifest, files):
            # Only on this second look, since a folder that is being replaced is briefly not whole.
            if not self._has_warned:
                self._has_warned, self.is_stale, kept = True, True, self.served.version
                _log.warning("Warning: still serving model %s. %s", kept, self._failure[1])
            return
        try:
            served = self._opened()
        except Exception as error:  # Whatever a new model does, the old one must go on.
            cause = str(error) if isinstance(error, LongtailError) else repr(error)
            self._failure = (manifest, files), cause
            return
        if self._manifest_state() != manifest:  # so its files may be of two models
            return
        if served.version != self.served.version or self.is_stale:
            _log.info("Now serving model %s.", served.version)
        self.served, self._failure, self.is_stale, self._has_retired = served, None, False, True

    def _opened(self) -> Served:
        folder = self._settings.folder.resolve()  # once, since a link may be swapped meanwhile
        predictor = Predictor(
            folder, self._settings.model, join=self._settings.join, device=self._device
        )
        self._check(predictor)
        _warm_up(predictor)
        return Served(predictor, predictor.run.model_version, folder, time.time())

    def _check(self, predictor: Predictor) -> None:
        """The smallest files first. Those that the last model had, by links, are not read again."""
        run, weights = predictor.run, predictor.weights
        checked, left = set[Hashable](), BYTES_CHECKED
        for name, sections in sorted(run.checksums.items(), key=lambda own: bytes_in(own[1])):
            state = _state(weight_path(weights, name)), sections
            if state not in self._checked:
                if (left := left - bytes_in(sections)) < 0:
                    _log.warning("Warning: %s is too large to check for damage here.", name)
                    continue
                check_file(run, weights, name)
            checked.add(state)
        self._checked = checked

    def _manifest_state(self) -> Hashable:
        folder = Path(os.path.realpath(self._settings.folder))
        return folder, _state(folder / MANIFEST)

    def _files_state(self) -> Hashable:
        """Of all that could mend a model while its manifest stays."""
        files = [Path(own.rpartition(":")[0]) for own in self._settings.join if ":" in own]
        files += map(Path, self._settings.join)
        with suppress(OSError):
            for weights in self._settings.folder.iterdir():
                files += weights.iterdir() if WEIGHTS.fullmatch(weights.name) else ()
        return frozenset((path, _state(path)) for path in files)


def _state(path: Path) -> Hashable:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode


def _warm_up(predictor: Predictor) -> None:
    """Loads the kernels and computes the items' vectors, so that no request waits for them."""
    if predictor.run.schema.events:
        for item in predictor.recommend(history=[], k=1).items:
            predictor.recommend(history=[item], k=1)
        _ = predictor.recommender((), Progress()).retriever.item_vectors
        return
    for missing in (None, ""):
        row = dict.fromkeys(predictor.joined.plan(()).columns, missing)
        predictor.scores_and_doubts(None, [row], "a row of missing values")
