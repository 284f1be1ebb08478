"""Code that holds a converted module's `weight` gets the right gradient, or an error."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import longtail as lt
from longtail.conversion import table
from tests.conversion.models import DIM, assert_alike

IDS = torch.tensor([[1, 4], [4, 0]])


@pytest.fixture
def pair():
    plain = nn.Embedding(6, DIM)
    module = copy.deepcopy(plain)
    held = module.weight
    embeddings = lt.convert(module, lt.rules.SGD(1))
    assert module.weight is held
    return module, embeddings, plain


@pytest.mark.parametrize(
    "read",
    [
        lambda weight: torch.ones(2, DIM) @ weight.T,
        lambda weight: torch.ones(2, DIM).matmul(weight.transpose(0, 1)),
        lambda weight: functional.linear(torch.ones(2, DIM), weight=weight),
        lambda weight: weight[IDS],
        lambda weight: weight[-1],
        lambda weight: weight[1:5:2],
        lambda weight: weight[:, 2],
        lambda weight: weight[IDS[0] - 2],
        lambda weight: weight[torch.arange(6) > 3],
        lambda weight: weight.index_select(0, IDS[0]),
        lambda weight: weight.norm(2),
        lambda weight: torch.cat([weight, 2 * weight]),
        lambda weight: torch.einsum("ij,kj->ik", weight, weight),
        lambda weight: weight.chunk(2)[1] * weight.detach()[:3] * weight.data[0],
        lambda weight: weight.clone().mul_(2),
        lambda weight: weight.double(),
        lambda weight: functional.embedding_bag(IDS, weight),
    ],
)
def test_reading_it_gives_the_values_and_the_gradient(pair, read):
    module, embeddings, plain = pair
    outputs = [read(own.weight) for own in (module, plain)]
    assert_alike(outputs[0] + 0, outputs[1])
    (module(IDS).sum() + plain(IDS).sum() + sum(own.sin().sum() for own in outputs)).backward()
    embeddings.optimizer.step()
    assert_alike(module.state_dict()["weight"], plain.weight - plain.weight.grad)


def test_it_describes_itself_and_its_rows_without_reading_the_table(tmp_path):
    module = nn.Embedding(10**10, DIM, device="meta")
    with lt.convert(module, lt.rules.SGD(1), storage=lt.SSD(tmp_path, cache="1MB")):
        weight = module.weight
        assert (weight.shape, len(weight), weight.size(1)) == ((10**10, DIM), 10**10, DIM)
        assert (weight.dtype, weight.device.type, weight.grad) == (torch.float32, "cpu", None)
        assert_alike(weight[IDS], module(IDS))
        assert_alike(weight[-2:], module(torch.tensor([10**10 - 2, 10**10 - 1])))
        with pytest.raises(lt.CapacityError, match="Look up only the rows"):
            weight.sum()


@pytest.mark.parametrize(
    "change",
    [
        lambda module: nn.init.normal_(module.weight),
        lambda module: nn.init.xavier_uniform_(module.weight),
        lambda module: nn.init.zeros_(module.weight),
        lambda module: module.weight.data.copy_(torch.ones(6, DIM)),
        lambda module: module.weight.data[0].fill_(0),
        lambda module: module.weight[0].zero_(),
        lambda module: module.weight[1:].mul_(2),
        lambda module: module.weight.__setitem__(0, 1.0),
        lambda module: module.weight.detach().__imul__(2),
        lambda module: torch.ones(6, DIM, out=module.weight.data),
        lambda module: torch._foreach_mul_([module.weight], 2),
        lambda module: setattr(module.weight, "data", torch.ones(6, DIM)),
        lambda module: setattr(module, "weight", nn.Parameter(torch.ones(6, DIM))),
        lambda module: module.weight.register_hook(print),
    ],
)
def test_changing_it_is_an_error_that_names_the_remedy(pair, change):
    module, _, plain = pair
    with torch.no_grad(), pytest.raises(lt.InputError, match=r"embeddings\.write_rows"):
        change(module)
    assert_alike(module.state_dict(), plain.state_dict())


def test_its_array_is_read_only(pair):
    module, _, plain = pair
    array = module.weight.detach().cpu().numpy()
    assert (array == plain.weight.detach().numpy()).all()
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0


def test_a_layer_tied_to_it_later_trains_the_table(pair):
    module, embeddings, plain = pair
    head = nn.Linear(DIM, 6, bias=False)
    head.weight = module.weight
    optimizer = lt.optim.combine(torch.optim.SGD(head.parameters(), 1), embeddings.optimizer)
    head(torch.ones(DIM)).sum().backward()
    optimizer.step()
    assert_alike(module.state_dict()["weight"], plain.weight - 1)


def test_a_function_whose_gradient_would_be_lost_is_an_error(pair):
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, values: 2 * values)

    with pytest.raises(lt.InputError, match=r"weight\.clone\(\)"):
        Doubled.apply(pair[0].weight).sum().backward()


def test_training_on_the_whole_of_a_large_table_is_warned_of(pair, monkeypatch):
    monkeypatch.setattr(table, "MANY_ROWS", 6)
    with pytest.warns(UserWarning, match="weight_decay"):
        pair[0].weight.square().sum().backward()


@pytest.mark.parametrize(
    "read",
    [
        lambda module: module(IDS) @ module.weight.T,
        lambda module: module.weight[IDS] * module.weight.shape[1],
        lambda module: functional.embedding(IDS, module.weight) + module.weight[:2],
    ],
)
def test_compiled_code_may_read_it(pair, read):
    module, embeddings, plain = pair
    torch.compile(read, backend="aot_eager")(module).square().sum().backward()
    embeddings.optimizer.step()
    read(plain).square().sum().backward()
    assert_alike(module.state_dict()["weight"], plain.weight.detach() - plain.weight.grad)
