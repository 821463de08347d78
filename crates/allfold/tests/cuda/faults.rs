//! Ranks that die, freeze, give up or disagree. They are real processes.

use std::time::Duration;

use allfold::cuda::Device;
use allfold::{Buffer, ErrorKind, Op, Result, Split};
use fastrand::Rng;
use rustix::process::{WaitOptions, waitpid};

use crate::driver::UserStream;
use crate::harness::{Job, Me, Ranks, cases, eventually};
use crate::machine::{Freeze, is_double, lacks_driver};
use crate::rank::{MIB, Rank, builder};
use crate::routes::{DEVICE, HOSTS, NO_STAGING, PINNED, Route, SMALL_POOL, TCP};
use crate::support::{assert_fails, read, seed};
use crate::system::{exit_at_once, fork};
use crate::traffic::{assert_from, assert_sum, values};

/// Of `u32`. It is many slices on every route but the default one.
const LEN: usize = MIB / 4;

/// Queues large calls until one fails, and reports that. The rank pauses before the first that
/// may fail if it `waits`, and otherwise only tells.
fn run_into_a_fault(me: &Me, waits: bool) {
    let rank = Rank::join(me);
    let (size, queue) = (rank.group.size(), rank.queue());
    let input = rank.values(0, LEN).unwrap();
    let [sum, all, inbox] = [1, size, 1].map(|blocks| rank.device.alloc(blocks * LEN).unwrap());
    let from = (me.rank + size - 1) % size;
    let round = || -> Result<()> {
        queue.all_reduce(&input, &sum, Op::Sum)?;
        queue.all_gather(&input, &all, Split::Even)?;
        queue.recv(&inbox, from, 0)?;
        queue.send(&input, (me.rank + 1) % size, 0)?;
        rank.stream.synchronize()?;
        assert_sum(&read(&sum), size, 0);
        assert_from(&read(&inbox), from, 0);
        Ok(())
    };
    round().and_then(|()| rank.group.barrier()).unwrap();
    if waits {
        me.pause()
    } else {
        me.tell(())
    }
    me.report_verdict(&rank.group, (0..).try_for_each(|_| round()));
    assert_from(&read(&input), me.rank, 0);
    assert_recovers(&rank, &[sum, all, inbox]);
}

/// The stream drains, the buffers come free and stay as they are, and the device still works.
fn assert_recovers(rank: &Rank, outputs: &[Buffer<u32>]) {
    // Calls that failed side by side are reported one at a time.
    let errors: Vec<_> = (0..10).map_while(|_| rank.stream.synchronize().err()).collect();
    assert!(errors.len() < 10 && errors.iter().all(|it| it.kind().is_verdict()), "{errors:?}");
    for output in outputs {
        output.copy_from(&values(7, 7, output.len())).unwrap();
    }
    let alone = builder().threads(1).unwrap().remove(0);
    Rank { group: alone, device: rank.device, stream: rank.stream.clone() }
        .all_reduce(1, LEN)
        .unwrap();
    outputs.iter().for_each(|output| assert_from(&read(output), 7, 7));
}

fn expect_death(ranks: &mut Ranks, victim: usize, route: Route) {
    // Alone on its host, it has no local peer to see it die.
    let hosts = route.hosts(ranks.all().len());
    let is_alone = hosts.iter().filter(|&&host| host == hosts[victim]).count() == 1;
    let kind = if is_alone { ErrorKind::Unreachable } else { ErrorKind::Dead };
    ranks.expect(ranks.all_but(victim), kind, &[victim], &[&ranks.process_of(victim)]);
    ranks.finish_only(ranks.all_but(victim));
    assert_eq!(ranks.await_exit(victim), None, "the victim had failed by itself");
}

#[test]
fn a_rank_that_is_killed_before_a_call_is_named() {
    if lacks_driver() {
        return;
    }
    let mut ranks = DEVICE.job(3).start(|me| run_into_a_fault(me, true));
    ranks.meet();
    ranks.kill(1);
    ranks.release([0, 2]);
    expect_death(&mut ranks, 1, DEVICE);
}

#[test]
fn a_rank_that_is_killed_amid_large_calls_is_named() {
    if lacks_driver() {
        return;
    }
    let mut jobs = vec![(4, DEVICE), (2, SMALL_POOL), (2, PINNED), (2, TCP), (4, HOSTS)];
    if is_double() {
        jobs.extend([
            (2, DEVICE),
            (3, SMALL_POOL),
            (3, PINNED),
            (2, NO_STAGING),
            (3, TCP),
            (3, HOSTS),
            (5, HOSTS),
        ]);
    }
    let rng = &mut Rng::with_seed(seed());
    for (size, route) in cases(jobs) {
        println!("{size} ranks, {route:?}");
        let mut ranks = route.job(size).start(|me| run_into_a_fault(me, false));
        ranks.meet();
        std::thread::sleep(Duration::from_micros(rng.u64(..40_000)));
        let victim = rng.usize(..size);
        ranks.kill(victim);
        expect_death(&mut ranks, victim, route);
    }
}

