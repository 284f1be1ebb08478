"""Tables in memory, in one process."""

import dataclasses
import json

import pytest
import safetensors.torch
import torch
from torch import nn

import longtail as lt
from longtail.checkpoint import parts
from tests import reference
from tests.checkpoint import helpers
from tests.checkpoint.helpers import ADAM, NARROW_ADAM, ROWWISE, Run, embeddings, rows, trained
from tests.reference import assert_same_bits


@pytest.mark.parametrize("rule", [ADAM, NARROW_ADAM], ids=["adam", "bfloat16 state"])
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, rule, real_device):
    lt.save(tmp_path, Run(rule, device=real_device).train(0, 3).objects)
    resumed = Run(rule, seed=99, device=real_device)
    lt.load(tmp_path, resumed.objects)
    assert_same_bits(
        resumed.train(3, 7).everything(), Run(rule, device=real_device).train(0, 7).everything()
    )


def test_saving_does_not_disturb_training(tmp_path):
    run = Run().train(0, 3)
    random_state = torch.get_rng_state()
    lt.save(tmp_path, run.objects)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same_bits(run.train(3, 6).everything(), Run().train(0, 6).everything())
    assert "tables.tables.item.weight" in run.model.state_dict()


def test_loading_takes_a_run_back(tmp_path):
    run = Run().train(0, 1)
    objects = {"model": run.model, "optimizer": run.optimizer, "schedule": run.schedule}
    lt.save(tmp_path, objects)
    learnt = run.model.tables.stats()["user"].rows
    run.train(1, 6).model.tables.write_rows("user", [12345], torch.ones(1, 10))
    lt.load(tmp_path, objects)
    assert run.model.tables.stats()["user"].rows == learnt
    assert_same_bits(run.train(1, 4).everything(), Run().train(0, 4).everything())


def test_seed_init_and_settings_are_adopted(tmp_path):
    saved = trained(seed=-(2**63), init=lt.Uniform(-2, 3))
    saved.optimizer.param_groups[1].update(lr=0.3, betas=(0.5, 0.6))
    lt.save(tmp_path, {"tables": saved})
    loaded = lt.Embeddings(helpers.tables()[::-1], dataclasses.replace(ADAM, lr=1.0, eps=0.1))
    lt.load(tmp_path, {"tables": loaded})
    assert [group["lr"] for group in loaded.optimizer.param_groups] == [0.3, 0.05]
    assert_same_bits(rows(loaded), rows(saved))
    for module in (loaded, saved):
        out = module(lt.Ids.from_dict({"item": [0, 100], "user": [0, 5]}))
        (out["item"].sum() + out["user"].square().sum()).backward()
        module.optimizer.step()
    assert_same_bits(rows(loaded), rows(saved))


def test_an_untrained_module_saves_and_empties_what_it_is_loaded_into(tmp_path):
    lt.save(tmp_path, {"tables": embeddings()})
    lt.load(tmp_path, {"tables": (loaded := trained(seed=8))})
    assert loaded.stats()["user"].rows == 0
    helpers.assert_equal_now_and_later(loaded, embeddings())


