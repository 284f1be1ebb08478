import torch

from longtail.models import dispatch, linear


def test_a_torch_without_its_private_parts_gives_the_same_layer(monkeypatch):
    monkeypatch.delattr(torch._C, "_len_torch_dispatch_stack")
    monkeypatch.delattr(torch._C._functorch, "is_legacy_batchedtensor")
    monkeypatch.setattr(dispatch, "_CAN_TELL", dispatch._can_tell())
    layer, inputs = linear.PaddedLinear(256, 256), torch.randn(256, 256)
    assert not dispatch.may_use_kernels(inputs)
    layer(inputs).sum().backward()
    torch.testing.assert_close(layer.weight.grad[0], inputs.sum(0), atol=1e-3, rtol=1e-4)