#[test]
fn a_stopped_rank_is_unreachable_and_hears_so_when_it_resumes() {
    if lacks_driver() {
        return;
    }
    let job = SMALL_POOL.job(2).env("ALLFOLD_HEARTBEAT_TIMEOUT", "1s");
    let mut ranks = job.start(|me| run_into_a_fault(me, false));
    ranks.meet();
    std::thread::sleep(Duration::from_micros(Rng::with_seed(seed()).u64(..40_000)));
    ranks.stop(1);
    let phrases = [&ranks.process_of(1), "no heartbeat"];
    ranks.expect([0], ErrorKind::Unreachable, &[1], &phrases);
    // It wakes to staging whose owner has gone.
    ranks.finish_only([0]);
    ranks.resume(1);
    ranks.expect([1], ErrorKind::Unreachable, &[1], &phrases);
    ranks.finish();
}

#[test]
fn an_abort_frees_every_stream() {
    if lacks_driver() {
        return;
    }
    let mut ranks = SMALL_POOL.job(3).start(|me| {
        let rank = Rank::join(me);
        rank.all_reduce(0, LEN).unwrap();
        let data = rank.values(0, LEN).unwrap();
        let calls = if me.rank == 2 { 2 } else { 5 };
        let sum = |_| rank.queue().all_reduce(&data, &data, Op::Sum).unwrap();
        let works: Vec<_> = (0..calls).map(sum).collect();
        me.pause();
        if me.rank == 2 {
            works[0].wait().unwrap();
            rank.group.abort("the loss is NaN");
        } else {
            me.report_verdict(&rank.group, works[4].wait());
        }
        assert_recovers(&rank, &[data]);
    });
    ranks.meet();
    ranks.release(0..3);
    ranks.expect(0..2, ErrorKind::Aborted, &[2], &[&ranks.process_of(2), "the loss is NaN"]);
    ranks.finish();
}

#[test]
fn a_rank_whose_stream_is_stuck_is_late_and_hears_so_meanwhile() {
    if lacks_driver() {
        return;
    }
    let mut ranks = DEVICE.job(2).start(|me| {
        let rank = Rank::join(me);
        rank.all_reduce(0, LEN).unwrap();
        let (user, data) = (UserStream::adopted(&rank.device), rank.values(0, LEN).unwrap());
        let blocker = (me.rank == 1).then(|| user.stall());
        me.pause();
        if me.rank == 0 {
            rank.group.set_timeout(Duration::from_millis(300));
        }
        let work = rank.group.queue_on(&user.stream).all_reduce(&data, &data, Op::Sum);
        me.report(work.and_then(|work| work.wait_timeout(Duration::from_secs(5))));
        drop(blocker);
        eventually("the stream drains", || user.stream.synchronize().is_ok());
        assert_from(&read(&data), me.rank, 0);
    });
    ranks.meet();
    ranks.release(0..2);
    ranks.expect(0..2, ErrorKind::Late, &[1], &["all_reduce #2", &ranks.process_of(1)]);
    ranks.finish();
}

#[test]
fn mismatched_calls_change_no_buffer() {
    if lacks_driver() {
        return;
    }
    let listings = [
        [
            "ranks 0-1  all_reduce(sum, u32 x 5000, on cuda)",
            "rank 2     all_reduce(sum, u32 x 5000)",
        ],
        ["u32 x 5000, on cuda)", "u32 x 262144, on cuda)"],
        ["all_reduce(sum", "all_reduce(max"],
        ["all_reduce(sum", "broadcast(u32 x 5000, root 2, on cuda)"],
        ["send(u32 x 5000)", "recv(u32 x 4999)"],
    ];
    let mut ranks = DEVICE.job(3).start(|me| {
        let world = Rank::join(me);
        for index in 0..listings.len() {
            let rank = Rank::new(world.group.subgroup("odd", &[0, 1, 2]).unwrap());
            let data = match (me.rank, index) {
                (2, 0) => Buffer::from(values(2, 0, 5000)),
                (2, 1) => rank.values(0, LEN).unwrap(),
                _ => rank.values(0, 5000).unwrap(),
            };
            let queue = rank.queue();
            let work = match (me.rank, index) {
                (2, 2) => queue.all_reduce(&data, &data, Op::Max),
                (2, 3) => queue.broadcast(&data, &data, 2),
                (2, 4) => queue.recv(&data.slice(1..).unwrap(), 1, 0),
                (1, 4) => queue.send(&data, 2, 0).and_then(|_| queue.barrier()),
                _ => queue.all_reduce(&data, &data, Op::Sum),
            };
            me.report(work.and_then(|work| work.wait()));
            let _ = rank.stream.synchronize();
            assert_from(&read(&data), me.rank, 0);
        }
        world.all_reduce(0, LEN).unwrap();
    });
    for (index, listing) in listings.iter().enumerate() {
        let culprits: &[usize] = if index == 4 { &[1, 2] } else { &[2] };
        ranks.expect(0..3, ErrorKind::Mismatch, culprits, listing);
    }
    ranks.finish();
}

