import itertools

import pytest
import torch
from torch.autograd import forward_ad

from longtail.core.errors import InputError
from longtail.models import dot_interaction


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inputs(batch=5, count=3, dim=16):
    return [torch.randn(batch, *shape, requires_grad=True) for shape in ([dim], [count, dim])]


def reference(first, others, pair_first=True, pad_to=1):
    vectors = [first.double()] * pair_first + list(others.double().unbind(1))
    dots = [(a * b).sum(1, keepdim=True) for a, b in itertools.combinations(vectors, 2)]
    joined = torch.cat([first.double(), *dots], 1) + 0 * others.sum()
    return torch.nn.functional.pad(joined, (0, -joined.shape[1] % pad_to)).to(first.dtype)


def with_gradients(function, first, others, **options):
    output = function(first, others, **options)
    # Not contiguous, as the gradient of a slice or a sum is not.
    grad = torch.randn(output.shape[::-1], generator=torch.Generator().manual_seed(1)).T
    return output, *torch.autograd.grad(output, (first, others), grad.to(output))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dim", [1, 16, 150])
@pytest.mark.parametrize(
    ("batch", "count"), [(0, 3), (3, 0), (3, 1), (1, 3), (65, 6), (300, 26), (2, 32)]
)
def test_values_and_gradients_equal_the_reference(batch, count, dim):
    first, others = inputs(batch, count, dim)
    for pair_first, pad_to in itertools.product([True, False], [1, 16, 100]):
        options = {"pair_first": pair_first, "pad_to": pad_to}
        assert_close(
            with_gradients(dot_interaction, first, others, **options),
            with_gradients(reference, first, others, **options),
        )


def test_float32_is_fused_and_other_dtypes_are_not(real_device):
    for dtype in (torch.float32, torch.float64):
        first, others = (own.to(real_device, dtype) for own in inputs())
        results = with_gradients(dot_interaction, first, others, pad_to=8)
        assert_close(results, with_gradients(reference, first, others, pad_to=8))
        assert ("Fused" in results[0].grad_fn.name()) == (first.is_cpu and dtype == torch.float32)


def test_strided_inputs_are_read_rightly():
    first, others = inputs(dim=32)
    views = first[:, ::2], others.flip(1)[:, :2, 16:]
    assert_close(with_gradients(dot_interaction, *views), with_gradients(reference, *views))


def test_a_bad_sample_spoils_no_other():
    first, others = inputs(batch=4, count=6, dim=1)
    others.data[1] = torch.inf
    for result in with_gradients(dot_interaction, first, others):
        assert result.flatten(1).isfinite().all(1).tolist() == [True, False, True, True]


def test_the_bits_do_not_depend_on_the_threads(threads):
    given, results = inputs(1000, 26), []
    for count in (1, 3):
        threads(count)
        results.append(with_gradients(dot_interaction, *given))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("pair_first", [True, False])
def test_the_gradient_has_a_gradient(pair_first):
    def penalty(function, *given):
        output = function(*given, pair_first=pair_first, pad_to=16)
        grads = torch.autograd.grad(output.sin().sum(), given, create_graph=True)
        return torch.autograd.grad(sum(grad.square().mean() for grad in grads), given)

    given = inputs()
    assert_close(penalty(dot_interaction, *given), penalty(reference, *given))


def test_transforms_and_forward_mode_work():
    first, others = inputs()
    jacobians = [torch.func.jacrev(own)(first, others) for own in (dot_interaction, reference)]
    assert_close(*jacobians)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(first, torch.ones_like(first))
        tangent = forward_ad.unpack_dual(dot_interaction(dual, others)).tangent
    assert_close(tangent, jacobians[1].sum((2, 3)))


def test_it_compiles_whole_for_any_batch_size():
    compiled = torch.compile(dot_interaction, fullgraph=True, backend="aot_eager")
    for batch in (5, 9, 12):
        given = inputs(batch)
        assert_close(with_gradients(compiled, *given), with_gradients(reference, *given))


def test_shapes_that_disagree_are_refused():
    with pytest.raises(InputError, match=r"got \[5, 8\], \[5, 3, 16\]"):
        dot_interaction(torch.randn(5, 8), torch.randn(5, 3, 16))
