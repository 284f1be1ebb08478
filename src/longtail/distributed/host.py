"""The shards that one rank holds, which serve the batches of all ranks in one lookup."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longtail.core.table import Table
from longtail.distributed.communicator import Communicator, Scratch
from longtail.distributed.dispatch import Dispatch
from longtail.distributed.links import Links
from longtail.embeddings.operator import Operator
from longtail.kernels.routing import SEQUENCE, SUM, Outputs, Routing
from longtail.planner import Shard
from longtail.stores.store import Lookup

_SHAPES_REMEMBERED = 16


class ShardHost:
    """A lookup has a route for each link and sender, so ids are used as they arrive."""

    def __init__(
        self, operator: Operator, shards: Sequence[Shard], comm: Communicator, table_count: int
    ) -> None:
        self.operator = operator
        self._routing = functools.lru_cache(_SHAPES_REMEMBERED + table_count)(
            functools.partial(_routing, operator.tables, shards, comm)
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

    def spans(self, lookups: Sequence[tuple[Lookup, np.ndarray]]) -> list[np.ndarray]:
        """The starts and stops of each shard's ids, when lookups with these bounds are joined."""
        spans, tables, before = [np.empty((2, 0), np.int64)], [np.empty(0, np.int64)], 0
        for lookup, bounds in lookups:
            routes = lookup.batch.routing.routes
            spans.append(before + bounds[[routes["position"], routes["position"] + 1]])
            tables.append(routes["table"])
            before += bounds[-1]
        joined, owners = np.hstack(spans), np.hstack(tables)
        return [joined[:, owners == table] for table in range(len(self.operator.tables))]

    def _route(self, dispatch: Dispatch) -> Routing:
        routing = self._routing(dispatch.links, dispatch.padded_size)
        if not len(positions := routing.routes["position"][routing.sequence_routes]):
            return routing
        return routing.with_lengths(np.diff(dispatch.bounds_in)[positions].tolist())


def _routing(
    tables: Sequence[Table],
    shards: Sequence[Shard],
    comm: Communicator,
    links: Links,
    batch_size: int,
) -> Routing:
    """This rank's own pooled answers come last, so that the others' can travel without them."""
    numbers = {id(shard): number for number, shard in enumerate(shards)}
    readings = []
    for at, shard in links.to[comm.rank]:
        reading = links.features[at].reading._replace(table=numbers[id(shard)])
        readings += [
            reading._replace(pooling=SUM) if at in links.split_means else reading
        ] * comm.size
    positions = np.arange(len(readings)).reshape(comm.size, -1).T.ravel()
    routing = Routing(
        tables, tuple(readings), positions.tolist(), batch_size, comm.device, comm.size
    )
    routes, senders = routing.routes, positions // (len(positions) // comm.size)
    places = np.where(senders == comm.rank, comm.size - 1, senders - (senders > comm.rank))
    moves = (places - senders) * batch_size * routing.pooled_width
    routes["output"] += np.where(routes["pooling"] == SEQUENCE, 0, moves)
    routing.device_routes.copy_(torch.from_numpy(routes.view(np.int64).reshape(len(routes), -1)))
    return routing