def test_tables_of_many_chunks_are_plain_safetensors(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_BYTES", 700)
    lt.save(tmp_path, {"tables": (saved := trained())})
    for table in helpers.manifest(tmp_path)["modules"][0]["tables"]:
        chunks = table["parts"][0]["chunks"]
        assert len(chunks) > 1
        assert sum(chunk["rows"] for chunk in chunks) == saved.stats()[table["name"]].rows
        for chunk in chunks:
            found = safetensors.torch.load_file(
                helpers.generation(tmp_path) / chunk["file"]["name"]
            )
            first = chunk["first_id"]
            ids = found.pop("ids") if first is None else torch.arange(first, first + chunk["rows"])
            assert_same_bits(found, saved.read_rows(table["name"], ids))
    lt.load(tmp_path, {"tables": (loaded := embeddings(seed=1))})
    helpers.assert_equal_now_and_later(loaded, saved)


def test_a_save_works_while_the_interpreter_is_exiting(tmp_path, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    lt.save(tmp_path, {"tables": (saved := trained())})
    lt.load(tmp_path, {"tables": (loaded := embeddings())})
    assert_same_bits(rows(loaded), rows(saved))


def test_frozen_tables_take_the_weights_and_trainable_ones_start_from_them(tmp_path):
    lt.save(tmp_path / "full", {"tables": (saved := trained())})
    lt.load(tmp_path / "full", {"tables": (frozen := embeddings(None, seed=1))})
    assert_same_bits(rows(frozen), helpers.weights(saved))

    lt.save(tmp_path / "weights", {"tables": frozen})
    lt.load(tmp_path / "weights", {"tables": (tuned := trained(seed=2))})
    expected = embeddings()
    for table in expected.tables:
        ids = reference.id_pool(table)
        expected.write_rows(table.name, ids, saved.read_rows(table.name, ids)["weight"])
    helpers.assert_equal_now_and_later(tuned, expected)


def test_a_field_is_converted_to_the_dtype_that_the_table_declares(tmp_path):
    lt.save(tmp_path, {"tables": (saved := trained())})
    lt.load(tmp_path, {"tables": (narrow := embeddings(None, dtype=torch.bfloat16))})
    expected = {key: weight.bfloat16() for key, weight in helpers.weights(saved).items()}
    assert_same_bits(rows(narrow), expected)


def test_some_of_the_objects_can_be_loaded(tmp_path):
    lt.save(tmp_path, (saved := Run().train(0, 2)).objects)
    (helpers.generation(tmp_path) / "object-1.safetensors").unlink()
    lt.load(tmp_path, {"model": (model := helpers.Model(embeddings(None, seed=5)))})
    ids = lt.Ids.from_dict({"item": [0, 50], "user": [-1, 424242]})
    assert_same_bits(model.eval()(ids), saved.model.eval()(ids))


def test_several_modules_are_found_and_a_shared_one_is_written_once(tmp_path):
    def objects(first, second):
        return {"model": nn.ModuleDict({"a": first, "b": second, "c": first}), "again": second}

    saved = trained(seed=1), trained(ROWWISE, seed=2)
    lt.save(tmp_path, objects(*saved))
    assert len(list(helpers.generation(tmp_path).glob("rows-*"))) == 4
    loaded = embeddings(), embeddings(ROWWISE)
    lt.load(tmp_path, objects(*loaded))
    for actual, expected in zip(loaded, saved, strict=True):
        helpers.assert_equal_now_and_later(actual, expected)


def test_a_checkpoint_loads_with_or_without_wrappers(tmp_path):
    def wrapped(model):
        model.top[1] = nn.DataParallel(torch.compile(model.top[1], backend="eager"))
        model.tables = torch.compile(model.tables, backend="eager")
        return torch.compile(model, backend="eager")

    expected = Run().train(0, 2)
    lt.save(tmp_path, {"model": expected.model})
    lt.load(tmp_path, {"model": (middle := wrapped(Run(seed=5).model))})
    lt.save(tmp_path, {"model": middle})
    lt.load(tmp_path, {"model": (plain := Run(seed=6).model)})
    assert_same_bits(plain.state_dict(), expected.model.state_dict())


def test_a_child_that_is_only_named_like_a_wrapped_one_keeps_its_name(tmp_path):
    lt.save(tmp_path, {"model": nn.ModuleDict({"module": nn.Linear(1, 1)})})
    tree = json.loads((helpers.generation(tmp_path) / "object-0.json").read_text())
    assert [key for key, _ in tree["ordered_dict"][0]] == ["module.weight", "module.bias"]


def test_pending_gradients_stop_a_save_and_are_dropped_by_a_load(tmp_path):
    module, ids = trained(), lt.Ids.from_dict({"item": [1], "user": [2]})
    module(ids).pooled.sum().backward()
    with pytest.raises(lt.InputError, match=r"gradients pending.*step\(\) or zero_grad\(\)"):
        lt.save(tmp_path / "new", {"tables": module})
    assert not (tmp_path / "new").exists()
    module.optimizer.step()
    assert module.read_rows("user", [2])["momentum1"].all()

    lt.save(tmp_path, {"tables": module})
    before = rows(module)
    module(ids).pooled.sum().backward()
    lt.load(tmp_path, {"tables": module})
    module.optimizer.step()
    assert_same_bits(rows(module), before)


ITEM, USER = helpers.tables()


@pytest.mark.parametrize(
    ("tables", "rule", "message"),
    [
        ([ITEM, lt.Table("user", 1)], ADAM, "'user' has dim=1, and was saved with dim=10"),
        ([ITEM, lt.Table("user", 10, rows=5)], ADAM, "Build it with rows=None"),
        ([USER, lt.Table("item", 10, rows=102)], ADAM, "Build it with rows=101"),
        ([ITEM, USER, lt.Table("new", 10)], ADAM, "has no table 'new'"),
        ([ITEM], ADAM, "'user', which the module lacks"),
        ([ITEM, USER], ROWWISE, "rule RowwiseAdagrad, and was saved with the state of Adam"),
        ([ITEM, USER], lt.rules.LAMB(lr=0.1), "rule LAMB, and was saved with the state of Adam"),
        ([ITEM, USER], dataclasses.replace(ADAM, max_norm=1.0), "max_norm"),
    ],
)
def test_other_tables_are_refused_and_nothing_changes(tmp_path, tables, rule, message):
    lt.save(tmp_path, {"box": helpers.Box("saved"), "tables": trained()})
    box, module = helpers.Box("kept"), lt.Embeddings(tables, rule)
    module.write_rows(tables[0].name, [0], torch.ones(1, 10))
    before = rows(module)
    with pytest.raises(lt.InputError, match=message):
        lt.load(tmp_path, {"box": box, "tables": module})
    assert box.value == "kept"
    assert_same_bits(rows(module), before)


def test_objects_that_do_not_fit_are_refused_and_nothing_changes(tmp_path):
    lt.save(tmp_path, Run().train(0, 3).objects)
    run, wider = Run(seed=4).train(0, 1), Run(seed=5)
    wider.model.top[2] = nn.Linear(4, 2)
    before = run.everything(), wider.everything()
    other_optimizer = torch.optim.Adam(run.model.top[0].parameters())
    for objects, message in [
        (wider.objects, r"'model' cannot load .*size mismatch for top\.2\.weight"),
        ({**run.objects, "dense": other_optimizer}, "'dense' cannot load"),
        ({**run.objects, "ema": helpers.Box()}, r"no 'ema'; it holds \['model', 'dense', "),
        ({"model": run.model.top}, "no embedding module, and was saved with .* at 'tables'"),
    ]:
        with pytest.raises(lt.InputError, match=message):
            lt.load(tmp_path, objects)
        assert_same_bits((run.everything(), wider.everything()), before)
