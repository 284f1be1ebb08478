"""From what a user asked for to labels, and from labels to their task."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.raw import RawRows
from longtail.data.formats.units import unit_of
from longtail.data.schema.columns import Label, Weight
from longtail.data.schema.convert import text_of
from longtail.data.schema.labels import LabelReader, NamedClasses
from longtail.data.schema.targets import Targets, any_fault, are_missing
from longtail.tasks import BINARY, REGRESSION, task_named
from longtail.tasks.several import Several
from longtail.tasks.task import LabelTask, Task

_MOST_STRAYS = 0.02  # of a label's values
_ONE_RATE = (
    "--negative-rate is for one label, since a row that is negative for one may be positive for "
    "another. Instead, train with a --weight that holds 1 over the chance that each row was kept."
)


@dataclass(frozen=True, kw_only=True)
class LabelFlags:
    """The flags of these names, as they were given. Only the files can say what they mean."""

    label: Sequence[str]
    task: str | None = None
    threshold: float | None = None
    positive: str | None = None
    weight: str | None = None
    negative_rate: float | None = None

    def targets(self, sample: RawRows, columns: Sequence[str]) -> Targets:
        found = (name for text in self.label for name in _named(text, columns, sample.origin))
        chosen = list(dict.fromkeys(found))
        tasks: Sequence[str | None] = [*self.task.split(",")] if self.task else [None]
        if len(tasks) not in (1, len(chosen)):
            raise InputError(
                f"--task names {len(tasks)} tasks, for {names.listing(chosen)}. Give one for all "
                "the labels, or one for each."
            )
        if len(chosen) == 1:
            rules = {
                name: getattr(self, name) for name in ("threshold", "positive", "negative_rate")
            }
            labels = [Label(name=chosen[0], task=tasks[0] or BINARY, **rules)]
        else:
            pairs = zip(chosen, [*tasks] * len(chosen), strict=False)
            labels = [self._one_of_several(sample, name, task) for name, task in pairs]
            self._check_several(labels)
        settled = [_reader(label, True).settled(label, sample) for label in labels]
        weight = None
        if self.weight is not None:
            name = names.find(self.weight, columns, sample.origin)
            weight = Weight(name, unit_of(text_of(sample, name)))
        return Targets([_reader(label, True) for label in settled], weight)

    def _one_of_several(self, sample: RawRows, name: str, task: str | None) -> Label:
        label = Label(name=name, task=task or BINARY)
        if label.task != BINARY:
            return label
        present = ~are_missing(sample, name)
        numbers = LabelReader(LabelReader.settled(label, sample), learning=True)
        are_numbers, are_others = ~any_fault(numbers.read(sample)[1]), present
        with suppress(InputError):  # too many classes
            are_others = present & np.isnan(NamedClasses(label, learning=True).classes(sample))
        if (are_numbers & are_others).any() and are_numbers.sum() > present.sum() / 2:
            if self.threshold is None and task is None:
                return replace(label, task=REGRESSION)
            return replace(label, threshold=self.threshold)
        has_names = are_others.sum() > _MOST_STRAYS * present.sum()
        return replace(label, positive=self.positive) if has_names else label

    def _check_several(self, labels: Sequence[Label]) -> None:
        if self.negative_rate is not None:
            raise InputError(_ONE_RATE)
        for rule, kind in (("threshold", "numbers other than two classes"), ("positive", "names")):
            if getattr(self, rule) is not None and all(
                getattr(own, rule) is None for own in labels
            ):
                raise InputError(
                    f"Of several labels, --{rule} makes classes of those that hold {kind}, unless "
                    f"--task says otherwise. None is such a label, so leave out --{rule}."
                )


def _named(text: str, columns: Sequence[str], origin: str) -> list[str]:
    """The column of that name or, if there is none, those that it lists."""
    is_one = "," not in text or names.key(text) in map(names.key, columns)
    return names.find_each([text] if is_one else names.separated([text]) or [text], columns, origin)


def _reader(label: Label, learning: bool) -> LabelReader:
    return task_named(label.task).reader(label, learning=learning)


def known_targets(labels: Sequence[Label], weight: Weight | None) -> Targets:
    """Those of a trained model, as far as a file has them."""
    if labels[1:] and labels[0].negative_rate is not None:
        raise InputError(_ONE_RATE)
    return Targets([_reader(label, False) for label in labels], weight, are_optional=True)


def fitted_task(
    labels: Sequence[Label], means: Sequence[float], deviations: Sequence[float]
) -> Task:
    each = zip(labels, means, deviations, strict=True)
    return joined([task_named(own[0].task).fitted(*own) for own in each])


def stored_task(labels: Sequence[Label], offset: Any, scale: Any) -> Task:
    """From what `Task.stored` gave."""
    each = zip(labels, *(own if labels[1:] else [own] for own in (offset, scale)), strict=True)
    return joined([task_named(own.task)(own, float(at), float(by)) for own, at, by in each])


def joined(tasks: Sequence[LabelTask]) -> Task:
    return tasks[0] if len(tasks) == 1 else Several(tuple(tasks))
