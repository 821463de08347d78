//! Ranks that go on after a loss, with the buffers and the streams that they had.

use std::time::Duration;

use allfold::{Op, Result};

use crate::harness::{cases, eventually};
use crate::machine::lacks_driver;
use crate::rank::{MIB, Rank};
use crate::routes::{DEVICE, PINNED, TCP};
use crate::support::read;
use crate::traffic::{assert_from, assert_sum, values};

/// Of `u32`.
const LEN: usize = MIB / 4;

/// The buffers of the call that failed serve the smaller group, and then the larger one.
#[test]
fn survivors_and_a_newcomer_go_on_with_device_buffers() {
    if lacks_driver() {
        return;
    }
    for route in cases([DEVICE, PINNED, TCP]) {
        let mut ranks = route.job(3).start(|me| {
            let mut rank = Rank::join(me);
            let [input, sum] = [(); 2].map(|()| rank.device.alloc::<u32>(LEN).unwrap());
            let step = |rank: &Rank| -> Result<()> {
                input.copy_from(&values(rank.rank(), 0, LEN))?;
                rank.queue().all_reduce(&input, &sum, Op::Sum)?;
                rank.stream.synchronize()?;
                assert_sum(&read(&sum), rank.group.size(), 0);
                Ok(())
            };
            if rank.group.former_ranks().is_empty() {
                step(&rank).unwrap();
                me.tell(());
                while rank.group.agree(step(&rank).is_ok()).unwrap() {}
                assert_from(&read(&input), me.rank, 0);
                rank.group = rank.group.shrink().unwrap();
                eventually("the output is free", || sum.copy_from(&values(0, 9, LEN)).is_ok());
                step(&rank).unwrap();
                me.tell(rank.group.size());
                rank.group = std::iter::repeat_with(|| rank.group.grow().unwrap())
                    .find_map(|larger| larger)
                    .unwrap();
            }
            step(&rank).unwrap();
            rank.all_gather(1, LEN).and_then(|()| rank.pass_on(2, LEN)).unwrap();
            me.tell(rank.group.size());
            rank.group.barrier().unwrap();
        });
        ranks.meet();
        std::thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
        ranks.kill(0);
        assert_eq!([1, 2].map(|rank| ranks.hear::<usize>(rank)), [2; 2], "{route:?}");
        ranks.replace(0);
        assert_eq!([0, 1, 2].map(|rank| ranks.hear::<usize>(rank)), [3; 3], "{route:?}");
        ranks.finish();
    }
}
