//! A driver whose calls fail, and a device that stands still.

use std::time::Duration;

use allfold::cuda::Device;
use allfold::{ErrorKind, Op, Result, interruptible};
use fastrand::Rng;

use crate::driver::used_bytes;
use crate::harness::{Job, cases, eventually};
use crate::machine::{Freeze, device_of, lacks_double};
use crate::rank::{KIB, Rank, assert_filled, builder};
use crate::routes::{DEVICE, HOSTS, PINNED, Route, SMALL_POOL, TCP};
use crate::support::{MOMENT, assert_fails, read, seed};
use crate::traffic::{assert_from, values};

/// What a user may notice when a function fails.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Effect {
    /// An error that names it.
    Fails,
    /// That, or nothing: there is another way, or it only cleans up.
    MayFail,
}
use Effect::*;

/// Each function, a route that calls it, about how often [`job`] does, and the first call's effect.
const FUNCTIONS: &[(&str, Route, usize, Effect)] = &[
    ("cuInit", DEVICE, 1, Fails),
    ("cuDriverGetVersion", DEVICE, 1, Fails),
    ("cuDeviceGetCount", DEVICE, 1, Fails),
    ("cuDeviceGet", DEVICE, 1, Fails),
    ("cuDeviceGetName", DEVICE, 1, Fails),
    ("cuDeviceGetUuid_v2", DEVICE, 1, Fails),
    ("cuDeviceGetAttribute", DEVICE, 2, Fails),
    ("cuDevicePrimaryCtxRetain", DEVICE, 1, Fails),
    ("cuCtxPushCurrent_v2", SMALL_POOL, 200, Fails),
    ("cuCtxPopCurrent_v2", SMALL_POOL, 200, Fails),
    ("cuCtxGetStreamPriorityRange", DEVICE, 1, Fails),
    ("cuThreadExchangeStreamCaptureMode", SMALL_POOL, 200, Fails),
    ("cuModuleLoadData", DEVICE, 1, Fails),
    ("cuModuleGetFunction", DEVICE, 2, Fails),
    ("cuLaunchKernel", SMALL_POOL, 3, Fails),
    ("cuLaunchKernel", HOSTS, 2, Fails),
    ("cuMemcpyAsync", TCP, 20, Fails),
    ("cuStreamCreateWithPriority", DEVICE, 4, Fails),
    ("cuStreamDestroy_v2", DEVICE, 1, MayFail),
    ("cuStreamWaitEvent", SMALL_POOL, 2, MayFail),
    ("cuStreamIsCapturing", DEVICE, 4, Fails),
    ("cuEventCreate", SMALL_POOL, 4, Fails),
    ("cuEventRecord", SMALL_POOL, 30, Fails),
    ("cuEventRecord", TCP, 20, Fails),
    ("cuEventQuery", SMALL_POOL, 40, Fails),
    ("cuEventQuery", PINNED, 40, Fails),
    ("cuEventQuery", TCP, 20, Fails),
    ("cuEventDestroy_v2", DEVICE, 1, MayFail),
    ("cuMemAlloc_v2", DEVICE, 4, MayFail),
    ("cuMemFree_v2", DEVICE, 4, MayFail),
    ("cuMemsetD8Async", DEVICE, 2, Fails),
    ("cuMemcpyAsync", SMALL_POOL, 20, Fails),
    ("cuMemHostAlloc", TCP, 1, Fails),
    ("cuMemFreeHost", TCP, 1, MayFail),
    ("cuMemHostGetDevicePointer_v2", PINNED, 2, Fails),
    ("cuMemGetAllocationGranularity", DEVICE, 1, MayFail),
    ("cuMemCreate", DEVICE, 1, MayFail),
    ("cuMemRelease", DEVICE, 1, MayFail),
    ("cuMemExportToShareableHandle", DEVICE, 1, MayFail),
    ("cuMemImportFromShareableHandle", DEVICE, 1, MayFail),
    ("cuMemImportFromShareableHandle", HOSTS, 1, MayFail),
    ("cuMemAddressReserve", DEVICE, 2, MayFail),
    ("cuMemAddressFree", DEVICE, 1, MayFail),
    ("cuMemMap", DEVICE, 2, MayFail),
    ("cuMemUnmap", DEVICE, 1, MayFail),
    ("cuMemSetAccess", DEVICE, 2, MayFail),
];

