"""The dense halves by name. Networks are listed in design.py, and need no line here."""

from longtail.models.base import Model
from longtail.models.dcn import DCNv2
from longtail.models.deepfm import DeepFM
from longtail.models.dlrm import DLRM

BY_NAME: dict[str, type[Model]] = {"deepfm": DeepFM, "dlrm": DLRM, "dcnv2": DCNv2}
