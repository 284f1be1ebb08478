"""Networks, and the dense halves of three standard models for use with any `Embeddings`."""

from typing import TYPE_CHECKING

from longtail.core.lazy import on_first_use

if TYPE_CHECKING:
    from longtail.models.base import Model
    from longtail.models.dcn import DCNv2
    from longtail.models.deepfm import DeepFM
    from longtail.models.design import Design
    from longtail.models.dlrm import DLRM
    from longtail.models.interaction import dot_interaction
    from longtail.models.network import Lookups, Network
    from longtail.models.retrieval import RetrievalNetwork
    from longtail.models.standard import BY_NAME
else:
    __getattr__ = on_first_use(
        __name__, ".design", ".network", ".standard", ".interaction", ".retrieval"
    )

__all__ = ["BY_NAME", "DLRM", "DCNv2", "DeepFM", "Design", "Lookups", "Model", "Network"]
__all__ += ["RetrievalNetwork", "dot_interaction"]
