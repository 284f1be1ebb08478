"""A plan as text."""

from collections import Counter
from collections.abc import Callable, Sequence

from longtail.core.printing import aligned, printable
from longtail.core.sizes import format_bytes
from longtail.planner.shards import PlannedTable, PlanRecords, Shard, Stats, imbalance

_MOST_RANKS = 16
_MOST_TABLES = 40

# A column's title, its value, and how that is shown.
_Column = tuple[str, Callable[[Stats], float], Callable[[float], str]]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(plan: PlanRecords, everything: bool = False) -> str:
    """Long lists of tables and ranks are summarized, unless `everything` is asked for."""
    ranks = plan.rank_stats()
    sections = [
        _overview(plan, ranks),
        _tables(plan, everything),
        _by_rank("Memory by rank", _MEMORY, ranks, everything),
        _by_rank("Traffic and time by rank, for one step", _TRAFFIC + _TIME, ranks, everything),
        [f"Note: {printable(note)}" for note in plan.notes],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _size(count: float) -> str:
    return format_bytes(count) if count else "-"


def _number(value: float) -> str:
    if value == 0:
        return "-"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.2f}" if value >= 0.005 else "<0.01"


_MEMORY: list[_Column] = [
    ("shards", lambda stats: stats.shards, lambda count: f"{round(count, 1):,g}"),
    ("rows", lambda stats: stats.device_bytes - stats.cache_bytes, _size),
    ("caches", lambda stats: stats.cache_bytes, _size),
    ("buffers", lambda stats: stats.buffer_bytes, _size),
    ("dense", lambda stats: stats.dense_bytes, _size),
    ("device total", lambda stats: stats.total_device_bytes, _size),
    ("host", lambda stats: stats.host_bytes, _size),
    ("SSD", lambda stats: stats.ssd_bytes, _size),
]
_TRAFFIC: list[_Column] = [
    ("input MB", lambda stats: stats.input_mb, _number),
    ("output MB", lambda stats: stats.output_mb, _number),
    ("sync MB", lambda stats: stats.sync_mb, _number),
]
_TIME: list[_Column] = [
    ("lookup ms", lambda stats: stats.lookup_ms, _number),
    ("update ms", lambda stats: stats.update_ms, _number),
    ("exchange ms", lambda stats: stats.exchange_ms, _number),
    ("SSD ms", lambda stats: stats.ssd_ms, _number),
    ("total ms", lambda stats: stats.total_ms, _number),
]


def _overview(plan: PlanRecords, ranks: Sequence[Stats]) -> list[str]:
    topology = plan.topology
    times = [stats.total_ms for stats in ranks]
    sizes = [stats.total_device_bytes for stats in ranks]

    def worst(amounts: Sequence[float]) -> str:
        where = f" on rank {amounts.index(max(amounts))}; imbalance {imbalance(amounts):.2f}"
        return where if len(ranks) > 1 else ""

    rows = [
        ["Step", f"{_number(max(times))} ms in the tables, estimated{worst(times)}"],
        ["Device", f"{_size(max(sizes))} of {_size(topology.rank_memory)}{worst(sizes)}"],
    ]
    per_host = topology.devices_per_host
    for title, used, budget in (
        ("Host", [stats.host_bytes for stats in ranks], topology.host_memory),
        ("SSD", [stats.ssd_bytes for stats in ranks], topology.ssd_capacity),
    ):
        if most := max(sum(used[at : at + per_host]) for at in range(0, len(used), per_host)):
            limit = f" of {_size(budget)}" if budget else ""
            where = " on the fullest host" if topology.hosts > 1 else ""
            rows.append([title, f"{_size(most)}{limit}{where}"])
    cluster = f"{counted(topology.hosts, 'host')} of {counted(per_host, f'{topology.device} rank')}"
    heading = f"{counted(len(plan.tables), 'table')} in {counted(len(plan.shards), 'shard')}"
    return [f"{heading}, on {cluster}", *aligned(rows, left=2)]


def _tables(plan: PlanRecords, everything: bool) -> list[str]:
    stats = plan.table_stats()
    firsts = {shard.table: shard for shard in reversed(plan.shards)}
    shown, lines = list(plan.tables), ["Tables, each summed over its shards"]
    if not everything and len(shown) > _MOST_TABLES:
        shown = sorted(shown, key=lambda table: -stats[table.name].total_ms)[: _MOST_TABLES // 2]
        lines = [f"The {len(shown)} costliest of {len(stats):,} tables, summed over their shards"]
    titles = ["table", "sharding", "ranks", "tier", "rows", "dim", "size", "cache"]
    rows = [[*titles, "input MB", "output MB", "ms"]]
    for table in shown:
        rows.append(_table_row(table, firsts[table.name], stats[table.name], everything))
    lines += aligned(_without_empty_columns(rows), left=4)
    if len(shown) < len(stats):
        kinds = Counter(shard.sharding for shard in firsts.values())
        lines.append(f"In all: {', '.join(f'{n:,} {kind}' for kind, n in kinds.most_common())}")
    return lines


def _table_row(table: PlannedTable, first: Shard, stats: Stats, everything: bool) -> list[str]:
    blocks = stats.shards // first.parts
    split = (
        f" {first.parts}x{blocks}" if stats.shards > 1 and first.sharding != "replicated" else ""
    )
    # On the CPU, host memory is the device's.
    in_memory = stats.host_bytes or stats.device_bytes - stats.cache_bytes
    return [
        printable(table.name),
        first.sharding + split,
        _spans(stats.ranks, everything),
        first.tier,
        f"{'~' if table.grows else ''}{table.rows:,}",
        str(table.dim),
        _size(stats.ssd_bytes if first.tier == "ssd" else in_memory),
        _size(stats.cache_bytes),
        _number(stats.input_mb),
        _number(stats.output_mb),
        _number(stats.total_ms),
    ]


def _spans(ranks: Sequence[int], everything: bool) -> str:
    held = set(ranks)
    starts = [rank for rank in ranks if rank - 1 not in held]
    ends = [rank for rank in ranks if rank + 1 not in held]
    text = ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return text if everything or len(text) <= 15 else f"{len(ranks)} in {ranks[0]}-{ranks[-1]}"


def _by_rank(
    title: str, columns: Sequence[_Column], ranks: Sequence[Stats], everything: bool
) -> list[str]:
    values = [[value(stats) for _, value, _ in columns] for stats in ranks]
    labelled = [(str(rank), row) for rank, row in enumerate(values)]
    if not everything and len(ranks) > _MOST_RANKS:
        slowest = max(range(len(ranks)), key=lambda rank: ranks[rank].total_ms)
        fullest = max(range(len(ranks)), key=lambda rank: ranks[rank].total_device_bytes)
        by_column = list(zip(*values, strict=True))
        labelled = [
            ("least", list(map(min, by_column))),
            ("mean", [sum(column) / len(column) for column in by_column]),
            ("most", list(map(max, by_column))),
            (f"{slowest} (slowest)", values[slowest]),
            (f"{fullest} (fullest)", values[fullest]),
        ]
    rows = [["rank", *(name for name, _, _ in columns)]]
    for label, row in labelled:
        rows.append([label, *(show(v) for v, (_, _, show) in zip(row, columns, strict=True))])
    return [title, *aligned(_without_empty_columns(rows), left=1)]


def _without_empty_columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    kept = [at for at in range(len(rows[0])) if at == 0 or any(row[at] != "-" for row in rows[1:])]
    return [[row[at] for at in kept] for row in rows]
