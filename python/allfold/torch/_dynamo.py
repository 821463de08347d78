"""Keeps `torch.compile` out of the backend.

Inside a compiled function, Dynamo tries to trace every Python frame that starts, also one that
C++ calls, as DDP does when it broadcasts. It fails on ours.
"""

import inspect
from typing import TypeVar

from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)

# As `torch.compiler.disable` would, but at no cost for each call, and without importing Dynamo.
_SKIP = eval_frame._FrameAction.SKIP
_SKIP_WITH_CALLEES = eval_frame._FrameExecStrategy(_SKIP, _SKIP)


def untraced(cls: _Class) -> _Class:
    """Has Dynamo skip the methods of a class, and all that they call."""
    for method in filter(inspect.isfunction, vars(cls).values()):
        eval_frame.set_code_exec_strategy(method.__code__, _SKIP_WITH_CALLEES)
    return cls
