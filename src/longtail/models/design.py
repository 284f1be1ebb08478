"""The choice of a network. A new one is a file with a `Network`, and a line here."""

from dataclasses import dataclass

# By name, so that `--help` imports none of them. The first is the default.
NETWORKS = {
    "deepfm": "longtail.models.deepfm:DeepFMNetwork",
    "dlrm": "longtail.models.dlrm:DLRMNetwork",
    "dcnv2": "longtail.models.dcn:DCNv2Network",
}


@dataclass(frozen=True, kw_only=True)
class Design:
    """With the schema, all that it takes to build a network. The fields are as the flags."""

    name: str  # a key of `NETWORKS`, or a user's `module:Class`
    dim: int
    hidden: tuple[int, ...]
    bottom: tuple[int, ...] | None = None
    buckets: int | None = None
