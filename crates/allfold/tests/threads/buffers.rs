//! Views, and who may borrow them.

use std::sync::mpsc::channel;

use allfold::ErrorKind::{Conflict, Invalid};
use allfold::{Buffer, Op};
use fastrand::Rng;

use crate::case::View;
use crate::support::{assert_fails, in_threads, pair, read, receive, seed, world};

#[test]
fn many_readers_or_one_writer() {
    let buffer = Buffer::from(vec![1, 2]);
    let (first, second) = (buffer.try_borrow().unwrap(), buffer.try_borrow().unwrap());
    drop(first);
    assert_fails(buffer.try_borrow_mut(), Conflict, &["for reading by a guard on the host"]);
    drop(second);

    let _writer = buffer.try_borrow_mut().unwrap();
    in_threads(1, |_| {
        assert_fails(buffer.try_borrow(), Conflict, &["for writing by a guard on the host"]);
        assert_fails(buffer.try_borrow_mut(), Conflict, &["for writing"]);
    });
}

#[test]
fn clones_alias_and_keep_the_storage_alive() {
    let buffer = Buffer::from(vec![1, 2]);
    let clone = buffer.clone();
    assert!(clone.aliases(&buffer) && !clone.aliases(&Buffer::from(vec![1, 2])));
    let mut guard = buffer.try_borrow_mut().unwrap();
    drop(buffer);
    guard[1] = 5;
    assert_fails(clone.try_borrow(), Conflict, &[]);
    drop(guard);
    assert_eq!(read(&clone), [1, 5]);
}

#[test]
fn aliasing_and_conflicts_agree_with_brute_force() {
    const LEN: usize = 60;
    let rng = &mut Rng::with_seed(seed());
    let all = Buffer::from_iter(0..LEN as u16);
    let mut draw = || loop {
        let axes = (0..rng.usize(..4)).map(|_| (rng.usize(..6), rng.isize(-13..=13))).collect();
        let view = View { first: rng.usize(..LEN), axes };
        let (mut indices, made) = (view.indices(), all.strided(view.first, &view.axes));
        assert_eq!(made.is_ok(), indices.iter().all(|&index| index < LEN), "{view:?}");
        let Ok(mut buffer) = made else { continue };
        let start = rng.usize(..=indices.len());
        let range = start..rng.usize(start..=indices.len());
        let part = buffer.slice(range.clone()).ok().filter(|_| rng.u8(..4) == 0);
        let name = format!("{view:?}, {:?}", part.as_ref().map(|_| &range));
        if let Some(part) = part {
            (buffer, indices) = (part, indices[range].to_vec());
        }
        assert!(read(&buffer).into_iter().map(usize::from).eq(indices.clone()), "{name}");
        break (buffer, indices, name);
    };
    for _ in 0..20_000 {
        let ((a, in_a, name_a), (b, in_b, name_b)) = (draw(), draw());
        let case = format!("TEST_SEED={}: {name_a} and {name_b}", seed());
        let meet = in_a.iter().any(|index| in_b.contains(index));
        assert_eq!((a.aliases(&b), b.aliases(&a)), (meet, meet), "{case}");
        if let Ok(_writer) = a.try_borrow_mut() {
            assert!((1..in_a.len()).all(|end| !in_a[..end].contains(&in_a[end])), "{case}");
            assert_eq!(b.try_borrow().is_err(), meet, "{case}");
        }
    }
}

#[test]
fn threads_write_interleaved_views_at_once() {
    let all = Buffer::from(vec![0u8; 9]);
    let column = |first| all.strided(first, &[(3, 3)]).unwrap().try_borrow_mut().unwrap();
    let mut columns = in_threads(3, column);
    columns.iter_mut().zip(1..).for_each(|(column, value)| column.fill(value));
    drop(columns);
    assert_eq!(read(&all), [1, 2, 3].repeat(3));
}

#[test]
fn views_outside_the_buffer_are_refused() {
    let all = Buffer::from_iter(0..6);
    assert_fails(all.slice(4..7), Invalid, &["4..7", "6 elements"]);
    assert_fails(all.slice(..=usize::MAX), Invalid, &["not inside"]);
    let (huge, far) = (usize::MAX, isize::MIN);
    for axes in [&[(2, 6)][..], &[(2, -1)], &[(2, far)], &[(huge, 0)], &[(huge, far); 3]] {
        assert_fails(all.strided(0, axes), Invalid, &["not inside a buffer of 6 elements"]);
    }
    let transposed = all.strided(0, &[(3, 1), (2, 3)]).unwrap();
    assert_eq!(read(&transposed.slice(2..).unwrap()), [1, 4, 2, 5]);
    assert_fails(transposed.slice(1..), Invalid, &["cuts through a row"]);
    assert_fails(transposed.strided(0, &[(1, 1)]), Invalid, &["needs a contiguous buffer"]);
}

#[test]
fn several_borrows_are_all_or_nothing() {
    let [a, b, c] = [1, 2, 3].map(|value| Buffer::from(vec![value]));
    let reader = c.try_borrow().unwrap();
    assert_fails(Buffer::try_borrow_many([&a], [&b, &c]), Conflict, &["for reading"]);
    assert_fails(Buffer::try_borrow_many([&a], [&b, &a]), Conflict, &[]);
    let ([shared], [first, second]) = Buffer::try_borrow_many([&c], [&b, &a]).unwrap();
    assert_eq!([reader[0], shared[0], first[0], second[0]], [3, 3, 2, 1]);
}

