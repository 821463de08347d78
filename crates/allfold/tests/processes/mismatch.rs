//! Ranks that make different calls. The time-out is 30 minutes, so no verdict here waits for it.

use allfold::{Buffer, ErrorKind, Group, Op, Result, Split};

use crate::harness::{Job, cases};
use crate::traffic::{self, LENGTHS};

/// Every rank has to get the same text.
#[track_caller]
fn check(size: usize, call: impl Fn(&Group) -> Result<()>, culprits: &[usize], phrases: &[&str]) {
    let mut ranks = Job::of(size).start(|me| {
        let world = me.join();
        me.report_verdict(&world, call(&world));
    });
    let failures = ranks.expect(ranks.all(), ErrorKind::Mismatch, culprits, phrases);
    assert!(failures.iter().all(|failure| failure.text == failures[0].text));
    ranks.finish();
}

#[test]
fn collectives_differ() {
    let call = |group: &Group| match group.rank() {
        0 => group.broadcast(&mut [0f32; 3], 0),
        _ => group.all_reduce(&mut [0f32; 3], Op::Sum),
    };
    check(3, call, &[0], &["broadcast(f32 x 3, root 0)", "ranks 1-2  all_reduce(sum, f32 x 3)"]);
}

#[test]
fn types_of_one_size_differ() {
    let call = |group: &Group| match group.rank() {
        1 => group.all_reduce(&mut [0i32; 9], Op::Sum),
        _ => group.all_reduce(&mut [0f32; 9], Op::Sum),
    };
    check(3, call, &[1], &["i32 x 9", "f32 x 9"]);
}

#[test]
fn counts_differ() {
    for (most, odd) in cases([(256_000, 512_000), (512_000, 1), (0, 1), (5, 0), (2_000, 256_000)]) {
        let call = |group: &Group| {
            group.all_reduce(&mut vec![1f32; if group.rank() == 3 { odd } else { most }], Op::Sum)
        };
        let phrases = [
            "call #1 on group \"world\"",
            &format!("ranks 0-2  all_reduce(sum, f32 x {most})"),
            &format!("rank 3     all_reduce(sum, f32 x {odd})"),
        ];
        check(4, call, &[3], &phrases);
    }
}

#[test]
fn counts_of_shared_buffers_differ() {
    let call = |group: &Group| {
        let data = group.alloc::<f32>(if group.rank() == 3 { 512_000 } else { 256_000 })?;
        group.queue().all_reduce(&data, &data, Op::Sum)?.wait()
    };
    check(4, call, &[3], &["f32 x 256000", "f32 x 512000"]);
}

#[test]
fn ops_differ() {
    let call = |group: &Group| {
        group.all_reduce(&mut [0f64], if group.rank() == 2 { Op::Max } else { Op::Sum })
    };
    check(3, call, &[2], &["all_reduce(max", "all_reduce(sum"]);
}

#[test]
fn two_ranks_each_name_the_other_as_root_or_each_itself() {
    for (len, flip) in cases(LENGTHS.into_iter().flat_map(|len| [(len, 1), (len, 0)])) {
        let call = |group: &Group| group.broadcast(&mut vec![0u32; len], group.rank() ^ flip);
        check(2, call, &[0, 1], &["root 0", "root 1"]);
    }
}

#[test]
fn uneven_splits_differ() {
    let call = |group: &Group| {
        let gives = if group.rank() == 2 { [3, 1, 2] } else { [2; 3] };
        let takes = if group.rank() == 1 { [2, 2, 1] } else { [2; 3] };
        let mut output = vec![0u16; takes.iter().sum()];
        group.all_to_all_into(&[0; 6], Split::Counts(&gives), &mut output, Split::Counts(&takes))
    };
    check(3, call, &[0, 2], &["rank 2 has u16 x 3 for rank 0, which expects u16 x 2"]);
}

#[test]
fn one_rank_slips_in_an_extra_collective() {
    let call = |group: &Group| {
        (0..10).try_for_each(|step| {
            if (step, group.rank()) == (6, 3) {
                group.barrier()?;
            }
            traffic::all_reduce(group, step, 1000)
        })
    };
    check(4, call, &[3], &["call #7", "ranks 0-2  all_reduce(sum, u32 x 1000)", "barrier()"]);
}

#[test]
fn a_rank_that_has_not_called_does_not_hide_a_mismatch() {
    let mut ranks = Job::of(3).start(|me| {
        let world = me.join();
        match me.rank {
            2 => me.hold(),
            rank => me.report_verdict(&world, world.broadcast(&mut [0u8], 1 - rank)),
        }
    });
    ranks.expect(0..2, ErrorKind::Mismatch, &[0, 1], &["not called yet"]);
    ranks.finish_only(0..2);
}

#[test]
fn a_call_that_only_one_rank_refused() {
    for is_async in cases([false, true]) {
        let call = |group: &Group| {
            let broadcast = |root| match is_async {
                false => group.broadcast(&mut [0u8], root),
                true => {
                    let data = Buffer::from(vec![0u8]);
                    group.queue().broadcast(&data, &data, root)?.wait()
                }
            };
            if group.rank() == 1 {
                assert_eq!(broadcast(9).unwrap_err().kind(), ErrorKind::Invalid);
            }
            // On rank 1 this is just like the call that the others are in, and must not pair up.
            broadcast(0)
        };
        check(3, call, &[1], &["call #1", "refused"]);
    }
}

#[test]
fn a_refusal_reaches_the_others_while_the_rank_does_nothing() {
    let mut ranks = Job::of(2).start(|me| {
        let world = me.join();
        let outcome = world.broadcast(&mut [0u8], me.rank * 9);
        match me.rank {
            0 => me.report_verdict(&world, outcome),
            _ => me.hold(),
        }
    });
    ranks.expect([0], ErrorKind::Mismatch, &[0, 1], &["refused"]);
    ranks.finish_only([0]);
}

#[test]
fn a_call_that_all_ranks_refused_is_no_mismatch() {
    Job::of(3).run(|me| {
        let world = me.join();
        assert_eq!(world.broadcast(&mut [0u8], 9).unwrap_err().kind(), ErrorKind::Invalid);
        traffic::all_reduce(&world, 0, 10).unwrap();
    });
}

#[test]
fn a_send_differs_from_its_receive() {
    for (len, received) in cases([(2, "f32 x 2"), (2, "u32 x 3"), (500_000, "u32 x 3")]) {
        let call = |group: &Group| match (group.rank(), received) {
            // The small send is eager, so only the shutdown can tell.
            (0, _) if len == 2 => group.send(&[0u32; 2], 1, 5).and_then(|()| group.shutdown()),
            (0, _) => group.send(&vec![0u32; len], 1, 5),
            (_, "f32 x 2") => group.recv(&mut [0f32; 2], 0, 5).map(drop),
            _ => group.recv(&mut [0u32; 3], 0, 5).map(drop),
        };
        let phrases = ["tag 5", &format!("send(u32 x {len})"), &format!("recv({received})")];
        check(2, call, &[0, 1], &phrases);
    }
}
