import math
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import longtail as lt
from longtail.rules import Field, Rule, row_sum
from longtail.rules.program import trace


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("sgd", "lr", -1),
        ("sgd", "lr", math.nan),
        ("sgd", "lr", "0.1"),
        ("sgd", "weight_decay", -0.1),
        ("sgd", "max_norm", 0),
        ("sgd", "stochastic_rounding", 1),
        ("adagrad", "eps", 0),
        ("rowwise-adagrad", "decoupled", "yes"),
        ("adam", "betas", (0.9, 1.0)),
        ("lamb", "betas", 0.9),
        ("partial-rowwise-adam", "momentum2_dtype", torch.float16),
        ("lars", "eta", 0),
        ("lars", "momentum", 1),
    ],
)
def test_settings_are_checked_when_a_rule_is_made(name, setting, value):
    with pytest.raises(lt.InputError, match=f": {setting} is .*; give "):
        lt.rules.BY_NAME[name](**{"lr": 0.1, setting: value})


@pytest.mark.parametrize("kind", lt.rules.BY_NAME.values())
def test_numbers_are_no_part_of_a_kernel(kind):
    assert trace(kind(0.1, max_norm=1)) == trace(kind(0, weight_decay=0.5, max_norm=2.5))


def test_the_rule_in_the_manual_works_from_outside_the_package(device):
    manual = (Path(__file__).parents[2] / "docs" / "rules.md").read_text()
    (code,) = [
        block for block in re.findall(r"```python\n(.*?)```", manual, re.S) if "class " in block
    ]
    names = {"__name__": __name__}
    exec(code, names)
    embeddings = lt.Embeddings([lt.Table("t", 10)], names["RMSprop"](0.01, 0.9), device=device)
    row = embeddings.read_rows("t", [3])["weight"].requires_grad_()
    twin = torch.optim.RMSprop([row], 0.01, alpha=0.9)
    for step in range(3):
        row.grad = torch.linspace(-1, step + 1, 10, device=device)[None]
        embeddings(lt.Ids.from_dict({"t": [3]})).pooled.backward(row.grad)
        embeddings.optimizer.step()
        twin.step()
    stored = embeddings.read_rows("t", [3])
    torch.testing.assert_close(stored, {"weight": row, "square": twin.state[row]["square_avg"]})


def custom(update, *fields):
    methods = {"update": update, "fields": lambda _: fields}
    return dataclass(frozen=True)(type("Custom", (Rule,), methods))(0.5)


def test_every_operation_of_the_arithmetic(device):
    def update(rule, row):
        clamped = lt.rules.maximum(lt.rules.minimum(row.grad, 0.5), -0.25)
        row.weight = abs(-clamped) * (-rule.lr) ** row.step + 1 / (2 + row.grad**2)
        row.state["count"] = 3

    rule = custom(update, Field("count", per_row=True))
    embeddings = lt.Embeddings([lt.Table("t", 10)], rule, device=device)
    grad = torch.linspace(-1, 1, 10, device=device)[None]
    embeddings(lt.Ids.from_dict({"t": [3]})).pooled.backward(grad)
    embeddings.optimizer.step()
    stored = embeddings.read_rows("t", [3])
    torch.testing.assert_close(
        stored["weight"], grad.clamp(-0.25, 0.5).abs() * -0.5 + 1 / (2 + grad**2)
    )
    assert stored["count"].tolist() == [3]


@pytest.mark.parametrize(
    ("update", "fields", "message"),
    [
        (lambda rule, row: rule.weight_decay > 0, (), "cannot branch"),
        (lambda rule, row: rule.weight_decay != 0, (), "cannot branch"),
        (lambda rule, row: row.grad**3, (), "only settings and the step"),
        (lambda rule, row: row_sum(row.step), (), "one number for each column"),
        (lambda rule, row: row.state.update(s=row.grad), (), r"sets the state \['s'\]"),
        (lambda rule, row: row.state.update(s=row.grad), (Field("s", per_row=True),), "row_mean"),
        (lambda rule, row: None, (Field("step"),), "distinct identifiers other than"),
        (lambda rule, row: None, ("square",), r"fields\(\) gives \('square',\)"),
        (lambda rule, row: None, (Field("s"),), "changes nothing"),
        (lambda rule, row: row.weight - rule.lr * row.grad, (), "returns a value"),
        (lambda rule, row: setattr(row, "weights", row.grad), (), "no attribute 'weights'"),
        (lambda rule, row: setattr(row, "weight", None), (), "NoneType.*stand-ins"),
        (lambda rule, row: row.state["s"], (), "KeyError: 's'.*stand-ins"),
        (lambda rule, row: torch.sqrt(row.grad), (), "stand-ins, not tensors"),
        (lambda rule, row: row.grad * torch.ones(10), (), "stand-ins, not tensors"),
    ],
)
def test_a_rule_that_cannot_be_compiled_is_told_why(update, fields, message):
    with pytest.raises(lt.InputError, match=message):
        lt.Embeddings([lt.Table("t", 10)], custom(update, *fields))
