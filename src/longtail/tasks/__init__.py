"""What is learnt. A new task is a file with a `Task`, and a line here."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longtail.tasks.task import Task

# By name, so that `--help` imports none of them. The first is the default.
TASKS = {
    "binary": "longtail.tasks.binary:Binary",
    "regression": "longtail.tasks.regression:Regression",
}


def task_named(name: str) -> "type[Task]":
    return resolve_name(TASKS[name])  # type: ignore[no-any-return]


def metric_titles() -> dict[str, str]:
    titles = (task_named(name).metrics.titles.items() for name in TASKS)
    return {"train_loss": "training loss"} | {name: title for own in titles for name, title in own}
