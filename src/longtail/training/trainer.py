"""The loop: epochs, validation, early stopping and checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from longtail.checkpoint import load, save
from longtail.core.errors import InputError, NonFiniteGradientError
from longtail.data.feed.batches import Batch
from longtail.runs.run import CHECKPOINT
from longtail.training.bounds import Evictor
from longtail.training.graph import GraphedStep
from longtail.training.learner import Learner
from longtail.training.placement import Full, Placement
from longtail.training.resuming import POSITION, Position
from longtail.training.saving import Saver
from longtail.training.setup import Setup
from longtail.training.stopping import Interrupted
from longtail.training.traffic import SsdTraffic
from longtail.training.training_set import Validation, finite
from longtail.training.warm_start import take_over, warm_up

_STEPS_BETWEEN_WEIGHINGS = 8
_SECONDS_BETWEEN_MEETINGS = 0.1
_SECONDS_AT_RISK = 10
_LEAST_GAIN = 3e-4  # of the loss. A smaller one is noise, and not worth another epoch in each fit.


class Outgrown(Exception):
    """The tables' memory passed its allowance. A `checkpoint` holds them, if they have learnt."""

    def __init__(self, full: Full, checkpoint: str | None = None) -> None:
        self.full, self.checkpoint = full, checkpoint