#[test]
fn a_root_may_broadcast_and_exit() {
    if lacks_driver() {
        return;
    }
    let mut ranks = DEVICE.job(2).start(|me| {
        let rank = Rank::join(me);
        let data = rank.values(0, LEN).unwrap();
        rank.queue().broadcast(&data, &data, 0).unwrap().wait().unwrap();
        if me.rank == 0 {
            exit_at_once(0);
        }
        assert_from(&read(&data), 0, 0);
        me.report(rank.all_reduce(0, LEN));
    });
    ranks.expect([1], ErrorKind::Dead, &[0], &["all_reduce #2"]);
    ranks.finish();
}

#[test]
fn a_rank_may_send_and_exit_while_the_receivers_device_lags() {
    if lacks_driver() {
        return;
    }
    // More than the receiver's pinned windows hold, so the rest is still in the pipe.
    const LENS: [usize; 2] = [2 * MIB / 4 + 100, 3 * MIB / 4];
    let routes = if is_double() { &[TCP, NO_STAGING, DEVICE][..] } else { &[TCP] };
    for (route, len) in cases(routes.iter().flat_map(|route| LENS.map(|len| (route, len)))) {
        route.job(2).run(|me| {
            let rank = Rank::join(me);
            let data = rank.values(0, len).unwrap();
            if me.rank == 0 {
                rank.queue().send(&data, 1, 0).unwrap().wait().unwrap();
                exit_at_once(0);
            }
            let freeze = is_double().then(Freeze::begin);
            let work = rank.group.queue().recv(&data, 0, 0).unwrap();
            let _ = work.wait_timeout(Duration::from_millis(100));
            drop(freeze);
            work.wait().unwrap();
            assert_from(&read(&data), 0, 0);
        });
    }
}

fn descriptors_of_device_memory() -> usize {
    let targets = std::fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fd?.path().read_link());
    targets.filter(|target| target.to_string_lossy().contains("memfd:cuda-double")).count()
}

#[test]
fn a_forked_child_is_refused_and_its_parent_is_unharmed() {
    if lacks_driver() {
        return;
    }
    DEVICE.job(2).run(|me| {
        let rank = Rank::join(me);
        rank.all_reduce(0, LEN).unwrap();
        let (data, event) = (rank.values(0, LEN).unwrap(), rank.stream.record().unwrap());
        let mut inherited = Some((rank, data, event));
        let descriptors = descriptors_of_device_memory();
        let child = fork(|| {
            // Those of both device pools are closed. The rest are the driver's own.
            assert!(!is_double() || descriptors_of_device_memory() == descriptors - 2);
            // The child drops them too, which must not reach the driver.
            let (rank, data, event) = inherited.take().unwrap();
            let outcomes = [
                Device::new(0).map(drop),
                rank.device.alloc::<u8>(1).map(drop),
                rank.device.stream().map(drop),
                data.try_borrow().map(drop),
                data.copy_from(&vec![0; LEN]),
                rank.queue().all_reduce(&data, &data, Op::Sum).map(drop),
                rank.stream.synchronize(),
                event.synchronize(),
            ];
            for error in outcomes.map(Result::unwrap_err) {
                assert!(error.to_string().contains("fork"), "{error}");
            }
        });
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        let (rank, data, _) = inherited.unwrap();
        assert_from(&read(&data), me.rank, 0);
        rank.all_reduce(1, LEN).unwrap();
    });
}

/// Where a real driver is installed, this hides its devices instead.
#[test]
fn without_a_driver_cuda_is_a_clear_error_and_the_rest_works() {
    Job::here(2).env("LD_LIBRARY_PATH", "").env("CUDA_VISIBLE_DEVICES", "").run(|me| {
        for _ in 0..2 {
            assert_fails(Device::new(0), ErrorKind::Device, &["CUDA"]);
        }
        crate::traffic::all_reduce(&me.join(), 0, LEN).unwrap();
    });
}
