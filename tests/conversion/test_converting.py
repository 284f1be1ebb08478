import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import longtail as lt
from tests.conversion.models import (
    DIM,
    ROWS,
    RULE,
    Everything,
    adagrad,
    assert_alike,
    converted,
    grid_of,
    train,
)
from tests.distributed import ranks
from tests.reference import assert_same_bits
from tests.stores.tiers import cache_for, storage_of


def test_a_converted_model_trains_as_the_original_does(device):
    plain = Everything().to(device)
    model, embeddings, optimizer = converted(plain)
    assert [table.name for table in embeddings.tables] == ["item", "bags.0", "bags.1", "scaled.0"]
    assert sum(own.numel() for own in model.parameters()) == DIM * DIM + DIM + 1
    losses = train(model, optimizer, range(3), device)
    assert_alike(losses, train(plain, adagrad(plain), range(3), device))
    assert_alike(dict(model.state_dict()), dict(plain.state_dict()))


@pytest.mark.parametrize("kind", ["rocksdb", "log", "host"])
def test_it_trains_behind_a_cache_smaller_than_a_table_and_goes_back(tmp_path, kind):
    plain = Everything()
    storage = storage_of(kind, tmp_path, cache_for(16, lt.Table("t", DIM), RULE))
    model, embeddings, optimizer = converted(plain, storage=storage)
    with embeddings:
        assert_alike(train(model, optimizer, range(3)), train(plain, adagrad(plain), range(3)))
        with pytest.raises(lt.InputError, match=r"longtail\.save"):
            model.state_dict()
        assert lt.revert(model) is model
    assert repr(model) == repr(plain)
    assert model.head.weight is model.item.weight is model.history.weight
    assert list(dict(model.named_parameters())) == list(dict(plain.named_parameters()))
    assert_alike(model.state_dict(), plain.state_dict())
    assert_alike(train(model, adagrad(model), [3, 4]), train(plain, adagrad(plain), [3, 4]))


def test_state_dicts_pass_both_ways():
    plain, other = Everything(), Everything()
    train(other, adagrad(other), range(2))
    model, _, optimizer = converted(plain)
    model.load_state_dict(other.state_dict())
    assert_alike(model(grid_of(9)), other(grid_of(9)))
    train(model, optimizer, range(2))
    plain.load_state_dict(model.state_dict())
    assert_alike(model(grid_of(9)), plain(grid_of(9)))

    state = {**plain.state_dict(), "bags.0.weight": torch.zeros(2, DIM)}
    with pytest.raises(RuntimeError, match=r"size mismatch for bags\.0\.weight"):
        model.load_state_dict(state)
    del state["bags.0.weight"]
    assert model.load_state_dict(state, strict=False).missing_keys == ["bags.0.weight"]


@pytest.mark.parametrize(
    "way", ["state dicts", "checkpoint", "checkpoint to SSD", "copy", "pickle"]
)
def test_it_resumes_exactly(tmp_path, way):
    model, _, optimizer = converted(Everything())
    train(model, optimizer, range(2))
    storage = lt.SSD(tmp_path / "rows", cache="1MB") if "SSD" in way else None
    later, _, later_optimizer = converted(Everything(), storage=storage)
    if way == "state dicts":
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        states = torch.load(io.BytesIO(file.getvalue()))
        later_optimizer.load_state_dict(states[1])
        later.load_state_dict(states[0])
    elif way == "copy":
        later, later_optimizer = copy.deepcopy((model, optimizer))
    elif way == "pickle":
        torch.save((model, optimizer), file := io.BytesIO())
        later, later_optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        lt.save(tmp_path / "saved", {"model": model, "optimizer": optimizer})
        lt.load(tmp_path / "saved", {"model": later, "optimizer": later_optimizer})
    assert_alike(train(later, later_optimizer, [2, 3]), train(model, optimizer, [2, 3]))
    assert_same_bits(later.bags[0](grid_of(4)), model.bags[0](grid_of(4)))


def test_accumulation_clipping_and_loss_scaling():
    plain = Everything()
    model, _, optimizer = converted(plain)
    sides = [
        (model, optimizer, lambda: lt.clip_grad_norm_(model, 1.0)),
        (plain, adagrad(plain), lambda: nn.utils.clip_grad_norm_(plain.parameters(), 1.0)),
    ]
    norms = []
    for own, optimizer, clip in sides:
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step in range(2):
            for seed in (step, step + 2):
                scaler.scale(own(grid_of(seed))).backward()
            scaler.unscale_(optimizer)
            norms.append(clip())
            scaler.step(optimizer)
            scaler.update()
            own.zero_grad()
    assert_alike(norms[:2], norms[2:])
    assert_alike(dict(model.state_dict()), dict(plain.state_dict()))


def test_modules_compile_into_one_graph():
    class Lookups(Everything):
        def forward(self, grid):
            return (self.item(grid).sum(1) * self.history(grid) + self.bags[0](grid)).sin().sum()

    torch.compiler.reset()
    plain = Lookups()
    model, _, optimizer = converted(plain)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_alike(train(compiled, optimizer, range(3)), train(plain, adagrad(plain), range(3)))
    assert_alike(dict(model.state_dict()), dict(plain.state_dict()))


