"""Pipeline schedules match one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
)

from .models import STEPS, make_model, make_optimizer, trained_alone, weights, whole_batch

STAGES = 4
MICROBATCHES = 4


def train_own_stages(schedule_type):
    """Each block is a stage, and they are dealt to the ranks in turn."""
    model = make_model()
    own = range(dist.get_rank(), STAGES, dist.get_world_size())
    stages = [PipelineStage(model[index], index, STAGES, torch.device("cpu")) for index in own]
    schedule = schedule_type(
        stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=nn.functional.mse_loss
    )
    optimizer = make_optimizer(model)
    for step in STEPS:
        inputs, targets = whole_batch(step)
        optimizer.zero_grad()
        schedule.step(
            *([inputs] if 0 in own else []), target=targets if STAGES - 1 in own else None
        )
        optimizer.step()
    return {index: weights(model[index]) for index in own}


@pytest.mark.parametrize(
    ("size", "schedule_type"),
    [
        (4, ScheduleGPipe),
        (4, Schedule1F1B),
        (2, ScheduleInterleaved1F1B),
        (2, ScheduleInterleavedZeroBubble),
    ],
)
def test_training(ranks, size, schedule_type):
    by_stage = {}
    for result in ranks.run(size, train_own_stages, schedule_type):
        by_stage.update(result)
    in_order = [tensor for index in range(STAGES) for tensor in by_stage[index]]
    torch.testing.assert_close(in_order, trained_alone())
