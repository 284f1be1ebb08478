import itertools

import pytest
import torch

from longtail.core.errors import InputError
from longtail.models import BY_NAME, DLRM, DCNv2, DeepFM


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def dots(vectors):
    return torch.stack([(a * b).sum(1) for a, b in itertools.combinations(vectors, 2)], dim=1)


def test_deepfm_adds_linear_terms_pairs_and_the_network():
    model, vectors = DeepFM(3, 4, numbers=2), list(torch.randn(3, 5, 4))
    linear, numbers = torch.randn(5, 3), torch.randn(5, 2)
    deep = model.output(model.top(torch.cat([*vectors, numbers], 1)))[:, 0]
    expected = linear.sum(1) + dots(vectors).sum(1) + deep
    torch.testing.assert_close(model(torch.cat([*vectors, linear], 1), numbers), expected)


def test_dlrm_takes_each_pair_once():
    model, vectors, numbers = DLRM(3, 4, numbers=2), list(torch.randn(3, 5, 4)), torch.randn(5, 2)
    bottom = model.bottom(numbers)
    expected = model.output(model.top(torch.cat([bottom, dots([bottom, *vectors])], 1)))[:, 0]
    torch.testing.assert_close(model(torch.cat(vectors, 1), numbers), expected)


def test_dcn_crosses_with_the_first_layer():
    model, pooled = DCNv2(3, 4), torch.randn(5, 12)
    crossed = pooled
    for down, up in model.cross:
        crossed = pooled * (crossed @ (up.weight @ down.weight).T + up.bias) + crossed
    expected = model.output(torch.cat([crossed, model.top(pooled)], 1))[:, 0]
    torch.testing.assert_close(model(pooled), expected)


@pytest.mark.parametrize("kind", BY_NAME.values())
def test_a_lone_feature_gets_a_gradient_and_a_wrong_shape_an_error(kind):
    model = kind(1, 4)
    pooled = torch.randn(5, 4 + kind.has_linear_terms, requires_grad=True)
    model(pooled).sum().backward()
    assert pooled.grad.abs().sum(0).min() > 0
    assert model(pooled[:0]).shape == (0,)
    with pytest.raises(InputError, match=r"expects pooled \[batch, [45]\]"):
        model(torch.randn(5, 9))


def test_dlrm_takes_the_widths_of_its_bottom():
    def shapes(**options):
        return [tuple(layer.weight.shape) for layer in DLRM(3, 4, 2, [9, 7], **options).bottom[::2]]

    assert shapes() == [(9, 2), (4, 9)]
    assert shapes(bottom=[6, 5]) == [(6, 2), (5, 6), (4, 5)]
    assert shapes(bottom=[]) == [(4, 2)]
    with pytest.raises(InputError, match="bottom"):
        shapes(bottom=[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("numbers", [0, 2])
@pytest.mark.parametrize("kind", BY_NAME.values())
def test_a_traced_or_exported_model_takes_any_batch_size(kind, numbers):
    def batch(size):
        pooled = torch.randn(size, 3 * (16 + kind.has_linear_terms))
        return (pooled, torch.randn(size, numbers)) if numbers else (pooled,)

    model, first, other = kind(3, 16, numbers), batch(5), batch(9)
    sizes = [{0: torch.export.Dim.DYNAMIC}] * len(first)
    exported = torch.export.export(model, first, dynamic_shapes=sizes).module()
    for served in (exported, torch.jit.trace(model, first)):
        torch.testing.assert_close(served(*other), model(*other))
