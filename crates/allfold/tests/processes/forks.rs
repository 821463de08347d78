//! Ranks that fork, as data loaders do.

use allfold::{Buffer, ErrorKind, Op};
use rustix::process::{WaitOptions, waitpid};

use crate::harness::Job;
use crate::system::fork;
use crate::traffic::Mix;

#[test]
fn a_forked_child_is_refused_and_its_parent_is_unharmed() {
    Job::of(2).run(|me| {
        let (world, peer) = (me.join(), 1 - me.rank);
        let (shared, inbox) = (world.alloc::<u32>(100_000).unwrap(), Buffer::from(vec![0u8]));
        let pending = world.queue().recv(&inbox, peer, 99).unwrap();
        let mut inherited = Some((world, shared, pending));
        let child = fork(|| {
            // The child drops them too, which must not tell the peer anything.
            let (world, shared, pending) = inherited.take().unwrap();
            world.abort("from the child");
            let outcomes = [
                world.barrier(),
                world.send(&[1u8], peer, 99),
                world.recv(&mut [0u8], peer, 99).map(drop),
                world.queue().all_reduce(&shared, &shared, Op::Sum).map(drop),
                world.alloc::<u8>(1).map(drop),
                world.subgroup("child", &[me.rank]).map(drop),
                pending.wait(),
                world.shutdown(),
            ];
            for error in outcomes.map(Result::unwrap_err) {
                assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
                assert!(error.to_string().contains("forked child"), "{error}");
            }
        });
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));

        let (world, shared, pending) = inherited.unwrap();
        Mix::new(&world, 5).run(30).unwrap();
        world.queue().all_reduce(&shared, &shared, Op::Sum).unwrap().wait().unwrap();
        world.send(&[7u8], peer, 99).and_then(|()| pending.wait()).unwrap();
        assert_eq!(*inbox.try_borrow().unwrap(), [7]);
        world.shutdown().unwrap();
    });
}

#[test]
fn a_killed_rank_that_leaves_a_forked_child_is_named() {
    let mut ranks = Job::of(3).start(|me| {
        let world = me.join();
        if me.rank == 0 {
            fork(|| me.hold());
        }
        me.tell(());
        me.report_verdict(&world, Mix::new(&world, 6).run(usize::MAX));
    });
    ranks.meet();
    ranks.kill(0);
    ranks.expect(1..3, ErrorKind::Dead, &[0], &[&ranks.process_of(0)]);
    ranks.finish_only(1..3);
}
