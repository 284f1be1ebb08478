"""Optional: runs where the `peers` extra is installed, on the settings that FBGEMM gets right."""

import pytest
import torch

import longtail as lt

ops = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("sgd", "EXACT_SGD"),
        ("adagrad", "EXACT_ADAGRAD"),
        ("rowwise-adagrad", "EXACT_ROWWISE_ADAGRAD"),
    ],
)
@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_training_agrees_with_fbgemm(name, theirs, pooling, weighted):
    tables = [lt.Table(own, 16, rows=50, features={own: pooling}) for own in "ab"]
    ours = lt.Embeddings(tables, lt.rules.BY_NAME[name](0.1))
    peer = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(50, 16, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)] * 2,
        optimizer=ops.OptimType[theirs],
        learning_rate=0.1,
        pooling_mode=ops.PoolingMode[pooling.upper()],
    )

    def rows():
        return [ours.read_rows(own, range(50))["weight"] for own in "ab"]

    for target, source in zip(peer.split_embedding_weights(), rows(), strict=True):
        target.copy_(source)
    torch.manual_seed(0)
    for _ in range(10):
        offsets = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(5, (64,)).cumsum(0)])
        values, grad = torch.randint(50, (int(offsets[-1]),)), torch.randn(32, 32)
        weights = torch.rand(len(values)) if weighted else None
        outputs = [
            ours(lt.Ids(["a", "b"], values, offsets, weights)).pooled,
            peer(values, offsets, weights),
        ]
        torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
        torch.autograd.backward(outputs, [grad, grad])
        ours.optimizer.step()
    torch.testing.assert_close(rows(), peer.split_embedding_weights(), rtol=1e-4, atol=1e-4)
