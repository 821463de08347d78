"""Training that goes through a distributed checkpoint matches one process that never stopped."""

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from .models import (
    STEPS,
    assert_all_match,
    make_model,
    make_optimizer,
    own_batch,
    sharded,
    train,
    trained_alone,
    weights,
)

BEFORE, AFTER = STEPS[:2], STEPS[2:]


def state_of(model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def train_and_save(folder, in_background):
    model = sharded(make_model())
    optimizer = make_optimizer(model)
    train(model, own_batch, optimizer, BEFORE)
    state = state_of(model, optimizer)
    if in_background:
        # The saving thread makes calls while training does, so it needs a group of its own.
        saved = dcp.async_save(state, checkpoint_id=folder, process_group=dist.new_group())
        train(model, own_batch, optimizer, AFTER)
        saved.result()
    else:
        dcp.save(state, checkpoint_id=folder)
        train(model, own_batch, optimizer, AFTER)
    return weights(model)


def load_and_train(folder):
    model = sharded(make_model(seed=1))
    optimizer = make_optimizer(model)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(model, own_batch, optimizer, AFTER)
    return weights(model)


@pytest.mark.parametrize("in_background", [False, True], ids=["save", "async_save"])
def test_resuming_on_fewer_ranks(ranks, tmp_path, in_background):
    assert_all_match(ranks.run(3, train_and_save, tmp_path, in_background), trained_alone())
    assert_all_match(ranks.run(2, load_and_train, tmp_path), trained_alone())
