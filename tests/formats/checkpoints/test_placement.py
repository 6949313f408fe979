"""A placement's pieces make the tensors that slicing and transposing give, and join to the tensor again."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from moeq.formats.checkpoints.placement import Placement
from moeq.formats.dtypes import TensorType


@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    dtype=st.sampled_from([("BF16", np.uint16), ("F32", np.uint32)]),
    ranks=st.integers(1, 3),
    transposed=st.booleans(),
    cut=st.sampled_from([None, 0, 1]),
    breaks=st.sets(st.integers(0, 15)),
)
def test_any_runs_of_rows_fill_each_rank_s_tensor(shape, dtype, ranks, transposed, cut, breaks):
    rows, columns = (size * ranks for size in shape)
    matrix = np.arange(rows * columns, dtype=dtype[1]).reshape(rows, columns)
    names = tuple(f"rank{rank}/w" for rank in range(ranks))
    placement = Placement(TensorType(dtype[0], matrix.shape), names, transposed, cut)
    files = {name: np.full(stored.nbytes, 0xAA, np.uint8) for name, stored in placement.stored.items()}
    written = 0
    for start, stop in pairwise(sorted({0, rows, *(row for row in breaks if row < rows)})):
        for name, offset, data in placement.split(matrix[:start].nbytes, matrix[start:stop].view(np.uint8).ravel()):
            files[name][offset : offset + len(data)] = data
            written += len(data)

    assert written == sum(map(len, files.values()))
    for name, share in zip(names, [matrix] * ranks if cut is None else np.split(matrix, ranks, cut), strict=True):
        wanted = share.T if transposed else share
        assert placement.stored[name].shape == wanted.shape and files[name].tobytes() == wanted.tobytes()
        assert Placement.of_stored(placement.stored[name], names, transposed, cut) == placement
    assert placement.join(list(files.values())).tobytes() == matrix.tobytes()
