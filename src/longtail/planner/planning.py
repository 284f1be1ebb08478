"""From tables, a rule, a cluster and a workload to a plan."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from longtail.core.errors import CapacityError, InputError
from longtail.core.settings import require, require_known
from longtail.core.sizes import format_bytes
from longtail.core.table import Table
from longtail.kernels.catalog import Signature, signature_of
from longtail.planner.caches import grow_caches, share_given_caches
from longtail.planner.costs import ShardShape, TableModel, fixed_ms
from longtail.planner.inputs import ASSUMED_IDS, Constraint, Topology, Workload
from longtail.planner.packing import Budget, Solution
from longtail.planner.plans import Plan
from longtail.planner.search import search
from longtail.planner.shards import PlannedTable, Shard
from longtail.rules.rule import Rule


def plan(
    tables: Iterable[Table],
    rule: Rule | None,
    topology: Topology,
    workload: Workload,
    constraints: Mapping[str, Constraint] | None = None,
    *,
    fastest: bool = False,
) -> Plan:
    """Lays the tables out within the memory budgets, so that the slowest rank's step is short.

    It runs on any machine and allocates no table. The same arguments give the same plan.

    Args:
        rule: The rule of every table that has none of its own. `None` is for frozen tables.
        constraints: Maps a table's name to its `Constraint`.
        fastest: Cares for time alone. Otherwise up to about 15% of it is given up, where that
            takes as large a share off the fullest device's memory.

    Raises:
        CapacityError: A table does not fit. The message names it, and what would help.
    """
    listed = list(tables) if isinstance(tables, Iterable) else []
    usable = len(listed) > 0 and all(isinstance(table, Table) for table in listed)
    require(usable, "plan", "tables", listed or tables, "a list of one or more longtail.Table")
    constraints = {} if constraints is None else constraints
    _check(listed, rule, topology, workload, constraints)
    memory = topology.rank_memory
    dense_bytes = memory // 10 if workload.dense_memory is None else workload.dense_memory
    if dense_bytes >= memory:
        raise CapacityError(
            f"dense_memory takes {format_bytes(dense_bytes)} of a rank's {format_bytes(memory)}, "
            "which leaves nothing for the tables. Lower it, or give the ranks more memory."
        )

    pairs = zip(listed, _signatures(listed, rule), strict=True)
    on_host = any(table.rows is None or table.storage is not None for table in listed)
    models = [
        TableModel(table, signature, topology, workload, on_host) for table, signature in pairs
    ]
    wishes = [constraints.get(table.name, Constraint()) for table in listed]
    share_given_caches(models, wishes)
    solution = search(models, wishes, Budget.of(topology, dense_bytes), fastest)
    return Plan(
        topology=topology,
        tables=tuple(_tables(solution)),
        shards=tuple(_shards(solution)),
        dense_bytes=dense_bytes,
        notes=tuple(_notes(listed, workload)),
    )


def _check(
    tables: Sequence[Table],
    rule: object,
    topology: Topology,
    workload: Workload,
    constraints: Mapping[str, Constraint],
) -> None:
    wanted = "a rule such as longtail.rules.SGD(lr=0.1), or None for frozen tables"
    require(rule is None or isinstance(rule, Rule), "plan", "rule", rule, wanted)
    require(isinstance(topology, Topology), "plan", "topology", topology, "a longtail.Topology")
    require(isinstance(workload, Workload), "plan", "workload", workload, "a longtail.Workload")
    require(
        isinstance(constraints, Mapping)
        and all(isinstance(value, Constraint) for value in constraints.values()),
        "plan",
        "constraints",
        constraints,
        "a dict from a table's name to its longtail.Constraint",
    )
    names = Counter(table.name for table in tables)
    features = Counter(feature for table in tables for feature in table.features)
    for kind, counts in (("name", names), ("feature", features)):
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise InputError(f"Two tables have the {kind} {repeated[0]!r}; rename one.")
    require_known(constraints, names, "constraints", "table")
    require_known(workload.ids_per_sample, features, "ids_per_sample", "feature")
    require_known(workload.expected_ids, names, "expected_ids", "table")
    if isinstance(workload.skew, Mapping):
        require_known(workload.skew, names, "skew", "table")
    for table in tables:
        if table.rows is not None and table.name in workload.expected_ids:
            raise InputError(
                f"Table {table.name!r} has both rows and expected_ids; give rows for a fixed "
                "table, or expected_ids for one that grows."
            )
        if (table.rows or 0) > 2 ** (8 * workload.id_dtype.itemsize - 1):
            raise InputError(
                f"Table {table.name!r} has {table.rows:,} rows, more than {workload.id_dtype} can "
                "number; give it fewer rows, or the workload a wider id_dtype."
            )


def _signatures(tables: Sequence[Table], rule: Rule | None) -> Iterable[Signature]:
    # Tracing a rule is slow beside the rest, and most tables share theirs.
    known: dict[tuple[object, ...], Signature] = {}
    for table in tables:
        own = (table.rule or rule) if table.trainable else None
        if not (own is None or isinstance(own, Rule)):
            raise InputError(f"Table {table.name!r}: its rule must be a longtail.rules.Rule.")
        if (key := (id(own), table.dim, table.dtype, table.track_usage)) not in known:
            known[key] = signature_of(table, own)
        yield known[key]


def _tables(solution: Solution) -> Iterable[PlannedTable]:
    options = [option for option, _ in solution.assignments]
    on_host = any(option.model.ids_on_host or option.tier != "device" for option in options)
    for option in options:
        model = option.model
        yield PlannedTable(
            name=model.table.name,
            dim=model.table.dim,
            rows=model.rows,
            grows=model.grows,
            input_mb=model.input_mb,
            output_mb=model.output_mb,
            local_bytes=option.local_bytes,
            local_ms=option.local_ns / 1e6 + fixed_ms(model.topology, on_host) / len(options),
        )


def _shards(solution: Solution) -> Iterable[Shard]:
    spots: list[tuple[TableModel, int, int, int]] = []
    blocks: list[ShardShape] = []
    growable: dict[int, list[int]] = defaultdict(list)
    for option, runs in solution.assignments:
        first_column, block_at = 0, functools.cache(option.block)
        larger = option.model.rows % option.parts
        for (columns, _), sites in zip(option.runs, runs, strict=True):
            for site in sites:
                for position, rank in enumerate(option.sites.ranks[site].tolist()):
                    block = block_at(0 if position < larger else larger, columns)
                    if block.tier != "device" and not block.given_cache_bytes:
                        growable[rank].append(len(blocks))
                    spots.append((option.model, rank, position % option.parts, first_column))
                    blocks.append(block)
                first_column += columns

    packing = solution.packing
    for rank, indexes in growable.items():
        spare = int(packing.budget.device - packing.device[rank])
        grown = grow_caches([(spots[index][0], blocks[index]) for index in indexes], spare)
        for index, block in zip(indexes, grown, strict=True):
            blocks[index] = block

    @functools.cache
    def shared(model: TableModel, block: ShardShape) -> dict[str, Any]:
        shape = {
            key: getattr(block, key) for key in ("sharding", "parts", "rows", "columns", "tier")
        }
        return {"table": model.table.name, **shape, **model.cost(block)._asdict()}

    folders = set()
    for (model, rank, part, first_column), block in zip(spots, blocks, strict=True):
        figures = shared(model, block)
        if (folder := model.folder_of(block)) is not None and (rank, folder) not in folders:
            folders.add((rank, folder))  # Its first shard carries the write buffers.
            ram = "device_bytes" if model.topology.device == "cpu" else "host_bytes"
            figures = figures | {ram: figures[ram] + folder.buffer_bytes}
        yield Shard(rank=rank, part=part, first_column=first_column, **figures)


def _notes(tables: Sequence[Table], workload: Workload) -> Iterable[str]:
    unknown = [t.name for t in tables if t.rows is None and t.name not in workload.expected_ids]
    if unknown:
        more = f" and {len(unknown) - 5} more" if unknown[5:] else ""
        yield (
            f"No expected_ids were given for {', '.join(map(repr, unknown[:5]))}{more}. Such a "
            f"table is taken to grow to {ASSUMED_IDS:,} rows."
        )
