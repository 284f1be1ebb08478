"""Trains with the tables split over ranks, and the dense gradients compressed by PowerSGD.

torchrun --standalone --nproc-per-node 2 examples/sharded.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import longtail as lt

USERS, ITEMS, BATCH = 2000, 1000, 256


class RatingModel(nn.Module):
    def __init__(self, embeddings):
        super().__init__()
        self.embeddings = embeddings
        self.top = nn.Sequential(nn.Linear(2 * 16, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, ids):
        return self.top(self.embeddings(ids).pooled).squeeze(1)


def batch_of(size):
    users, items = torch.randint(USERS, (size,)), torch.randint(ITEMS, (size,))
    return lt.Ids.from_dict({"user": users, "item": items}), (users % 3 + items % 2).float()


def main():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tables = [lt.Table("user", dim=16), lt.Table("item", dim=16, rows=ITEMS)]
    rule = lt.rules.RowwiseAdagrad(lr=0.05)
    # The plan is optional: without one, ShardedEmbeddings makes its own.
    plan = lt.plan(
        tables,
        rule,
        lt.Topology(hosts=1, devices_per_host=ranks, device="cpu", device_memory="1GB"),
        lt.Workload(BATCH, expected_ids={"user": USERS}),
        {"user": lt.Constraint("row_wise")},
    )
    embeddings = lt.ShardedEmbeddings(tables, rule, plan=plan)

    torch.manual_seed(rank)  # each rank draws batches of its own
    model = DistributedDataParallel(RatingModel(embeddings))
    powersgd = lt.PowerSGD(matrix_rank=2).attach(model)
    dense = torch.optim.Adam(model.parameters(), lr=0.01)
    optimizer = lt.optim.combine(dense, embeddings.optimizer)

    for step in range(1, 101):
        ids, ratings = batch_of(BATCH)
        loss = nn.functional.mse_loss(model(ids), ratings)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 25 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    # Both are collective, so every rank calls them.
    lt.save("runs/sharded", {"model": model, "dense": dense, "powersgd": powersgd})
    users = embeddings.stats()["user"].rows
    if rank == 0:
        sent = powersgd.stats()
        print(f"users learnt: {users}")
        print(f"dense bytes a step: {sent['bytes_after']} in place of {sent['bytes_before']}")


dist.init_process_group("gloo")
main()
dist.destroy_process_group()
