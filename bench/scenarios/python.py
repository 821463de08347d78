"""The comparisons through torch and NumPy, on 2 ranks of one host, for `make compare-python`."""

from contenders.mpi_libraries import MPIS
from contenders.mpi_ranks import tuned
from contenders.python_ranks import GLOO, AllfoldArrays, Mpi4py, Torch, torch_supports
from contenders.tuning import best_placement
from harness.case import MOVES, NO_SIZE, REDUCTIONS, SIZES, Case
from harness.scenario import OURS, Comparison, Scenario
from harness.targets import cost, mean_ratio, worst_ratio
from scenarios.core import FEW_SIZES, cases, sizes_for

LAYERS = 8
WIDTH = 2048
BATCH = 8
EMPTY_BACKEND = "Empty backend"
NO_DDP = "No DDP"

GLOO_NOTE = (
    "Gloo has several threads for each rank. With two cores to run them, its small calls are far "
    "slower than on a large machine. The MPIs are the better comparison."
)


def against_mpi4py(case: Case, mean: float, worst: float) -> Comparison:
    mpis = [tuned(it, case, Mpi4py) for it in MPIS]
    if case.collective == "all-reduce":
        mpis = [best_placement(it) for it in mpis]
    title, targets = f"NumPy against mpi4py: {case.title}", [mean_ratio(mean), worst_ratio(worst)]
    return Comparison(title, case, SIZES[:-1], [AllfoldArrays(), *mpis], targets)


SCENARIOS = [
    Scenario(
        "torch",
        "All-reduce through torch",
        [
            Comparison(
                "`dist.all_reduce` against Gloo",
                Case(),
                SIZES,
                [Torch(OURS), GLOO],
                [mean_ratio(20), worst_ratio(4)],
            ),
            Comparison(
                "`dist.all_reduce` beside a Python backend that does nothing",
                Case(),
                [8],
                [Torch(OURS, "drivers.torch_driver.all_reduce_and_empty_backend")],
                [cost("Time over that backend's", EMPTY_BACKEND, 2, 8)],
                baselines=[EMPTY_BACKEND],
                has_fixed_sizes=True,
            ),
        ],
        seconds=0.1,
        note=GLOO_NOTE,
    ),
    Scenario(
        "torch-others",
        "The other calls through torch",
        [
            Comparison(f"torch: {it.title}", it, sizes_for(it, FEW_SIZES), [Torch(OURS), GLOO])
            for it in cases([*REDUCTIONS[1:], *MOVES, "barrier"]) + cases(REDUCTIONS, dtype="bf16")
            if torch_supports(it)
        ],
        rounds=1,
        note=GLOO_NOTE,
    ),
    Scenario(
        "ddp",
        "DDP on linear layers",
        [
            Comparison(
                f"A DDP step on {LAYERS} layers of {WIDTH} × {WIDTH}, against Gloo",
                Case(),
                NO_SIZE,
                [Torch(OURS, "drivers.torch_driver.training_steps", pinned=False)],
                [worst_ratio(1.25)],
                baselines=[NO_DDP],
            )
        ],
        note=f"A step is a forward pass, a backward pass and an SGD update, at batch {BATCH} with "
        "`gradient_as_bucket_view`. Each rank has one thread and is not pinned, as under torchrun.",
    ),
    Scenario(
        "numpy",
        "Calls on NumPy arrays",
        [
            against_mpi4py(Case(), mean=3, worst=1.2),
            against_mpi4py(Case("reduce-scatter", in_place=False), mean=3, worst=1.2),
            against_mpi4py(Case("all-gather", in_place=False), mean=1.6, worst=1),
            against_mpi4py(Case("broadcast"), mean=1.6, worst=1),
            against_mpi4py(Case("send-recv", in_place=False), mean=1.6, worst=1),
        ],
        rounds=5,
        note="Against allfold's all-reduce in place, each MPI runs in its faster mode, in place or "
        "not. The time of send-recv is that of a round trip.",
    ),
]
