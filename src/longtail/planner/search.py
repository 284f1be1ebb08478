"""Chooses an option and its sites for every table."""

from collections.abc import Sequence

from longtail.kernels.catalog import MAX_SLOTS
from longtail.planner.costs import TableModel
from longtail.planner.exact import refine
from longtail.planner.greedy import first_plan
from longtail.planner.improve import improve
from longtail.planner.inputs import Constraint
from longtail.planner.options import options_for, tiers_for
from longtail.planner.packing import Budget, Packing, Solution
from longtail.planner.search_space import SearchSpace
from longtail.planner.shortage import pack_or_explain

# Up to this share of the devices' memory, no table gains by another's leaving for a lower tier.
_ROOMY = 0.65
# The score cares about the fullest device only beyond this share of its memory.
_NEARLY_EMPTY = 0.05


def search(
    models: Sequence[TableModel], constraints: Sequence[Constraint], budget: Budget, fastest: bool
) -> Solution:
    topology = models[0].topology
    tiers = list(map(tiers_for, models, constraints))
    highest = [allowed[:1] for allowed in tiers]
    empty = Packing(topology, budget, floor=(1 if fastest else _NEARLY_EMPTY) * budget.device)
    first = None
    if tiers != highest and _roomy(models, budget):
        space = SearchSpace(list(map(options_for, models, constraints, highest)), empty)
        if space.total_bytes[0].min(axis=1).sum() <= _ROOMY * space.capacity[0]:
            first = first_plan(space)
    if first is None:
        if tiers != highest:
            # Memory left free is no gain where it could keep a table out of a slower tier.
            empty = Packing(topology, budget, floor=budget.device)
        space = SearchSpace(list(map(options_for, models, constraints, tiers)), empty)
        first = first_plan(space) or refine(space, None) or pack_or_explain(space, constraints)
    solution = improve(space, first)
    return refine(space, solution) or solution


def _roomy(models: Sequence[TableModel], budget: Budget) -> bool:
    """A first look, which saves listing options that cannot be enough."""
    size = sum(model.whole_bytes for model in models)
    slots = max(model.rows for model in models) <= MAX_SLOTS
    return slots and size <= _ROOMY * budget.device * models[0].topology.world_size
