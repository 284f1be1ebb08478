"""Labelled rows as a training set."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.feed.batches import Batch, Batcher, span_of
from longtail.data.feed.dataset import Dataset, open_dataset
from longtail.data.feed.distinct_ids import distinct_ids
from longtail.data.feed.feeding import Feeder, Pairs
from longtail.data.feed.hashing import checksum
from longtail.data.feed.id_counts import IdCount, count_ids
from longtail.data.feed.spool import count_rows
from longtail.data.schema.columns import Label
from longtail.models.network import Lookups, Network
from longtail.runs.run import Run
from longtail.runs.side_rows import side_row_files
from longtail.runs.weights import LinkedFile, WeightFile
from longtail.tasks.choosing import fitted_task, known_targets
from longtail.training.config import Config
from longtail.training.graph import check_shapes
from longtail.training.origin import Origin
from longtail.training.recipe import Recipe, make_input, make_run
from longtail.training.resuming import Position
from longtail.training.stopping import Interrupted, Stop
from longtail.training.training_set import Validation, finite

_EPOCHS_OF_AN_UPDATE, _BATCHES_GATHERED_AT_ONCE = 1, 8
_ROWS_JUDGED, _IDS_TO_JUDGE = 4096, 20


@contextmanager
def open_rows(
    config: Config,
    folder: Path,
    position: Position | None,
    origin: Origin | None,
    progress: Progress,
    stop: Stop,
    team: Team,
) -> Iterator["RowSet"]:
    given = make_input(config)
    if position is not None:
        given = replace(
            given,
            in_rounds=position.is_in_rounds,
            in_lots=position.data.get("in_lots", False),
            reading_version=position.reading_version,
        )
    if origin is not None:
        schema = origin.run.schema
        given = replace(
            given,
            reading_version=schema.reading_version,
            earlier=team.run(lambda: origin.joined),
            earlier_targets=replace(
                known_targets(schema.labels, schema.weight), are_optional=False
            ),
        )
    with open_dataset(given, folder, progress, team) as dataset:
        yield RowSet(config, dataset, origin, progress, stop, team)


class RowSet:
    def __init__(
        self,
        config: Config,
        data: Dataset,
        origin: Origin | None,
        progress: Progress,
        stop: Stop,
        team: Team,
    ) -> None:
        self.config, self.data, self.progress, self.stop = config, data, progress, stop
        self.team, self.origin = team, origin
        files = origin.side_row_files if origin else side_row_files
        self.constants: Sequence[WeightFile | LinkedFile] = [] if team.rank else files(data.joined)
        if origin:
            self._warn_of_unknown_ids(origin)

    def _warn_of_unknown_ids(self, origin: Origin) -> None:
        rows = next(self.data.spool.windows(self.data.rounds[0].train[:1]))[:_ROWS_JUDGED]
        ids = Batcher(origin.run.schema, self.config.buckets).batch(rows).ids
        for feature in origin.run.schema.features:
            own = np.unique(ids.values.numpy()[span_of(ids, feature.name)])
            is_judged = len(own) >= _IDS_TO_JUDGE and feature.name in origin.tables
            if is_judged and not origin.tables[feature.name].layers.lengths(own).any():
                self.progress.note(
                    f"Warning: column {feature.column.name!r} has no id that {origin.folder} "
                    "knows, in its first rows. Unless they are new, spell them as its files did."
                )

    @property
    def has_validation(self) -> bool:
        return bool(self.data.valid_chunks)

    @property
    def labels(self) -> tuple[Label, ...]:
        return self.data.labels

    def await_all(self) -> None:
        self.data.await_all()

    def new_run(self) -> tuple[Run, Network]:
        if self.origin:
            return self.origin.new_run(self.config)
        found = self.data.estimates
        task = fitted_task(found.schema.labels, found.label_means, found.label_deviations)
        return make_run(self.config, found.schema, task)

    def recipe(self, network: Network) -> Recipe:
        recipe, estimates = Recipe.of(self.config, self.data, network), self.data.estimates
        if self.origin:
            recipe = self.origin.continued(recipe, _EPOCHS_OF_AN_UPDATE)
        elif (self.config.min_count or 0) > recipe.least_count:
            self.progress.note(
                "Warning: --min-count has no effect, as the input is too large to count."
            )
        if self.config.cuda_graph:
            check_shapes(estimates.schema, estimates.rows, recipe.batch_size)
        return recipe

    def fit(self, run: Run, network: Network, recipe: Recipe, fits_validation: bool) -> "RowFit":
        return RowFit(self, run, network, recipe, fits_validation)

    def badness(self, run: Run, figures: Mapping[str, Any]) -> float:
        """Overconfidence counts half. It should not stop a model whose ranking still improves, but
        the model that is saved is not calibrated again."""
        if (loss := figures.get(run.task.metrics().chief[-1])) is None:
            return math.inf
        return math.sqrt(loss * figures.get("calibrated_loss", loss))

    def id_counts(self, recipe: Recipe, is_exact: bool) -> Mapping[str, IdCount]:
        data = self.data
        chunks, rows = data.rounds[0].train, data.estimates.rows
        if is_exact:
            chunks, rows = data.train_chunks, count_rows(data.train_chunks)
        features = data.estimates.schema.features
        return count_ids(data.spool, chunks, features, rows, self.progress, self.team)

    def kept_ids(self) -> Mapping[str, np.ndarray]:
        return {}

    def identity(self, rounds: int | None = None) -> dict[str, Any]:
        chosen = self.data.rounds[:rounds]
        train = [chunk for each in chosen for chunk in each.train]
        valid = [chunk for each in chosen for chunk in each.valid]
        # Each lot's checksums start afresh. Without lots, the last chunk's covers all before it.
        sums = [[chunk.checksum for chunk in chunks] or [0] for chunks in (train, valid)]
        in_lots = self.data.in_lots
        return {
            "in_rounds": self.data.in_rounds,
            **({"in_lots": True} if in_lots else {}),
            "rounds": len(chosen),
            "is_whole": chosen[-1].is_last,
            "rows": [count_rows(train), count_rows(valid)],
            "checksums": [checksum(np.array(own), 0) if in_lots else own[-1] for own in sums],
            "parts": [feature.kind for feature in self.data.estimates.schema.features],
        }

    def report(self) -> dict[str, Any]:
        return {
            "train_rows": count_rows(self.data.train_chunks),
            "valid_rows": count_rows(self.data.valid_chunks),
            **self.data.rounds[-1].bad_rows.report(),
        }


class RowFit:
    def __init__(
        self, rows: RowSet, run: Run, network: Network, recipe: Recipe, fits_validation: bool
    ) -> None:
        self._rows, self._task, self._recipe = rows, run.task, recipe
        self._fits_validation, batcher = fits_validation, Batcher(run.schema, rows.config.buckets)
        self._feeder = Feeder(
            rows.data, batcher, recipe.batch_size, network.prepare, rows.team, rows.progress
        )
        if (least := recipe.least_count) > 1:
            of_ids = [own.name for own in run.schema.features if own.rows is None]
            self._feeder.hide_rare_ids(of_ids, least, fits_validation)

    def epoch(
        self, number: int, skipped: int, idle: Callable[[], None], device: torch.device
    ) -> Pairs:
        seed = self._rows.config.seed
        if self._fits_validation:
            return self._feeder.epoch_of_all(number, seed, skipped, device)
        return self._feeder.epoch(number, seed, skipped, device, idle)

    def loss_count(self) -> int:
        return count_rows(self._rows.data.train_chunks)

    def distinct_ids(
        self, features: Mapping[str, Sequence[str]], most: Mapping[str, float]
    ) -> dict[str, np.ndarray]:
        team = self._rows.team
        batches = self._feeder.as_stored(self._fits_validation, slice(team.rank, None, team.size))
        shares = team.each(distinct_ids, batches, features, most)
        few = (table for table in features if all(table in own for own in shares))
        whole = {table: np.unique(np.concatenate([own[table] for own in shares])) for table in few}
        return {table: own for table, own in whole.items() if len(own) <= most[table]}

    def validate(
        self,
        lookups: Lookups,
        outputs: Callable[[Batch, Batch | None], torch.Tensor],
        device: torch.device,
    ) -> Validation:
        metrics, team = self._task.metrics(), self._rows.team

        def scored(batch: Batch, upcoming: Batch | None) -> tuple[np.ndarray, ...]:
            targets = (own for own in (batch.labels, batch.weights) if own is not None)
            linked = self._task.linked(outputs(batch, upcoming).cpu().numpy())
            return linked, *(target.cpu().numpy() for target in targets)

        with closing(self._feeder.validation(device)) as pairs:
            while own := list(starmap(scored, islice(pairs, _BATCHES_GATHERED_AT_ONCE))):
                by_rank, signals = zip(*team.gather((own, self._rows.stop.number)), strict=True)
                if max(signals):
                    raise Interrupted(max(signals), saved=True)
                for shares in zip(*by_rank, strict=True):
                    linked, *targets = map(np.concatenate, zip(*shares, strict=True))
                    finite(linked.sum())
                    metrics.add(linked, *targets)
        figures = metrics.result()
        if not self._recipe.is_legacy:
            figures["calibrated_loss"] = metrics.calibrated_loss()
        # After --init the model is calibrated by the new rows, through the tempering that it has.
        tempering = metrics.tempering() if self._recipe.is_small and not self._rows.origin else []
        return Validation(figures, metrics.summary(), metrics.curve(), tempering)
