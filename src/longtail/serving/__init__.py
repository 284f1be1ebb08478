"""From a run to scores and lists. It imports no training, planner or distributed code."""

from longtail.runs.applying import apply
from longtail.serving.predictor import Predictor
from longtail.serving.recommender import Recommendations

__all__ = ["Predictor", "Recommendations", "apply"]
