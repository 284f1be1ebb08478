import pytest
import torch

import longtail as lt

BATCH, DIM = 70_000, 128  # an output that is recycled, in any dtype


def looking_up(dtype=torch.float32, pooling="sum"):
    table = lt.Table("t", DIM, rows=3, features={"t": pooling})
    embeddings = lt.Embeddings([table], lt.rules.SGD(1.0), output_dtype=dtype)
    embeddings.write_rows("t", [0, 1, 2], torch.arange(3.0)[:, None].expand(3, DIM))

    def look_up(id_, batch=BATCH):
        out = embeddings(lt.Ids.from_dict({"t": torch.full((batch,), id_)}))
        return out.pooled if pooling else out["t"]

    return embeddings, look_up


@pytest.mark.parametrize("pooling", ["sum", None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_output_is_reused_only_once_nothing_shares_it(dtype, pooling):
    _, look_up = looking_up(dtype, pooling)
    first = look_up(1)
    address, shared = first.data_ptr(), first.detach()[-1].view(torch.int16).numpy()
    before = shared.copy()
    del first
    second = look_up(2)
    assert (shared == before).all()
    del shared
    # Another tensor of this size would get the address, had it gone back to the system.
    decoy, third = torch.empty_like(second), look_up(0, BATCH - 1)
    assert third.data_ptr() == address != decoy.data_ptr()
    assert third.shape == (BATCH - 1, DIM)
    assert (second == 2).all()
    assert (third == 0).all()


def test_a_large_output_may_change_in_place_and_outgrow_its_memory():
    embeddings, look_up = looking_up()
    look_up(1).mul_(2.0**-17).sum().backward()
    embeddings.optimizer.step()
    assert (look_up(1, 2 * BATCH) == 1 - BATCH * 2.0**-17).all()
