"""What is learnt. A new task is a file with a `LabelTask`, and a line here."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longtail.tasks.task import LabelTask

BINARY, REGRESSION = "binary", "regression"
# By name, so that `--help` imports none of them.
TASKS = {
    BINARY: "longtail.tasks.binary:Binary",
    REGRESSION: "longtail.tasks.regression:Regression",
}


def task_named(name: str) -> "type[LabelTask]":
    return resolve_name(TASKS[name])  # type: ignore[no-any-return]


def loss_names() -> list[str]:
    """That of several labels, and each task's own."""
    return ["loss", *(task_named(name).measures.chief[-1] for name in TASKS)]


def metric_titles() -> dict[str, str]:
    titles = (task_named(name).measures.titles.items() for name in TASKS)
    losses = {"train_loss": "training loss", "loss": "loss"}
    return losses | {name: title for own in titles for name, title in own}