#[test]
fn borrows_in_opposite_orders_never_deadlock_or_overlap() {
    let both = [Buffer::from(vec![0]), Buffer::from(vec![0])];
    let wins = in_threads(2, |side| {
        let attempt = |_| Buffer::try_borrow_many([], [&both[side], &both[1 - side]]).ok();
        let guards = (0..20_000).filter_map(attempt);
        guards.map(|([], guards)| guards.into_iter().for_each(|mut count| count[0] += 1)).count()
    });
    assert_eq!(both.each_ref().map(read), [[wins[0] + wins[1]]; 2]);
}

#[test]
fn a_call_holds_its_buffers_until_it_ends() {
    let [a, b] = pair();
    let all = Buffer::from(vec![1, 0, 9]);
    let [input, output, rest] = [0, 1, 2].map(|index| all.slice(index..=index).unwrap());
    let work = a.queue().all_reduce(&input, &output, Op::Sum).unwrap();
    let holder = "by all_reduce #1 on group \"world\"";
    assert_fails(input.try_borrow_mut(), Conflict, &["for reading", holder]);
    assert_fails(output.try_borrow(), Conflict, &["for writing", holder]);
    assert_eq!(read(&input), [1]);
    rest.try_borrow_mut().unwrap()[0] = 8;

    b.all_reduce(&mut [2], Op::Sum).unwrap();
    work.wait().unwrap();
    assert_eq!(*all.try_borrow_mut().unwrap(), [1, 3, 8]);
}

#[test]
fn a_guard_keeps_calls_out() {
    let group = &world(1)[0];
    let (input, output) = (Buffer::from(vec![1]), Buffer::from(vec![0]));
    let guard = output.try_borrow().unwrap();
    let holder = "for reading by a guard on the host";
    assert_fails(group.queue().broadcast(&input, &output, 0), Conflict, &["broadcast #1", holder]);
    assert_fails(group.queue().recv(&output, 0, 0), Conflict, &["recv", holder]);
    input.try_borrow_mut().unwrap()[0] = 4;
    drop(guard);
    group.queue().broadcast(&input, &output, 0).unwrap().wait().unwrap();
    assert_eq!(read(&output), [4]);
}

#[test]
fn a_dropped_or_forgotten_handle_keeps_the_borrow() {
    let [a, b] = pair();
    for let_go in [drop, std::mem::forget] {
        let data = Buffer::from(vec![1]);
        let_go(a.queue().all_reduce(&data, &data, Op::Sum).unwrap());
        assert_fails(data.try_borrow(), Conflict, &["all_reduce"]);
        b.all_reduce(&mut [2], Op::Sum).unwrap();
        a.stream().synchronize().unwrap();
        assert_eq!(read(&data), [3]);
    }
}

#[test]
fn a_call_keeps_a_dropped_buffer_alive() {
    let [a, b] = pair();
    for data in [Buffer::from(vec![0; 100_000]), a.alloc(100_000).unwrap()] {
        data.try_borrow_mut().unwrap().fill(1);
        drop(a.queue().all_reduce(&data, &data, Op::Sum).unwrap());
        drop(data);
        let mut other = vec![2; 100_000];
        b.all_reduce(&mut other, Op::Sum).unwrap();
        assert!(other == vec![3; 100_000]);
    }
}

#[test]
fn a_shared_buffer_outlives_its_group() {
    let data = world(2)[0].alloc::<u8>(3).unwrap();
    data.try_borrow_mut().unwrap()[1] = 1;
    assert_eq!(read(&data), [0, 1, 0]);
}

#[test]
fn a_forgotten_guard_holds_only_its_own_elements() {
    let all = Buffer::from(vec![1, 2]);
    std::mem::forget(all.slice(..1).unwrap().try_borrow_mut().unwrap());
    assert_fails(all.try_borrow(), Conflict, &["a guard on the host"]);
    assert_eq!(read(&all.slice(1..).unwrap()), [2]);
}

#[test]
fn a_guard_that_a_closure_leaks_fails_the_call_behind_it() {
    let group = &world(1)[0];
    let (input, output) = (Buffer::from(vec![1]), Buffer::from(vec![0]));
    let ((leak, leaked), alias) = (channel(), output.clone());
    group.stream().run(move || Ok(leak.send(alias.try_borrow()?)?)).unwrap();
    let guard = receive(&leaked);
    let outcome = group.queue().broadcast(&input, &output, 0).and_then(|work| work.wait());
    assert_fails(outcome, Conflict, &["a guard that a closure on a stream took"]);
    assert_eq!(*guard, [0]);

    drop(guard);
    group.queue().broadcast(&input, &output, 0).unwrap().wait().unwrap();
    assert_eq!(read(&output), [1]);
}

#[test]
fn serde_stores_the_elements_of_a_view() {
    let all = Buffer::from_iter(0..6);
    let view = all.strided(5, &[(3, -2)]).unwrap();
    let text = serde_json::to_string(&view).unwrap();
    assert_eq!(text, "[5,3,1]");
    let copy: Buffer<i32> = serde_json::from_str(&text).unwrap();
    assert!(read(&copy) == [5, 3, 1] && !copy.aliases(&all));

    let _writer = all.try_borrow_mut().unwrap();
    let error = serde_json::to_string(&view).unwrap_err();
    assert!(error.to_string().contains("borrowed for writing"), "{error}");
}

#[test]
fn debug_shows_the_first_elements_or_their_writer() {
    let all = Buffer::from_iter(0..15);
    assert_eq!(format!("{all:?}"), "Buffer { len: 15, first: [0, 1, 2, 3, 4, 5, 6, 7] }");
    let transposed = all.strided(0, &[(5, 1), (3, 5)]).unwrap();
    assert!(format!("{transposed:?}").contains("[0, 5, 10, 1, 6, 11, 2, 7]"));
    let _writer = all.try_borrow_mut().unwrap();
    assert!(format!("{all:?}").contains("borrowed for writing by a guard on the host"));
}
