"""The collectives on objects."""

import os
import random
import signal
import threading
import tracemalloc

import numpy as np
import pytest

import allfold
from allfold import _pickling
from forked import on_array_ranks, on_both_links


def random_object(seed):
    """Its stream is short or long, and it has up to three arrays that travel by themselves."""
    rng = random.Random(seed)
    arrays = [
        np.arange(rng.choice([0, 7, 5000, 70_001]), dtype=rng.choice("dqB")) + rng.randrange(9)
        for _ in range(rng.choice([0, 0, 1, 3]))
    ]
    text = rng.randbytes(rng.choice([0, rng.randrange(300), rng.randrange(300), 50_000]))
    return (text, arrays) if arrays else rng.choice([None, text])


@on_both_links()
def test_objects_of_any_size_arrive(group):
    rank, size = group.rank, group.size
    for seed in range(40):
        root, objects = seed % size, [random_object(10 * seed + it) for it in range(size)]
        own, is_root = objects[rank], rank == root
        np.testing.assert_equal(group.broadcast_object(own, root), objects[root])
        np.testing.assert_equal(group.all_gather_object(own), objects)
        np.testing.assert_equal(group.gather_object(own, root), objects if is_root else None)
        np.testing.assert_equal(group.scatter_object(objects if is_root else None, root), own)


@on_array_ranks(1)
def test_a_group_of_one_gets_copies(group):
    own = {"field": np.ones((200, 100), order="F")}
    assert group.broadcast_object(own) is own
    copies = [*group.all_gather_object(own), *group.gather_object(own), group.scatter_object([own])]
    for copy in copies:
        assert copy["field"].flags.f_contiguous
        copy["field"] += 1
        assert (copy["field"] == 2).all()
    assert (own["field"] == 1).all()


@on_array_ranks(2)
def test_large_arrays_are_not_copied_on_the_way(group):
    own, mib = {"a": np.ones(4 << 20, "u1"), "b": [np.ones(4 << 20, "u1")]}, 1 << 20
    calls = [
        (lambda: group.broadcast_object(own), [0, 8]),
        (lambda: group.all_gather_object(own), [16, 16]),
        (lambda: group.gather_object(own), [16, 0]),
        (lambda: group.scatter_object([own, own]), [8, 8]),
    ]
    for call, received_mib in calls:
        tracemalloc.start()
        call()
        assert tracemalloc.get_traced_memory()[1] // mib == received_mib[group.rank]
        tracemalloc.stop()


@on_both_links()
def test_all_ranks_hear_of_a_failure_to_pickle_and_go_on(group):
    own = threading.Lock() if group.rank else np.ones(100_000)
    calls = {
        "broadcast_object": (lambda: group.broadcast_object(own, 1), [1]),
        "all_gather_object": (lambda: group.all_gather_object(own), [1, 2]),
        "gather_object": (lambda: group.gather_object(own), [1, 2]),
        "scatter_object": (lambda: group.scatter_object([0, 1, own], 1), [1]),
    }
    for name, (call, ranks) in calls.items():
        text = f"^{name} .* rank 1 could not pickle its data: TypeError: .*lock"
        with pytest.raises(allfold.InvalidError, match=text) as caught:
            call()
        assert caught.value.ranks == ranks
        assert isinstance(caught.value.__cause__, TypeError) == (group.rank in ranks)
    with pytest.raises(allfold.InvalidError, match="each of 3 ranks, not 2"):
        group.scatter_object([0, 1])
    assert group.all_gather_object(group.rank) == [0, 1, 2]


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@on_array_ranks(2)
def test_a_failure_to_unpickle_stays_on_its_rank(group):
    if group.rank == 0:
        group.broadcast_object([np.ones(100_000), Unloadable()])
    else:
        with pytest.raises(ValueError, match="not a number"):
            group.broadcast_object()
    assert group.all_reduce(1) == 2


