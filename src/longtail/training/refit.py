"""The last fit: from the start again, on the held-out rows too, for the best number of epochs."""

import time

from longtail.core.errors import InputError, NonFiniteGradientError
from longtail.training.learner import Learner
from longtail.training.placement import Placement
from longtail.training.resuming import REFIT_CHECKPOINT, Position
from longtail.training.setup import Setup
from longtail.training.trainer import Trainer


class Refitter(Trainer):
    """It has a checkpoint of its own, so that the first fit can still be given more epochs.

    The run keeps the first fit's figures, which are from rows that it had not fitted.
    """

    CHECKPOINT, FITS_VALIDATION = REFIT_CHECKPOINT, True

    def __init__(
        self,
        setup: Setup,
        learner: Learner,
        placement: Placement,
        saved: Position | None,
        first: Position,
    ) -> None:
        super().__init__(setup, learner, placement, saved)
        at = self.position
        at.log, at.best, at.calibration = first.log, first.best, first.calibration
        at.tempering = first.tempering

    def _run_epochs(self) -> None:
        at = self.position
        epochs, self._started = at.best["best_epoch"], time.perf_counter()
        self._progress.note(f"Fitting again, up to epoch {epochs}, with the held-out rows too.")
        try:
            self._train_epoch()
            while not self._is_last():
                at.begin_next_epoch()
                self._train_epoch()
        except NonFiniteGradientError as error:
            raise InputError(
                "The last fit diverged. Start again with a lower --lr or --no-refit."
            ) from error
        at.best = at.best | self._evictor.figures(at.removed)
        self._progress.start("Saving")
        self._saver.commit(with_weights=True, refit=True)

    def _is_last(self) -> bool:
        return bool(self.position.epoch >= self.position.best["best_epoch"])

    def _is_worth_saving(self) -> bool:
        return self._is_last()
