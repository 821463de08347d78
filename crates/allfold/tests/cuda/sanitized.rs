//! Small runs for compute-sanitizer, in which no rank dies and no driver call fails.

use allfold::Op;
use fastrand::Rng;

use crate::driver::Allocation;
use crate::harness::{Job, cases};
use crate::machine::{beside_others, is_double, lacks_driver};
use crate::rank::{KIB, Rank, builder, on_each};
use crate::routes::{DEVICE, PINNED, SMALL_POOL};
use crate::support::seed;
use crate::transfers::exchange;
use crate::values::{each_type_and_op, mix, run, sharded};

#[test]
fn threads() {
    let Some(_turn) = beside_others() else { return };
    let rng = &mut Rng::with_seed(seed() + 2);
    for hosts in [&[0, 0, 0], &[0, 1, 0]] {
        let mut cases = mix(rng, 3, hosts, &[40, 50 * KIB]);
        if hosts[1] == 0 {
            cases.extend(each_type_and_op(rng, 3, &[]));
        }
        on_each(&builder().threads_on_hosts(hosts).unwrap(), |rank| {
            run(rank, &cases);
            exchange(rank);
        });
    }
}

#[test]
fn processes() {
    if lacks_driver() {
        return;
    }
    for (size, route) in cases([(2, SMALL_POOL), (2, PINNED), (4, DEVICE)]) {
        println!("{size} ranks, {route:?}");
        route.job(size).run(|me| {
            let (rank, rng) = (Rank::join(me), &mut Rng::with_seed(seed() + 2));
            run(&rank, &mix(rng, size, &[], &[400 * KIB]));
            if size > 2 {
                run(&rank, &sharded(rng, size, &[]));
            }
            exchange(&rank);
        });
    }
}

#[test]
#[ignore = "a control: memcheck has to report it, which shows that it sees the ranks' kernels"]
fn overrun() {
    assert!(!lacks_driver() && !is_double(), "this needs a GPU");
    Job::here(1).run(|me| {
        let rank = Rank::join(me);
        let memory = Allocation::new(&rank.device, 1000 * size_of::<f32>());
        // SAFETY: none is claimed. The last 8 elements are outside, and only a kernel reads them.
        let input = unsafe { rank.device.adopt::<f32>(memory.1, 1008, ()) }.unwrap();
        let output = rank.device.alloc(1008).unwrap();
        let work = rank.queue().all_reduce(&input, &output, Op::PremulSum(2.0)).unwrap();
        // The sanitizer ends the context, after which nothing can be freed.
        crate::system::exit_at_once(work.wait().is_err().into());
    });
}
