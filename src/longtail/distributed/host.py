"""The shards that one rank holds, which serve the batches of all ranks in one lookup."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from longtail.core.table import Pooling, Table
from longtail.distributed.dispatch import Dispatch
from longtail.distributed.links import Links
from longtail.distributed.placement import Storages, local_table
from longtail.distributed.wire import Scratch, Wire
from longtail.embeddings.operator import Operator
from longtail.kernels.routing import SEQUENCE, Outputs, Routing
from longtail.rules import Rule
from longtail.stores.store import Lookup

_SHAPES_REMEMBERED = 16


class ShardHost:
    """A local table has a feature for each link and sender, so ids are used as they arrive."""

    def __init__(
        self,
        links: Links,
        rules: Mapping[str, Rule | None],
        storages: Storages,
        seed: int,
        wire: Wire,
    ) -> None:
        own_links, shards = links.to[wire.rank], links.shards[wire.rank]
        positions, tables, blocks = [], [], []
        for shard in shards:
            features: dict[str, Pooling] = {}
            for link, (at, _) in (
                (n, own) for n, own in enumerate(own_links) if own.shard is shard
            ):
                name, pooling, table, _ = links.features[at]
                for sender in range(wire.size):
                    features[f"{name} from rank {sender}"] = (
                        "sum" if at in links.split_means else pooling
                    )
                    positions.append(sender * len(own_links) + link)
            local, block = local_table(table, shard, features, storages.of(table, shard))
            tables.append(local)
            blocks.append(block)
        self.operator = Operator(
            tables, [rules[s.table] for s in shards], seed, wire.device, blocks
        )
        catalog, self._positions = self.operator.catalog, np.array(positions)
        is_sequence = [how is None for table in tables for how in table.features.values()]
        self._sequence_positions = self._positions[is_sequence]
        self._routing = functools.lru_cache(_SHAPES_REMEMBERED)(
            functools.partial(_routing, tables, catalog.entries["trains"], self._positions, wire)
        )

    def resolve(self, dispatch: Dispatch, weights: Tensor | None) -> Lookup:
        ids = dispatch.arrival.wait()
        return self.operator.resolve(self._route(dispatch), ids, dispatch.offsets_in, weights)

    def pool(self, lookup: Lookup, into: Scratch, training: bool) -> Outputs:
        routing = lookup.batch.routing
        shape = routing.pooled_rows, routing.pooled_width
        pooled = into.take(shape[0] * shape[1]).view(shape)
        outputs = Outputs(pooled, pooled.new_empty(routing.sequence_elements))
        self.operator.kernels.pool(lookup.batch, outputs, training)
        return outputs

    def prefetch(self, dispatch: Dispatch) -> None:
        if self.operator.has_cache:
            ids = dispatch.arrival.wait()
            self.operator.prefetch_routed(self._route(dispatch), ids, dispatch.offsets_in)

    def spans(self, all_bounds: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The starts and stops of each shard's ids, when batches with these bounds are joined."""
        before = np.cumsum([0, *(bounds[-1] for bounds in all_bounds[:-1])])
        joined = np.stack(all_bounds, axis=1) + before
        routes = np.split(self._positions, self.operator.catalog.entries["first_route"][1:])
        return [np.stack([joined[own].ravel(), joined[own + 1].ravel()]) for own in routes]

    def _route(self, dispatch: Dispatch) -> Routing:
        lengths = np.diff(dispatch.bounds_in)[self._sequence_positions]
        return self._routing(dispatch.padded_size, tuple(lengths.tolist()))


def _routing(
    tables: Sequence[Table],
    trains: np.ndarray,
    positions: np.ndarray,
    wire: Wire,
    batch_size: int,
    sequence_lengths: Sequence[int],
) -> Routing:
    """This rank's own pooled answers come last, so that the others' can travel without them."""
    routing = Routing(
        tables, trains, positions.tolist(), batch_size, sequence_lengths, wire.device, wire.size
    )
    routes, senders = routing.routes, positions // (len(positions) // wire.size)
    places = np.where(senders == wire.rank, wire.size - 1, senders - (senders > wire.rank))
    moves = (places - senders) * batch_size * routing.pooled_width
    routes["output"] += np.where(routes["pooling"] == SEQUENCE, 0, moves)
    routing.device_routes.copy_(torch.from_numpy(routes.view(np.int64).reshape(len(routes), -1)))
    return routing
