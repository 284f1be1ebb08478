"""What only a real GPU can show."""

import copy

import numpy as np
import pytest
import torch

import longtail as lt
from tests.embeddings.twin import ROWS, Ours
from tests.reference import all_rows, assert_same_bits, train

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
NARROW_ADAM = lt.rules.PartialRowwiseAdam(0.01, momentum1_dtype=BF16, momentum2_dtype=BF16)


def two_ids_a_bag(seed):
    values = torch.randint(ROWS, (128,), generator=torch.Generator().manual_seed(seed))
    return lt.Ids(["a", "b"], values, torch.arange(65) * 2).to("cuda")


def capture(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_graph_replay_equals_eager(tensor_lr):
    def trained(graphed):
        model, ids = Ours("cuda", rule=NARROW_ADAM), two_ids_a_bag(0)
        dense = lt.optim.ASGD(
            model.parameters(), torch.tensor(0.05, device="cuda"), t0=2, capturable=True
        )
        if tensor_lr:
            model.embeddings.optimizer.param_groups[0]["lr"] = torch.tensor(0.01, device="cuda")
        optimizer = lt.optim.combine(dense, model.embeddings.optimizer)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        def step():
            optimizer.zero_grad()
            model(ids).backward()
            model(ids).backward()
            lt.clip_grad_norm_(model, 1.0)
            optimizer.step()

        run = capture(step).replay if graphed else step() or step
        for seed in range(1, 7):
            ids.values.copy_(two_ids_a_bag(seed).values)
            run()
            schedule.step()
        return model.state_dict()

    replayed = trained(graphed=True)
    assert replayed["embeddings.tables.t.step"] == 7
    assert_same_bits(replayed, trained(graphed=False))


def test_a_fault_during_replay_is_raised_at_the_next_check():
    table = lt.Table("t", 10, rows=ROWS, features={"a": "sum", "b": None})
    embeddings, ids = lt.Embeddings([table], lt.rules.SGD(1), device="cuda"), two_ids_a_bag(0)

    def step():
        sum(part.sum() for part in embeddings(ids).values()).backward()
        embeddings.optimizer.step()

    graph = capture(step)
    before = all_rows(embeddings)
    ids.values[5] = ROWS
    graph.replay()
    with pytest.raises(lt.IdError, match=f"'a' has the id {ROWS}"):
        embeddings.check()
    ids.values[5] = 0
    ids.offsets[32] -= 1
    graph.replay()
    with pytest.raises(lt.InputError, match="another number of ids"):
        embeddings.check()
    assert_same_bits(all_rows(embeddings), before)


def test_a_fault_is_raised_by_a_later_call_with_no_check():
    model, ids = Ours("cuda"), two_ids_a_bag(0)
    ids.values[0] = -3
    model(ids)
    torch.cuda.synchronize()
    with pytest.raises(lt.IdError, match="the id -3"):
        model(two_ids_a_bag(1))


def test_a_growing_table_says_why_it_cannot_be_captured():
    model, ids = Ours("cuda", rows=None), two_ids_a_bag(0)
    with pytest.raises(lt.InputError, match="only fixed tables"):
        capture(lambda: model(ids))


def test_fixed_tables_never_make_the_host_wait():
    model, ids = Ours("cuda", rule=NARROW_ADAM), two_ids_a_bag(0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(model.embeddings.optimizer, 0.8)
    on_host = ids.to("cpu")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            model(ids).backward()
            model(on_host).backward()
            lt.clip_grad_norm_(model, 1.0)
            model.step()
            schedule.step()
            model.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.state_dict()["embeddings.tables.t.step"] == 2


@pytest.mark.parametrize("dim", [1, 16, 200, 5000])
def test_large_skewed_batches_agree_with_the_cpu_and_repeat_exactly(dim):
    tables = [lt.Table("a", dim, rows=3000), lt.Table("b", dim, features={"b": "mean"})]

    def trained(device):
        embeddings = lt.Embeddings(tables, lt.rules.RowwiseAdagrad(0.1), device=device)
        rng = np.random.default_rng(0)
        for _ in range(3):
            bags = {name: rng.zipf(1.1, (2000, 16)) % 3000 for name in "ab"}
            pooled = embeddings(lt.Ids.from_dict(bags).to(device)).pooled
            pooled.backward(torch.from_numpy(rng.normal(size=pooled.shape)).to(pooled))
            embeddings.optimizer.step()
        return {key: value.cpu() for key, value in embeddings.state_dict().items()}

    first = trained("cuda")
    torch.testing.assert_close(first, trained("cpu"), rtol=1e-3, atol=1e-4)
    assert_same_bits(trained("cuda"), first)


def test_moving_between_devices_keeps_rows_state_and_settings():
    tables = [lt.Table("a", 10, rows=30), lt.Table("b", 10)]
    stays = lt.Embeddings(tables, lt.rules.Adam(0.01))
    stays.optimizer.param_groups[1]["lr"] = 0.5
    train(stays, 2)
    moves = copy.deepcopy(stays).cuda()
    assert_same_bits(all_rows(moves), all_rows(stays))
    for embeddings in (stays, moves, copy.deepcopy(moves)):
        train(embeddings, 2, seed=1)
    torch.testing.assert_close(moves.cpu().state_dict(), stays.state_dict())


def test_a_table_that_does_not_fit_is_refused():
    with pytest.raises(lt.CapacityError, match="cuda:0 has"):
        lt.Embeddings([lt.Table("t", 1024, rows=10**9)], None, device="cuda")


def test_growth_does_not_need_room_for_two_copies():
    embeddings = lt.Embeddings([lt.Table("t", 1024)], None, device="cuda")
    ones = torch.ones(1, 1024).expand(10_000, -1)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.2e9) / total)
    try:
        for start in range(0, 220_000, 10_000):  # 0.9 GB
            embeddings.write_rows("t", range(start, start + 10_000), ones)
        with pytest.raises(lt.CapacityError, match="cannot give"):
            embeddings.write_rows("t", range(-100_000, 0), ones[:1].expand(100_000, -1))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert embeddings.stats()["t"].rows == 220_000
    assert embeddings.read_rows("t", [0, 219_999])["weight"].min() == 1


def test_a_graph_that_leaves_out_the_step_is_refused():
    model, ids = Ours("cuda"), two_ids_a_bag(0)
    capture(lambda: model(ids).backward()).replay()
    with pytest.raises(lt.InputError, match="in the same graph"):
        model.embeddings.optimizer.step()
