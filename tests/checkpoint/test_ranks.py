"""Saving and loading together, without sharded tables."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import longtail as lt
from longtail.distributed.powersgd import PowerSGD
from tests.checkpoint import helpers
from tests.checkpoint.helpers import Box
from tests.distributed import ranks
from tests.reference import assert_same_bits


def _dense_model():
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))


def _train_with_powersgd(start, stop, folder):
    torch.manual_seed(start)
    model = nn.parallel.DistributedDataParallel(_dense_model())
    optimizer = torch.optim.Adam(model.parameters())
    objects = {"model": model, "dense": optimizer, "hook": PowerSGD(start_step=1).attach(model)}
    if start:
        lt.load(folder, objects)
    for step in range(start, stop):
        torch.manual_seed(2 * step + dist.get_rank())
        model(torch.randn(4, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    lt.save(folder, objects)
    return model.module.state_dict()


def test_ddp_with_powersgd_resumes_and_loads_without_its_wrapper(tmp_path):
    unbroken = ranks.run(2, _train_with_powersgd, 0, 6, tmp_path / "unbroken")
    ranks.run(2, _train_with_powersgd, 0, 3, tmp_path / "resumed")
    assert_same_bits(ranks.run(2, _train_with_powersgd, 3, 6, tmp_path / "resumed"), unbroken)
    lt.load(tmp_path / "resumed", {"model": (plain := _dense_model())})
    assert_same_bits(plain.state_dict(), unbroken[0])


def _save_whole_tables(folder):
    lt.save(folder, {"tables": helpers.trained(), "box": Box(dist.get_rank())})
    lt.load(folder, {"tables": (loaded := helpers.embeddings()), "box": (box := Box())})
    return helpers.rows(loaded), box.value


def test_what_every_rank_holds_is_written_once(tmp_path):
    expected = helpers.rows(helpers.trained()), 0
    assert_same_bits(ranks.run(2, _save_whole_tables, tmp_path), [expected, expected])
    assert len(list(helpers.generation(tmp_path).glob("rows-*"))) == 2


class _Faulty(Box):
    def state_dict(self):
        raise lt.CapacityError("No room.")

    def load_state_dict(self, state):
        raise ValueError("Not mine.")


def _fail_on_one_rank(folder):
    odd = dist.get_rank() == 1
    lt.save(folder, {"first": Box("saved"), "second": Box()})
    before, first = helpers.contents(folder), Box("kept")
    objects = {"first": first, "second": _Faulty() if odd else Box()}
    waiting = helpers.embeddings()
    if odd:
        waiting(lt.Ids.from_dict({"item": [1], "user": [1]})).pooled.sum().backward()
    elsewhere = folder.with_name("elsewhere") if odd else folder
    for call, path, given, error, message in [
        (lt.save, folder, objects, lt.CapacityError, "No room"),
        (lt.save, folder, {"tables": waiting}, lt.InputError, "gradients pending"),
        (lt.save, folder, {f"box {odd}": Box()}, lt.InputError, "disagree on the objects"),
        (lt.save, folder, {"box": Box(None if odd else len)}, lt.InputError, "cannot hold"),
        (lt.save, elsewhere, {"box": Box()}, lt.InputError, "file system that they share"),
        (lt.load, elsewhere, objects, lt.InputError, "does not exist"),
        (lt.load, folder, objects, lt.InputError, "'second' cannot load.*Not mine"),
    ]:
        with pytest.raises(error, match=message):
            call(path, given)
    dist.barrier()
    return first.value, helpers.contents(folder) == before


def test_an_error_on_one_rank_raises_on_all_and_changes_nothing(tmp_path):
    assert ranks.run(2, _fail_on_one_rank, tmp_path / "saved") == [("kept", True)] * 2


def _save_in_a_group_of_one(folder):
    group = dist.new_group([1])
    if dist.get_rank() == 1:
        lt.save(folder, {"box": Box("rank 1")}, process_group=group)
        dist.destroy_process_group(group)
    else:
        with pytest.raises(lt.InputError, match="not in `process_group`"):
            lt.save(folder, {"box": Box("rank 0")}, process_group=group)


def test_a_group_saves_without_the_other_ranks(tmp_path):
    ranks.run(2, _save_in_a_group_of_one, tmp_path)
    lt.load(tmp_path, {"box": (box := Box())})
    assert box.value == "rank 1"
