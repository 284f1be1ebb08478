"""The choice of a network. A new one is a file with a `Network`, and a line here."""

from dataclasses import dataclass

# By name, so that `--help` imports none of them.
NETWORKS = {
    "deepfm": "longtail.models.deepfm:DeepFMNetwork",
    "dlrm": "longtail.models.dlrm:DLRMNetwork",
    "dcnv2": "longtail.models.dcn:DCNv2Network",
    "two-tower": "longtail.models.two_tower:TwoTowerNetwork",
    "sasrec": "longtail.models.sasrec:SASRecNetwork",
    "hstu": "longtail.models.hstu:HSTUNetwork",
}
# The defaults: for a label, and for events with no order and with one.
RANKING, UNORDERED, ORDERED = "deepfm", "two-tower", "hstu"


@dataclass(frozen=True, kw_only=True)
class HistoryDesign:
    """How a network that recommends reads a history."""

    length: int
    layers: int
    dropout: float


@dataclass(frozen=True, kw_only=True)
class Design:
    """With the schema, all that it takes to build a network. The fields are as the flags."""

    name: str  # a key of `NETWORKS`, or a user's `module:Class`
    dim: int
    hidden: tuple[int, ...]
    bottom: tuple[int, ...] | None = None
    buckets: int | None = None
    history: HistoryDesign | None = None
