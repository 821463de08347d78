"""Trains a tiny model with DeepSpeed's ZeRO.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 examples/frameworks/with_deepspeed.py --stage 3
"""

import deepspeed

import toy


def main() -> None:
    parser = toy.make_parser(__doc__)
    parser.add_argument("--stage", type=int, choices=[1, 2, 3], default=2, help="default: 2")
    args = toy.parse_arguments(parser)
    deepspeed.init_distributed(dist_backend=args.backend)

    config = {
        "train_micro_batch_size_per_gpu": toy.BATCH,
        "zero_optimization": {
            "stage": args.stage,
            # The defaults are for large models: buckets of gigabytes, and in stage 3, parameters
            # as small as these would stay whole on every rank.
            "reduce_bucket_size": 2048,
            "allgather_bucket_size": 2048,
            "stage3_param_persistence_threshold": 0,
        },
        "zero_allow_untested_optimizer": True,  # SGD is not on DeepSpeed's list.
    }
    model = toy.make_model()
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=toy.make_optimizer(model), config=config
    )
    for batch in toy.make_rank_loader():
        loss = toy.loss_of(engine, batch)
        engine.backward(loss)
        engine.step()

    # In stage 3, a rank has whole parameters only inside this block.
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    toy.finish(weights, toy.mean_over_ranks(loss), args.save)


if __name__ == "__main__":
    main()
