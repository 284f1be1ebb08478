"""From a run to scores. Nothing here imports training, the planner or the distributed code."""

from longtail.serving.predictor import Predictor

__all__ = ["Predictor"]
