//! Device buffers: their contents, their borrows, and what is refused.

use std::sync::mpsc::{TryRecvError, channel};

use allfold::cuda::Device;
use allfold::{Buffer, ErrorKind, Op};

use crate::driver::{Allocation, UserStream};
use crate::harness::{Job, eventually};
use crate::machine::{Freeze, alone, beside_others, device_of, lacks_double};
use crate::rank::{KIB, Rank, assert_filled, builder, pair, wait_all, warm_pair};
use crate::support::{MOMENT, assert_fails, read};

#[test]
fn views_are_written_and_read_by_logical_index() {
    let Some(turn) = beside_others() else { return };
    let all = turn.device.alloc::<u16>(8).unwrap();
    assert_eq!(read(&all), [0; 8]);
    let (odd, middle) = (all.strided(7, &[(4, -2)]).unwrap(), all.slice(2..5).unwrap());
    odd.copy_from(&[1, 2, 3, 4]).unwrap();
    assert_eq!(read(&all), [0, 4, 0, 3, 0, 2, 0, 1]);
    middle.copy_from(&[5, 6, 7]).unwrap();
    assert_eq!((read(&odd), read(&middle)), (vec![1, 2, 6, 4], vec![5, 6, 7]));

    assert_eq!(middle.device().as_ref(), Some(&turn.device));
    assert_eq!(middle.device_address(), all.device_address().map(|start| start + 4));
    assert!(middle.aliases(&odd) && read(&turn.device.alloc::<u16>(0).unwrap()).is_empty());
    assert_eq!(Buffer::from(vec![0u16]).device(), None);
}

#[test]
fn bad_arguments_are_refused() {
    let Some(turn) = beside_others() else { return };
    let (device, count) = (&turn.device, Device::count().unwrap());
    assert!(Device::new(count).unwrap_err().to_string().contains(&count.to_string()));
    assert_fails(device.alloc::<u8>(1 << 50), ErrorKind::Device, &["OUT_OF_MEMORY"]);
    assert!(device.alloc::<u16>(usize::MAX).is_err());

    let on_stack = [0u8; 8];
    // SAFETY: neither is used once it has been refused.
    let (memory, stream) = unsafe {
        let per_thread = std::ptr::without_provenance_mut(2);
        (device.adopt::<u8>(on_stack.as_ptr() as u64, 8, ()), device.adopt_stream(per_thread))
    };
    assert_fails(memory, ErrorKind::Invalid, &["not memory of cuda:0"]);
    assert_fails(stream, ErrorKind::Invalid, &["per-thread"]);

    let (data, host) = (device.alloc::<u8>(1 << 14).unwrap(), Buffer::from(vec![0u8; 1 << 14]));
    assert_fails(data.copy_from(&[1, 2]), ErrorKind::Invalid, &[]);
    assert_fails(data.try_borrow_mut().map(drop), ErrorKind::Invalid, &["copy_from"]);
    let guard = data.try_borrow().unwrap();
    assert_fails(data.copy_from(&[0; 1 << 14]), ErrorKind::Conflict, &[]);
    drop(guard);

    let rank = Rank::new(builder().threads(1).unwrap().remove(0));
    assert_fails(rank.queue().all_reduce(&data, &host, Op::Sum), ErrorKind::Invalid, &["cuda:0"]);
    assert_fails(rank.queue().all_reduce(&host, &data, Op::Sum), ErrorKind::Invalid, &["cuda:0"]);
    let axes: Vec<_> = (0..9).map(|axis| (2, 2 << axis)).collect();
    let view = data.strided(0, &axes).unwrap();
    assert_fails(rank.queue().all_reduce(&view, &view, Op::Sum), ErrorKind::Invalid, &["axes"]);
    rank.all_reduce(0, 10).unwrap();
}

#[test]
fn operands_on_two_devices_are_refused() {
    if lacks_double() {
        return;
    }
    Job::here(1).env("DOUBLE_DEVICES", "2").run(|me| {
        let [input, output] = [0, 1].map(|ordinal| device_of(ordinal).alloc::<u8>(4).unwrap());
        let outcome = Rank::join(me).queue().all_reduce(&input, &output, Op::Sum);
        assert_fails(outcome, ErrorKind::Invalid, &["cuda:0", "cuda:1"]);
    });
}

#[test]
fn adopted_memory_outlives_a_call_whose_handles_were_dropped() {
    let Some(turn) = alone() else { return };
    let ([a, b], user) = (warm_pair(&turn.device), UserStream::adopted(&turn.device));
    let (memory, theirs) =
        (Allocation::new(&turn.device, KIB), b.device.upload(&[2u8; KIB]).unwrap());
    let (sign_of_life, owner) = channel::<()>();
    // SAFETY: the allocation has that many bytes, and lives as long as its owner.
    let ours = unsafe { turn.device.adopt::<u8>(memory.1, KIB, (memory, sign_of_life)) }.unwrap();
    let blocker = user.stall();
    user.fill(&ours, 1);
    a.group.queue_on(&user.stream).all_reduce(&ours, &ours, Op::Sum).unwrap();
    drop(ours);
    let work = b.queue().all_reduce(&theirs, &theirs, Op::Sum).unwrap();
    assert_fails(work.wait_timeout(MOMENT), ErrorKind::TimedOut, &["rank 0"]);
    assert_eq!(owner.try_recv(), Err(TryRecvError::Empty));
    drop(blocker);
    work.wait().unwrap();
    assert_filled(&theirs, 3);
    eventually("the owner is dropped", || owner.try_recv() == Err(TryRecvError::Disconnected));
}

#[test]
fn a_borrow_lasts_until_the_device_has_finished() {
    if lacks_double() {
        return;
    }
    let turn = alone().unwrap();
    let [a, b] = pair(&turn.device);
    let [ours, theirs, room] = [1u8, 2, 0].map(|value| a.device.upload(&[value; KIB]).unwrap());
    a.group.send(&[7u8; KIB], 1, 0).unwrap();
    // On the groups' host streams no event holds the calls back, so their device work is launched.
    let freeze = Freeze::begin();
    let works = [
        a.group.queue().broadcast(&ours, &ours, 0).unwrap(),
        b.group.queue().broadcast(&theirs, &theirs, 0).unwrap(),
        b.group.queue().recv(&room, 0, 0).unwrap(),
    ];
    for (work, buffer) in works.iter().zip([&ours, &theirs, &room]) {
        assert_fails(work.wait_timeout(MOMENT), ErrorKind::TimedOut, &[]);
        assert_fails(buffer.copy_from(&[0; KIB]), ErrorKind::Conflict, &[]);
    }
    drop(freeze);
    wait_all(&works);
    assert_filled(&theirs, 1);
    assert_filled(&room, 7);
}
