"""What torch programs can use beyond ``init_process_group("allfold")``, which needs no import."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from allfold import _memory
from allfold.torch._replica import Replica
from allfold.torch._routes import member_of

__all__ = ["Replica", "empty"]


def empty(
    shape: int | Iterable[int],
    *,
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """A tensor in shared memory, which the ranks of `group` use in place, with no staging.

    Only this rank takes part. Each tensor is a mapping in every rank, so make few and slice them.
    """
    native = member_of(group).native
    like = torch.empty(_memory.lengths(shape), dtype=dtype, device="meta")
    if like.numel() == 0:
        return torch.empty_like(like, device="cpu")
    flat = torch.frombuffer(_memory.allocate(native, like.nbytes), dtype=like.dtype)
    return flat.resize_(like.shape)
