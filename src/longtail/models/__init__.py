"""The dense halves of three standard models. Each maps pooled embeddings and numbers to logits.

model = DLRM(features=26, dim=16, numbers=13)
logits = model(embeddings(ids).pooled, numbers)
"""

from longtail.models.base import Model
from longtail.models.dcn import DCNv2
from longtail.models.deepfm import DeepFM
from longtail.models.dlrm import DLRM
from longtail.models.interaction import dot_interaction

BY_NAME: dict[str, type[Model]] = {"deepfm": DeepFM, "dlrm": DLRM, "dcnv2": DCNv2}

__all__ = ["BY_NAME", "DLRM", "DCNv2", "DeepFM", "Model", "dot_interaction"]
