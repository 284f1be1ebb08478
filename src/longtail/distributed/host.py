"""The shards that one rank holds, which serve the batches of all ranks in one lookup."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longtail.distributed.dispatch import Dispatch
from longtail.distributed.links import POOLED, REPLICA, ROWS, Links
from longtail.embeddings.operator import Operator
from longtail.kernels.memory import on_device
from longtail.kernels.routing import SEQUENCE, SUM, UNDECLARED, Routing, TableRead
from longtail.stores.store import Lookup

_SHAPES_REMEMBERED = 16


class ShardHost:
    """A lookup has a route for each link and sender, so ids and gradients are used as they arrive.

    Senders come in the order of the ranks, so that all holders of a row add its gradients alike.
    """

    def __init__(self, operator: Operator, has_replicas: bool, table_count: int) -> None:
        self.operator = operator
        self._kinds = [REPLICA, REPLICA + 1] if has_replicas else [POOLED, REPLICA]
        self._routing = functools.lru_cache(_SHAPES_REMEMBERED + table_count)(
            functools.partial(_routing, operator)
        )

    def trains(self, links: Links) -> bool:
        return bool(links.own["trains"][self.links_of(links)].any())

    def links_of(self, links: Links) -> range:
        """Among this rank's own."""
        return range(*links.of_kind[self._kinds])

    def resolve(self, dispatch: Dispatch, senders: range, weights: Tensor | None = None) -> Lookup:
        return self.operator.resolve(*self._batch(dispatch, senders), weights)

    def prefetch(self, dispatch: Dispatch, senders: range) -> None:
        if self.operator.has_cache and self.links_of(dispatch.links):
            self.operator.prefetch_routed(*self._batch(dispatch, senders))

    def spans(self, lookups: Sequence[tuple[Lookup, Dispatch]]) -> np.ndarray:
        """Each route's shard, first id and count of ids, when lookups of all ranks are joined."""
        spans, before = [], 0
        for lookup, dispatch in lookups:
            counts = dispatch.requests.counts[:, self.links_of(dispatch.links)].ravel()
            routes, starts = lookup.batch.routing.routes, before + counts.cumsum() - counts
            spans.append([routes["table"], starts[routes["position"]], counts[routes["position"]]])
            before += counts.sum()
        return np.hstack(spans)

    def _batch(self, dispatch: Dispatch, senders: range) -> tuple[Routing, Tensor, Tensor]:
        """The routing, the ids and the offsets. A list of distinct ids is a sequence."""
        links, requests = dispatch.links, dispatch.requests
        own, ranks = self.links_of(links), slice(senders.start, senders.stop)
        pooled = max(0, links.of_kind[ROWS] - own.start)
        bags, counts = dispatch.bags if pooled else 1, requests.counts[ranks, own.start : own.stop]
        starts = requests.counts[ranks, : own.start].sum(axis=1)
        spans = zip(requests.ids[ranks], starts.tolist(), counts.sum(axis=1).tolist(), strict=True)
        ids = torch.cat([part.narrow(0, start, count) for part, start, count in spans])
        lengths = ids.new_zeros(1 + counts.size * bags)
        by_link = lengths[1:].view(*counts.shape, bags)
        if pooled and requests.lengths is not None:
            by_link[:, :pooled] = requests.lengths[ranks]
        if pooled < len(own):
            by_link[:, pooled:, :1] = on_device(
                torch.from_numpy(counts[:, pooled:, None]), ids.device
            )

        routing, places, is_pooled = self._routing(links, own, senders, bags)
        routing = routing.with_fields(
            length=np.where(is_pooled, bags, requests.counts.ravel()[places]),
            output=requests.layouts.answers.starts[places],
            packed=requests.layouts.gradients.starts[places],
        )
        routing.packed_elements = requests.layouts.gradients.total
        return routing, ids, lengths.cumsum_(0)


def _routing(
    operator: Operator, links: Links, own: range, senders: range, bags: int
) -> tuple[Routing, np.ndarray, np.ndarray]:
    """Also each route's place among all senders' links, and whether it is pooled."""
    readings, places = [], []
    positions: list[int] = []
    for at in sorted(own, key=lambda at: links.own["shard"][at]):
        link = links.own[at]
        feature, shard = int(link["feature"]), int(link["shard"])
        reading = links.readings[feature]._replace(table=shard)
        if link["kind"] != POOLED:
            reading = TableRead(shard, UNDECLARED, SEQUENCE, reading.trains)
        elif feature in links.split_means:
            reading = reading._replace(pooling=SUM)
        readings += [reading] * len(senders)
        positions += range(at - own.start, len(own) * len(senders), len(own))
        places += [sender * len(links.own) + at for sender in senders]
    routing = Routing(operator.tables, tuple(readings), positions, bags, operator.device)
    routing.pooled_width = int(links.widths[links.rank])
    return routing, np.array(places), routing.routes["pooling"] != SEQUENCE
