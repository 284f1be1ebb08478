"""The embedding module and its optimizer."""

from longtail.embeddings.clipping import clip_grad_norm_
from longtail.embeddings.module import Embeddings
from longtail.embeddings.optimizer import EmbeddingOptimizer
from longtail.embeddings.output import Embedded

__all__ = ["Embedded", "EmbeddingOptimizer", "Embeddings", "clip_grad_norm_"]
