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
_TITLES = {
    "train_loss": "training loss",
    "loss": "loss",
    "group_auc": "AUC within groups",
    "group_correlation": "correlation within groups",
}
# Of top lists, in the order that `ListMetrics` makes them. Each is named as in `ndcg@10`.
LIST_TITLES = {"hit_rate": "hit rate", "recall": "recall", "ndcg": "NDCG", "coverage": "coverage"}
_WAYS = "fall", "rise"


def task_named(name: str) -> "type[LabelTask]":
    return resolve_name(TASKS[name])  # type: ignore[no-any-return]


def loss_names() -> list[str]:
    """That of several labels, and each task's own."""
    return ["loss", *(task_named(name).measures.chief[-1] for name in TASKS)]


def metric_titles() -> dict[str, str]:
    measures = [task_named(name).measures for name in TASKS]
    titles = {name: title for own in measures for name, title in own.titles.items()}
    changes = {f"{name}_{way}": f"{way} in {titles[name]}" for name in titles for way in _WAYS}
    return _TITLES | titles | changes
