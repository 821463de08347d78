"""One of two ranks that all-reduce small and large arrays, and compare the bits with NumPy's."""

import platform

import numpy as np

import allfold

group = allfold.Group.from_env()
assert group.size == 2
for dtype in ["float16", "float32", "float64", "int32"]:
    for length in [1, 1001, 1_000_003]:
        inputs = [np.random.default_rng(rank).integers(-9999, 9999, length) for rank in range(2)]
        first, second = ((values / 7).astype(dtype) for values in inputs)
        data = [first, second][group.rank].copy()
        group.all_reduce(data)
        assert data.tobytes() == (first + second).tobytes(), (dtype, length)
print(f"rank {group.rank} on {platform.machine()}: every sum is right")
group.shutdown()
