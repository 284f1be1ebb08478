"""Decides how tables are split, on which ranks and in which tier. It allocates none of them."""

from longtail.planner.inputs import Constraint, Topology, Workload
from longtail.planner.planning import plan
from longtail.planner.plans import Plan
from longtail.planner.shards import PlannedTable, Shard, Stats

__all__ = ["Constraint", "Plan", "PlannedTable", "Shard", "Stats", "Topology", "Workload", "plan"]
