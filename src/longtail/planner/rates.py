"""What the steps of the work cost, beyond the bandwidths that a `Topology` gives.

Work is counted in bytes of memory traffic that take as long, so `memory_bandwidth` scales it all.
The CPU's figures are fitted to benchmarks/estimates.py. A GPU's are assumed: no card was measured.
"""

from typing import NamedTuple


class DeviceRates(NamedTuple):
    lookup_id: float
    update_id: float
    """These two are bytes for each id, beside its row or gradient."""
    update_row: float
    repeat: float
    """The share of its bytes that a row or gradient costs when the step has just used it."""
    written_row: float
    """The passes over a row that is read, changed and written."""
    copy: float
    """The passes over a message's bytes, each time that they are written or read."""
    shard_ms: float
    """Even an idle shard has to be visited, so nothing is split for no gain."""
    step_ms: float
    """Python and launches, in a step on several ranks."""


DEVICE_RATES = {
    "cpu": DeviceRates(28, 88, 215, 0.31, 1.5, 1.45, 0.007, 1.4),
    "cuda": DeviceRates(4, 16, 0, 1, 2, 1, 0.002, 2.0),
}
SUMMED_ID = {"cpu": 550, "cuda": 48}
"""Bytes for each id and each sum over the row that blocks of columns share."""

# The host's work, whatever the device, in bytes for each id at a CPU's bandwidth: sorting out an id
# that its shard pools, more if its table has parts, finding whether an id is distinct, taking in
# one that has arrived, and looking it up in an index.
POOLED_ID, SPLIT_ID, DISTINCT_ID, RECEIVED_ID, INDEXED_ID = 29, 94, 240, 37, 24
LINK_MS = 0.001
"""For each shard that a batch's ids go to."""
MOST_DIRECT_RANKS = 8
"""Beyond it, hosts pass small messages on in log2(ranks) rounds."""
# The work of a small message to one rank, by shared memory and by gloo, and a network's delay.
NEAR_MESSAGE_MS, FAR_MESSAGE_MS, LATENCY_MS = 0.02, 0.03, 0.1
