"""Follows device graphs that have captured calls. A replay makes those calls without the host."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

Replay = Callable[[], Callable[[], None]]
"""Called before a replay. It returns what to call afterwards."""


class _Captures:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.under_way = 0
        self.polling = threading.RLock()
        """Held while a thread asks a device about its events, which would spoil any thread's capture."""
        self.replays: dict[object, Replay] = {}
        """For the graph that is being captured, by group."""


CAPTURES = _Captures()


def patch(device_type: str, before_capture: Callable[[], None]) -> None:
    module = torch.get_device_module(device_type)
    if (own := getattr(module, f"{device_type.upper()}Graph", None)) is not None:
        _patch_class(own, before_capture)
    if (general := getattr(torch.accelerator, "Graph", None)) is not None:
        _patch_class(general, before_capture)


@functools.cache
def _patch_class(graph_class: Any, before_capture: Callable[[], None]) -> None:
    begin, end, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        with CAPTURES.polling:
            before_capture()
            begin(graph, *args, **kwargs)
            CAPTURES.under_way += 1

    @functools.wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
        try:
            end(graph, *args, **kwargs)
        finally:
            graph.allfold_replays, CAPTURES.replays = list(CAPTURES.replays.values()), {}
            CAPTURES.under_way = max(0, CAPTURES.under_way - 1)

    @functools.wraps(replay)
    def replay_as_call(graph: Any) -> None:
        afterwards = [before() for before in getattr(graph, "allfold_replays", ())]
        try:
            replay(graph)
        finally:
            for after in afterwards:
                after()

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
    graph_class.replay = replay_as_call