class Trainer:
    """An epoch's checkpoint comes before its validation, so the saved model is never further on
    than the checkpoint's epoch, and resuming can always write it again."""

    CHECKPOINT, FITS_VALIDATION = CHECKPOINT, False

    def __init__(
        self, setup: Setup, learner: Learner, placement: Placement, saved: Position | None
    ) -> None:
        self._setup, self._config = setup, setup.config
        self._team, self._progress = setup.team, setup.progress
        self._learner, self.position, self._placement = learner, Position(), placement
        self.objects: dict[str, Any] = {
            POSITION: self.position,
            **learner.objects,
            **learner.averaging.objects,
        }
        self._generator = (
            torch.cuda.default_generators[learner.device.index]
            if learner.device.type == "cuda"
            else torch.default_generator
        )
        self._traffic = SsdTraffic(learner.embeddings, setup.team)
        self._fit = setup.data.fit(setup.run, setup.network, setup.recipe, self.FITS_VALIDATION)
        self._saver = Saver(setup, learner, self._fit, self.position)
        self._step: Callable[[Batch, Batch | None], torch.Tensor] = learner.step
        if setup.config.cuda_graph:
            graphed = GraphedStep(learner.step, learner.device, setup.recipe.batch_size)
            self._step = lambda batch, _: graphed(batch)
        if saved is not None:
            self._restore(saved)
        elif setup.origin:
            take_over(setup.origin, setup, learner)
            self.position.origin = setup.origin.identity
        self._evictor = Evictor(setup, learner.embeddings)
        if saved is None and setup.origin and not setup.origin.checkpoint:
            self._generator.manual_seed(hash((setup.config.seed, self._team.rank)))
            warm_up(learner, self._fit.epoch(1, 0, lambda: None, learner.device))
        self.position.settings = setup.config.portable()

    def _restore(self, saved: Position) -> None:
        self._progress.start("Loading the checkpoint")
        objects = self.objects
        if not saved.settings["compress"]:
            objects = {POSITION: self.position, **self._learner.objects}
        load(self._setup.writer.folder / self.CHECKPOINT, objects, process_group=self._team.group)
        # The checkpoint's best epoch may have been lost.
        self.position.best, self.position.calibration = saved.best, saved.calibration
        self._progress.note(f"Resuming in epoch {saved.epoch}, after step {saved.steps:,}.")

    def fit(self) -> dict[str, Any]:
        self._traffic.start()
        self._setup.stop.waits, self._saved = True, time.perf_counter()
        self._met, self._steps_apart, self._steps_to_meeting = self._saved, 0, 0
        try:
            self._run_epochs()
        except Interrupted as interrupted:
            if interrupted.saved:
                self._saver.write_kept_epoch()
            raise
        self._saver.write_kept_epoch()
        return self._saver.report() | self._traffic.total() | self._learner.averaging.compression()

    def _run_epochs(self) -> None:
        at = self.position
        while True:
            self._started = time.perf_counter() - at.seconds
            try:
                train_loss, is_saved = self._train_epoch()
                measured = self._validate()
            except NonFiniteGradientError as error:
                problem = f"Training diverged in epoch {at.epoch}. Lower --lr or --dense-lr."
                if at.epoch == 1:
                    raise InputError(problem) from error
                self._progress.note(f"Warning: {problem} Epoch {at.best['best_epoch']} is kept.")
                break
            is_best = self._record(train_loss, measured)
            self._saver.after_epoch(is_best, at.epoch >= self._most_epochs, is_saved)
            if self._is_last():
                break
            at.begin_next_epoch()

    @property
    def _most_epochs(self) -> int:
        return self._setup.recipe.most_epochs(self._setup.data.has_validation)

    def _is_last(self) -> bool:
        """Before its validation, whether this epoch may turn out to be."""
        at = self.position
        waited = at.epoch - at.best.get("best_epoch", at.epoch)
        return at.epoch >= self._most_epochs or waited >= self._config.patience

    def _is_worth_saving(self) -> bool:
        """A small run may train an epoch faster than it saves one, and the last fit replaces it."""
        if self.position.epoch == 1 or self._is_last() or not self._setup.refits:
            return True
        return self._team.gather(time.perf_counter() - self._saved > _SECONDS_AT_RISK)[0]

    def _train_epoch(self) -> tuple[float, bool]:
        """Returns the mean loss, and whether a checkpoint holds the epoch."""
        at, device, steps = self.position, self._learner.device, self.position.steps
        earlier = at.loss if self._team.rank == 0 else 0
        total = torch.tensor(earlier, dtype=torch.float64, device=device)
        if self._config.cuda_graph:  # it moves its own batches
            device = torch.device("cpu")
        attend = partial(self._attend, total)
        with closing(self._fit.epoch(at.epoch, at.steps, attend, device)) as pairs:
            for batch, upcoming in pairs:
                # A network may draw, as dropout does, and a resumed run must draw the same.
                self._generator.manual_seed(
                    hash((self._config.seed, at.epoch, at.steps, self._team.rank))
                )
                total += self._step(batch, upcoming)
                if self._learner.average:  # outside the step, which a CUDA graph may replay
                    self._learner.average.update()
                at.steps += 1
                attend()
        has_changed = self._evict() or at.steps > steps
        saves = has_changed and self._is_worth_saving()
        if saves:
            self._progress.start("Saving a checkpoint")
            attend(is_last=True)
        elif has_changed:
            self._note_loss(total)
        loss = self._setup.run.objective.reported(at.loss / self._fit.loss_count())
        return loss, saves or not has_changed

    def _evict(self) -> bool:
        """Before the epoch's checkpoint and validation, so that both are of the bounded model."""
        at, before = self.position, self.position.removed
        for table, ids in self._evictor.evict().items():
            at.removed += len(ids)
            if self._setup.origin:
                at.forgotten[table] = np.union1d(at.forgotten.get(table, ids), ids)
        return at.removed > before

    def _note_loss(self, total: torch.Tensor) -> None:
        self._learner.embeddings.check()
        self.position.loss = finite(sum(self._team.gather(total.item())))

    def _attend(self, total: torch.Tensor, is_last: bool = False) -> None:
        """Between two steps, the ranks agree on whether to save, and whether to go on."""
        self._steps_apart += 1
        if self._steps_apart < self._steps_to_meeting and not is_last:
            return
        weighs = self._placement.may_outgrow and (
            is_last or self.position.steps % _STEPS_BETWEEN_WEIGHINGS < self._steps_apart
        )
        now, every = time.perf_counter(), self._config.checkpoint_every
        # Ranks meet only after as many steps as the slowest thinks will take a moment.
        quick_steps = (
            min(_SECONDS_BETWEEN_MEETINGS, every) * self._steps_apart / (now - self._met + 1e-9)
        )
        signal, is_due, full, fewest = self._team.largest(
            self._setup.stop.number,
            int(now - self._saved >= every),
            self._placement.outgrown(self._learner.embeddings) if weighs else Full.NONE,
            -int(min(quick_steps, _STEPS_BETWEEN_WEIGHINGS)) if self._team.size > 1 else 0,
        )
        self._met, self._steps_apart, self._steps_to_meeting = now, 0, -fewest
        if signal:
            self._progress.note("Saving a checkpoint. Press Ctrl-C again to stop without it.")
        if signal or is_due or full or is_last:
            self._note_loss(total)
            self.position.seconds = time.perf_counter() - self._started
            self.position.data = self._setup.data.identity()
            save(
                self._setup.writer.folder / self.CHECKPOINT,
                self.objects,
                process_group=self._team.group,
            )
            self._saved = time.perf_counter()
        if signal:
            raise Interrupted(signal, saved=True)
        if full:
            raise Outgrown(Full(full), self.CHECKPOINT)

    def _validate(self) -> Validation:
        learner = self._learner
        with learner.evaluating(), torch.no_grad():
            return self._fit.validate(learner.embeddings, learner.outputs, learner.device)

    def _record(self, train_loss: float, measured: Validation) -> bool:
        """Returns whether this epoch is the best so far."""
        at, setup, seconds = self.position, self._setup, time.perf_counter() - self._started
        now, best = (setup.data.badness(setup.run, own) for own in (measured.figures, at.best))
        least_gain = 0 if setup.recipe.is_legacy else _LEAST_GAIN
        sizes = self._evictor.figures(at.removed)
        if improved := math.isinf(now) or now < best * (1 - least_gain):
            at.best = {"best_epoch": at.epoch, **measured.figures, **sizes}
            at.calibration, at.tempering = measured.curve, measured.tempering

        traffic = self._traffic.latest()
        entry = {
            "epoch": at.epoch,
            "train_loss": train_loss,
            **measured.figures,
            **sizes,
            **traffic,
        }
        at.log.append(entry | {"best_epoch": at.best["best_epoch"], "seconds": seconds})
        figures = ", ".join([f"training loss {train_loss:.4f}", *measured.summary])
        self._progress.note(f"Epoch {at.epoch}: {figures}{SsdTraffic.describe(traffic)}")
        return improved