@on_array_ranks(2)
def test_a_size_is_checked_before_memory_is_taken(group):
    for own, limit in [("short", 10), (bytes(1 << 20), 1000), (np.ones(1 << 20), 1000)]:
        own = own if group.rank == 0 else 0
        for call in group.broadcast_object, group.all_gather_object, group.gather_object:
            tracemalloc.start()
            with pytest.raises(allfold.InvalidError, match=f"_object .* max_bytes is {limit}$"):
                call(own, max_bytes=limit)
            assert group.rank == 0 or tracemalloc.get_traced_memory()[1] < 100_000
            tracemalloc.stop()
    with pytest.raises(allfold.InvalidError, match="max_bytes must be"):
        group.broadcast_object(1, max_bytes=-1)
    with pytest.raises(allfold.InvalidError, match="gather_object .* the root is 2"):
        group.gather_object(1, 2)
    assert group.all_gather_object(1, max_bytes=100) == [1, 1]


def test_lengths_in_a_stream_are_not_trusted():
    stream = _pickling.dumps(np.ones(10_000)).stream
    huge = (1 << 60).to_bytes(8, "little")
    with pytest.raises(allfold.InvalidError, match="this machine's memory"):
        _pickling.room_for_buffers(stream[:-16] + huge + stream[-8:])
    for damaged in stream[:-8] + huge, b"", bytes(40):
        with pytest.raises(allfold.InvalidError, match="not a pickled object"):
            _pickling.room_for_buffers(damaged)


@on_array_ranks(2)
def test_a_lone_limit_ends_the_call_on_all_ranks(group):
    errors = [allfold.MismatchError, allfold.InvalidError]
    with pytest.raises(errors[group.rank], match="broadcast_object.* refused"):
        group.broadcast_object(bytes(1000), max_bytes=[None, 10][group.rank])


@on_both_links(4)
def test_a_mismatch_names_the_calls_that_the_program_made(group):
    calls = {
        "gather_object(root 0)": lambda: group.gather_object(1),
        "gather_object(root 1)": lambda: group.gather_object(1, 1),
        "all_gather_object()": lambda: group.all_gather_object(1),
        "all_gather(u8 x 64 a rank)": lambda: group.all_gather(bytearray(256)),
    }
    with pytest.raises(allfold.MismatchError) as caught:
        list(calls.values())[group.rank]()
    assert f"rank {group.rank}  {list(calls)[group.rank]}" in str(caught.value)


@on_array_ranks(3, ends={1: -signal.SIGKILL})
def test_a_death_is_named(group):
    group.barrier()
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(allfold.DeadError, match="^all_gather_object #2 .*rank 1") as caught:
        group.all_gather_object("text")
    assert caught.value.ranks == [1]


@on_array_ranks(2)
def test_an_interrupt_between_two_steps_aborts_the_group(group):
    def interrupt(_):
        raise KeyboardInterrupt

    if group.rank == 1:
        _pickling.allocate = interrupt
    with pytest.raises([allfold.AbortedError, KeyboardInterrupt][group.rank]):
        group.broadcast_object(bytes(1000))


class Interrupting:
    def __reduce__(self):
        raise KeyboardInterrupt


@on_array_ranks(size=2)
def test_an_interrupt_while_pickling_aborts_the_group(group):
    if group.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            group.broadcast_object(Interrupting())
    with pytest.raises(allfold.AbortedError, match="interrupted"):
        group.broadcast_object("the next object")


@on_array_ranks(size=2)
def test_a_root_that_is_no_integer_takes_its_sequence_number(group):
    for call in group.broadcast_object, group.gather_object, group.scatter_object:
        with pytest.raises(allfold.InvalidError, match="the root must be an integer"):
            call([1, 2], np.array([0, 0]))
    assert group.broadcast_object(group.rank, np.int64(1), max_bytes=np.int64(99)) == 1
    with pytest.raises(allfold.Error, match="broadcast_object"):
        group.broadcast_object("first", 0 if group.rank else np.array([0, 0]))
    with pytest.raises(allfold.MismatchError):
        group.broadcast_object("second")