@pytest.mark.parametrize("how", ["before", "module", "weight", "model"])
def test_modules_freeze_and_thaw_as_they_did(how):
    plain = Everything()
    plain.bags.requires_grad_(how != "before")
    model, _, optimizer = converted(plain)
    sides = (model, optimizer), (plain, adagrad(plain))
    for flag in (False, True):
        for own, optimizer in sides:
            if how == "model":
                own.requires_grad_(flag).top.requires_grad_(True)
                own.bags[1].requires_grad_(True)
            elif how == "weight":
                own.item.weight.requires_grad = flag
            else:
                own.bags.requires_grad_(flag)
            train(own, optimizer, range(2))
        assert model.item.weight.requires_grad == plain.item.weight.requires_grad
        assert_alike(dict(model.state_dict()), dict(plain.state_dict()))


@pytest.mark.parametrize("exclude", [["bags.0", "head"], "bags"])
def test_modules_can_be_left_out_with_all_that_they_are_tied_to(exclude):
    plain = Everything()
    model, embeddings, optimizer = converted(plain, exclude=exclude)
    names = ["item", "scaled.0"] if exclude == "bags" else ["bags.1", "scaled.0"]
    assert [table.name for table in embeddings.tables] == names
    assert_alike(train(model, optimizer, range(3)), train(plain, adagrad(plain), range(3)))


def test_an_optimizer_and_hooks_from_before_go_on_working():
    plain, model, seen = Everything(), Everything(), []
    dense = adagrad(model)
    model.item.register_forward_hook(lambda *_: seen.append(1))
    optimizer = lt.optim.combine(dense, lt.convert(model, RULE).optimizer)
    assert_alike(train(model, optimizer, range(3)), train(plain, adagrad(plain), range(3)))
    assert len(seen) == 3


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 1, 3)])
def test_a_lone_module_takes_any_shape_and_keeps_a_padding_row_that_is_not_zero(shape):
    plain = nn.Embedding.from_pretrained(torch.randn(3, DIM), freeze=False, padding_idx=1)
    module, _, _ = converted(plain)
    ids = torch.randint(3, shape)
    assert_same_bits(module(ids), plain(ids))
    assert module.half()(ids).dtype == torch.float16
    assert (module.num_embeddings, module.embedding_dim, module.padding_idx) == (3, DIM, 1)


def test_jagged_ids():
    plain = Everything()
    model, _, _ = converted(plain)
    ids = torch.nested.nested_tensor([[1, 0, 2], [3]], layout=torch.jagged)
    assert_alike(model.item(ids).values(), plain.item(ids.values()))
    assert_alike(model.history(ids), plain.history(ids.values(), ids.offsets()[:-1]))


def test_a_huge_module_on_the_meta_device_becomes_a_table_on_ssd_that_reopens(tmp_path):
    def build(device="meta", rows=10**10):
        model = nn.Sequential(nn.Embedding(rows, DIM, padding_idx=0, device=device))
        return model, lt.convert(model, lt.rules.SGD(1), storage=lt.SSD(tmp_path, cache="1MB"))

    ids = torch.tensor([0, 10**10 - 1])
    model, embeddings = build()
    with embeddings:
        first = model(ids)
        first.sum().backward()
        embeddings.optimizer.step()
    model, embeddings = build()
    with embeddings:
        assert_alike(model(ids), torch.stack([torch.zeros(DIM), first[1] - 1]))


def test_a_models_weights_never_replace_a_folders_trained_rows(tmp_path):
    storage = lt.SSD(tmp_path, cache="1MB")
    model, embeddings, optimizer = converted(Everything(), storage=storage)
    with embeddings:
        train(model, optimizer, [0])
    with pytest.raises(lt.InputError, match="holds trained rows"):
        converted(Everything(), storage=storage)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"'1' cannot become a table.*exclude=\['1'\]"),
        ({"exclude": ["2"]}, "not in the model"),
        ({"exclude": ["0", "1"]}, "left to convert"),
        ({"exclude": ["1"], "storage": {"1": None}}, r"the tables are \['0'\]"),
        ({"exclude": ["1"], "seed": "a"}, "The seed"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = nn.Sequential(nn.Embedding(3, DIM), nn.Embedding(3, DIM, max_norm=1))
    with pytest.raises(lt.InputError, match=message):
        lt.convert(model, RULE, **options)
    assert (type(model[0]), type(model[0].weight)) == (nn.Embedding, nn.Parameter)


def test_a_bad_id_is_an_index_error_as_in_torch():
    model, _, _ = converted(Everything())
    with pytest.raises(IndexError, match=f"the id {ROWS}, but table 'item'"):
        model.item(torch.tensor([ROWS]))


def training_sharded():
    plain = Everything()
    model, embeddings, optimizer = converted(plain, sharded=True)
    wrapped, whole = DistributedDataParallel(model), adagrad(plain)
    for step in range(0, 6, 2):
        train(wrapped, optimizer, [step + dist.get_rank()])
        whole.zero_grad()
        ((plain(grid_of(step)) + plain(grid_of(step + 1))) / 2).backward()
        whole.step()
    with embeddings:
        assert_alike(lt.revert(model).state_dict(), plain.state_dict())


def test_a_sharded_model_trains_as_the_original_does_on_all_ranks_batches():
    ranks.run(2, training_sharded)
