//! SIGKILL at a random moment.

use std::time::Duration;

use allfold::ErrorKind;

use crate::harness::{Failure, Job, cases, run_alone};
use crate::system::monotonic;
use crate::traffic::Mix;

#[test]
fn a_killed_rank_is_named_on_all_survivors_within_100_ms() {
    run_alone();
    let mut delays = Vec::new();
    for seed in cases(0..200) {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..=4);
        let victim = random.usize(..size);
        let mut ranks = Job::of(size).start(|me| {
            let world = me.join();
            let mut mix = Mix::new(&world, seed);
            me.tell(());
            me.report_verdict(&world, mix.run(usize::MAX));
        });
        ranks.meet();
        std::thread::sleep(Duration::from_micros(random.u64(..40_000)));
        let killed_at = monotonic();
        ranks.kill(victim);

        let mut slowest = Duration::ZERO;
        for rank in ranks.all_but(victim) {
            let failure: Failure = ranks.hear(rank);
            failure.assert(ErrorKind::Dead, &[victim], &[&ranks.process_of(victim), "died"]);
            slowest = slowest.max(failure.at - killed_at);
        }
        ranks.finish_only(ranks.all_but(victim));
        assert_eq!(ranks.await_exit(victim), None, "the victim had failed by itself");
        delays.push((slowest, seed));
    }
    delays.sort_unstable();
    let ((median, _), (worst, seed)) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    println!("from SIGKILL to the last survivor's error: median {median:.1?}, worst {worst:.1?}");
    assert!(worst <= Duration::from_millis(100), "seed {seed} took {worst:?}");
}
