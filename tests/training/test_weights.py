import numpy as np
import pytest
from safetensors.numpy import load_file

from longtail.runs.weights import WeightFile
from longtail.training.gathering import _merged, _side_by_side


@pytest.mark.parametrize("seed", range(20))
def test_blocks_cut_anywhere_join_into_the_table(seed):
    rng = np.random.default_rng(seed)
    ids = np.unique(rng.integers(-(2**63), 2**63, rng.integers(1, 200)))
    table = rng.random((len(ids), 5))

    def pieces(own, columns):
        cuts = np.sort(rng.integers(0, len(own) + 1, 6))
        return ((ids[at], table[at, columns]) for at in np.split(own, cuts) if len(at))

    def block(columns):
        owners = rng.integers(0, parts := rng.integers(1, 5), len(ids))
        return _merged([pieces(np.flatnonzero(owners == p), columns) for p in range(parts + 1)])

    joined = list(_side_by_side([block(slice(0, 2)), block(slice(2, 3)), block(slice(3, 5))]))
    assert np.array_equal(np.concatenate([own for own, _ in joined]), ids)
    assert np.array_equal(np.concatenate([weights for _, weights in joined]), table)


def test_arrays_written_in_turns_open_with_the_library(tmp_path):
    arrays = {
        "weight": np.arange(21, dtype=np.int8).reshape(3, 7).T,
        "ids": np.arange(7) - 2**62,
        "none": np.empty((0, 4), np.float32),
    }
    pieces = [(key, array[at : at + 3]) for at in (0, 3, 6) for key, array in arrays.items()]
    WeightFile("f0", WeightFile.of("", arrays).shapes, pieces).write(tmp_path)
    found = load_file(tmp_path / "f0.safetensors")
    assert found.keys() == arrays.keys()
    assert all(np.array_equal(found[key], array) for key, array in arrays.items())
