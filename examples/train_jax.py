"""Data-parallel training with JAX: each rank fits its own batches, and allfold averages the gradients.

allfold run -n 2 -- python examples/train_jax.py
"""

from typing import Any

import allfold
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

BATCH, FEATURES, STEPS = 24, 8, 60


def average(group: allfold.Group, tree: Any) -> Any:
    """The mean of every array in `tree` over all ranks. It works inside `jax.jit` too."""

    def on_host(arrays: list[Any]) -> list[Any]:
        # JAX's arrays must not change, so the results go to new ones.
        means = [np.empty(it.shape, it.dtype) for it in arrays]
        pairs = zip(arrays, means, strict=True)
        allfold.wait_all([group.all_reduce(it, "avg", out=out, async_op=True) for it, out in pairs])
        return means

    arrays, structure = jax.tree.flatten(tree)
    # `ordered` keeps the compiler from dropping or reordering calls, which all ranks must make.
    return jax.tree.unflatten(structure, io_callback(on_host, arrays, arrays, ordered=True))


def loss_of(weights: dict[str, Any], inputs: Any, targets: Any) -> Any:
    return jnp.mean((inputs @ weights["slopes"] + weights["bias"] - targets) ** 2)


def main() -> None:
    group = allfold.Group.from_env()

    @jax.jit
    def step(weights: dict[str, Any], inputs: Any, targets: Any) -> Any:
        loss, gradients = average(group, jax.value_and_grad(loss_of)(weights, inputs, targets))
        return loss, jax.tree.map(lambda old, gradient: old - 0.1 * gradient, weights, gradients)

    weights = {"slopes": jnp.zeros(FEATURES), "bias": jnp.zeros((), jnp.bfloat16)}
    random = np.random.default_rng(0)
    for _ in range(STEPS):
        inputs = random.normal(size=(BATCH, FEATURES))[group.rank :: group.size]
        loss, weights = step(weights, inputs, inputs @ np.arange(FEATURES) + 2)
    print(f"loss {loss:.4f}, slopes", *(f"{it:.6f}" for it in weights["slopes"]))
    # Callbacks run in the background, and need the group until they have ended.
    jax.effects_barrier()  # type: ignore[no-untyped-call]
    group.shutdown()


if __name__ == "__main__":
    main()