/// The fewest that take all of the route.
fn ranks_for(route: Route) -> usize {
    if route.1 == HOSTS.1 { 4 } else { 2 }
}

/// Any result that it gets has to be right.
fn job() -> Result<()> {
    let group = builder().build().unwrap();
    let rank = Rank::on(Device::new(0)?, group)?;
    rank.all_reduce(0, 100 * KIB)?;
    rank.all_gather(1, 40 * KIB)?;
    rank.pass_on(2, 40 * KIB)?;
    rank.pass_on(3, 1)?;
    rank.stream.synchronize()
}

#[test]
fn a_failing_driver_call_is_a_clear_error() {
    if lacks_double() {
        return;
    }
    let rng = &mut Rng::with_seed(seed());
    let mut draws: Vec<_> = FUNCTIONS.iter().map(|row| (row, 1)).collect();
    for row @ &(_, _, calls, _) in FUNCTIONS.iter().filter(|row| row.2 > 1) {
        draws.extend((0..calls.div_ceil(10).min(3)).map(|_| (row, rng.usize(2..=calls))));
    }
    for (&(function, route, _, effect), nth) in cases(draws) {
        let switch = format!("{function}:{nth}");
        println!("DOUBLE_FAIL={switch}, {route:?}");
        let mut ranks = route.job(ranks_for(route)).env_of(1, "DOUBLE_FAIL", &switch).start(|me| {
            let error = job().err();
            me.tell(error.map(|error| (error.kind(), error.ranks().to_vec(), error.to_string())));
        });
        let mut peers: Vec<Option<(ErrorKind, Vec<usize>, String)>> =
            ranks.all().map(|rank| ranks.hear(rank)).collect();
        let own = peers.remove(1);
        if let Some((kind, culprits, text)) = &own {
            let is_clear = matches!(
                (kind, &culprits[..]),
                (ErrorKind::Device, []) | (ErrorKind::Aborted, [1])
            );
            let name = function.trim_end_matches("_v2");
            assert!(is_clear && text.contains(name) && text.contains("CUDA_ERROR"), "{own:?}");
        }
        assert!(own.is_some() || effect == MayFail || nth > 1, "the failure went unnoticed");
        for peer @ (kind, culprits, _) in peers.iter().flatten() {
            assert!(own.is_some() && kind.is_verdict() && culprits.contains(&1), "{peer:?}");
        }
        ranks.finish();
    }
}

#[test]
fn a_device_that_is_too_old_is_a_clear_error() {
    if lacks_double() {
        return;
    }
    Job::here(1).env("DOUBLE_CAPABILITY", "70").run(|_| {
        assert_fails(Device::new(0), ErrorKind::Device, &["cuda:0", "capability 7.0", "7.5"]);
    });
}

#[test]
fn an_interrupted_copy_keeps_its_memory_until_the_device_wakes() {
    if lacks_double() {
        return;
    }
    Job::here(1).run(|_| {
        let buffers = [1u8, 2].map(|value| (device_of(0).alloc(KIB).unwrap(), value));
        let freeze = Freeze::begin();
        for (buffer, value) in &buffers {
            let outcome = interruptible(|| true, || buffer.copy_from(&[*value; KIB]));
            assert_fails(outcome, ErrorKind::Interrupted, &["copy"]);
            assert_fails(buffer.try_borrow().map(drop), ErrorKind::Conflict, &[]);
        }
        drop(freeze);
        for (buffer, value) in &buffers {
            eventually("the buffer is free", || buffer.try_borrow().is_ok());
            assert_filled(buffer, *value);
        }
    });
}

