"""Update rules for embedding tables, and the parts from which a new one is written."""

from longtail.core.layout import Field
from longtail.rules.adagrad import Adagrad
from longtail.rules.adam import Adam, PartialRowwiseAdam
from longtail.rules.lamb import LAMB, PartialRowwiseLAMB
from longtail.rules.lars import LARS
from longtail.rules.rowwise_adagrad import RowwiseAdagrad
from longtail.rules.rule import Row, Rule
from longtail.rules.sgd import SGD
from longtail.rules.values import (
    Value,
    if_positive,
    maximum,
    minimum,
    row_mean,
    row_norm,
    row_sum,
    sqrt,
)

BY_NAME: dict[str, type[Rule]] = {
    "sgd": SGD,
    "adagrad": Adagrad,
    "rowwise-adagrad": RowwiseAdagrad,
    "adam": Adam,
    "partial-rowwise-adam": PartialRowwiseAdam,
    "lamb": LAMB,
    "partial-rowwise-lamb": PartialRowwiseLAMB,
    "lars": LARS,
}

__all__ = [
    "BY_NAME",
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "Field",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "Row",
    "RowwiseAdagrad",
    "Rule",
    "Value",
    "if_positive",
    "maximum",
    "minimum",
    "row_mean",
    "row_norm",
    "row_sum",
    "sqrt",
]