#[test]
fn an_allocation_that_times_out_is_freed_once_the_device_wakes() {
    if lacks_double() {
        return;
    }
    Job::here(1).env("ALLFOLD_SYNC_TIMEOUT", "20ms").run(|_| {
        let device = device_of(0);
        let (before, freeze) = (used_bytes(&device), Freeze::begin());
        assert_fails(device.alloc::<u8>(KIB), ErrorKind::TimedOut, &["cuda:0"]);
        // The double ends the process if it comes to zero memory that was freed meanwhile.
        std::thread::sleep(MOMENT);
        drop(freeze);
        eventually("it is freed", || used_bytes(&device) == before);
    });
}

#[test]
fn a_frozen_device_does_not_hang_a_call_that_has_failed() {
    if lacks_double() {
        return;
    }
    const LEN: usize = 100 * KIB;
    let rows = [(SMALL_POOL, false), (TCP, false), (HOSTS, false), (DEVICE, true)];
    for (route, is_send) in cases(rows) {
        let mut ranks = route.job(ranks_for(route)).start(|me| {
            let rank = Rank::join(me);
            rank.all_reduce(0, LEN).unwrap();
            let data = rank.values(0, LEN).unwrap();
            let freeze = (me.rank == 0).then(Freeze::begin);
            // On a host stream no event holds the call back, so its device work is launched.
            let queue = rank.group.queue();
            let work = match (is_send, me.rank) {
                (false, _) => queue.all_reduce(&data, &data, Op::Sum),
                (true, 0) => queue.recv(&data, 1, 0),
                (true, _) => queue.send(&data, 0, 0),
            };
            let work = work.unwrap();
            if me.rank == 1 {
                assert_fails(work.wait_timeout(5 * MOMENT), ErrorKind::TimedOut, &[]);
                me.pause();
                return rank.group.abort("on purpose");
            }
            me.tell(());
            me.report(work.wait_timeout(Duration::from_secs(10)));
            if me.rank > 0 {
                return;
            }
            // The device may still wake up and write.
            assert_fails(data.try_borrow().map(drop), ErrorKind::Conflict, &[]);
            drop(freeze);
            eventually("the buffer is free", || data.copy_from(&values(7, 7, LEN)).is_ok());
            std::thread::sleep(MOMENT);
            assert_from(&read(&data), 7, 7);
        });
        ranks.meet();
        ranks.release([1]);
        ranks.expect(ranks.all_but(1), ErrorKind::Aborted, &[1], &["on purpose"]);
        ranks.finish();
    }
}

#[test]
fn a_rank_whose_device_freezes_in_a_call_is_the_one_that_is_late() {
    if lacks_double() {
        return;
    }
    let sums = [(DEVICE, 3), (TCP, 3), (HOSTS, 4)].map(|(route, size)| (route, size, "all_reduce"));
    let transfers = [(DEVICE, 2, "send"), (DEVICE, 2, "recv")];
    for (route, size, call) in cases(sums.into_iter().chain(transfers)) {
        println!("{call}, {route:?}");
        let mut ranks = route.job(size).start(|me| {
            let rank = Rank::join(me);
            let (data, queue) = (rank.values(0, 100 * KIB).unwrap(), rank.group.queue());
            let _freeze = (me.rank == 1).then(Freeze::begin);
            me.pause();
            rank.group.set_timeout(Duration::from_millis(300));
            let work = match (call, me.rank) {
                ("all_reduce", _) => queue.all_reduce(&data, &data, Op::Sum),
                ("send", 1) | ("recv", 0) => queue.send(&data, 1 - me.rank, 0),
                _ => queue.recv(&data, 1 - me.rank, 0),
            };
            me.report(work.and_then(|work| work.wait()));
        });
        ranks.meet();
        ranks.release(0..size);
        ranks.expect(0..size, ErrorKind::Late, &[1], &[&ranks.process_of(1)]);
        ranks.finish();
    }
}
