//! Bad arguments get a clear error, and a group in which every rank was refused goes on.

use allfold::ErrorKind::Invalid;
use allfold::Split::{Counts, Even};
use allfold::{Buffer, Complex, Group, Op, bf16, f16};

use crate::reference::{Model, OPS, Particle};
use crate::support::{assert_fails, on_each, read, world};

fn assert_goes_on(group: &Group) {
    let mut count = [1];
    group.all_reduce(&mut count, Op::Sum).unwrap();
    assert_eq!(count, [group.size()]);
}

#[test]
fn ops_without_meaning_for_a_type() {
    fn refuses<T: Model>(group: &Group, name: &str) {
        for op in OPS.into_iter().filter(|&op| !T::supports(op)) {
            let phrase = format!("{op} is not defined for {name}: ");
            let data = Buffer::from(vec![T::zeroed(); 2]);
            assert_fails(group.all_reduce::<T>(&mut [], op), Invalid, &["all_reduce #", &phrase]);
            assert_fails(group.queue().reduce(&data, &data, op, 0), Invalid, &[&phrase]);
        }
        assert_goes_on(group);
    }
    on_each(&world(2), |group| {
        refuses::<f16>(group, "f16");
        refuses::<bf16>(group, "bf16");
        refuses::<f32>(group, "f32");
        refuses::<f64>(group, "f64");
        refuses::<i8>(group, "i8");
        refuses::<u64>(group, "u64");
        refuses::<bool>(group, "bool");
        refuses::<Complex<f32>>(group, "complex64");
        refuses::<Complex<f64>>(group, "complex128");
        refuses::<Particle>(group, "bytes");
    });
}

#[test]
fn roots_and_peers_outside_the_group() {
    on_each(&world(3), |group| {
        let (data, buffer) = (&mut [0; 3], Buffer::from(vec![0; 3]));
        for root in [3, 1 << 16, usize::MAX] {
            let phrase = format!("the root is {root}, but the ranks are 0 to 2");
            assert_fails(group.broadcast(data, root), Invalid, &["broadcast", &phrase]);
            assert_fails(group.reduce(data, Op::Sum, root), Invalid, &[&phrase]);
            assert_fails(group.gather(data, Even, root), Invalid, &[&phrase]);
            assert_fails(group.queue().scatter(&buffer, &buffer, Even, root), Invalid, &[&phrase]);

            let phrase = format!("there is no rank {root}");
            assert_fails(group.send(data, root, 0), Invalid, &["send", &phrase]);
            assert_fails(group.queue().recv(&buffer, root, 0), Invalid, &["recv", &phrase]);
        }
        assert_goes_on(group);
    });
}

#[test]
fn splits_and_lengths_that_do_not_fit() {
    on_each(&world(3), |group| {
        let (input, output) = ([1; 6], &mut [7; 6]);
        let refused = |outcome, phrase| drop(assert_fails(outcome, Invalid, &[phrase]));
        refused(group.all_gather(&mut output[..4], Even), "4 elements, which do not split evenly");
        refused(group.all_gather(output, Counts(&[3, 3])), "2 blocks, but the group has 3 ranks");
        refused(group.all_to_all(output, Counts(&[1, 1, 1])), "its blocks add up to 3");
        refused(group.reduce_scatter(output, Op::Sum, Counts(&[usize::MAX, 7, 0])), "add up to");
        refused(
            group.all_reduce_into(&input[..5], output, Op::Sum),
            "length is 5 in the input, but 6 in the output",
        );
        refused(
            group.all_gather_into(&input[..1], output, Even),
            "own block has length 1 in the input, but 2 in the output",
        );
        refused(
            group.all_to_all_into(&input, Even, &mut output[..3], Counts(&[1, 1, 1])),
            "own block has length 2 in the input, but 1 in the output",
        );
        assert_eq!(*output, [7; 6]);
        assert_goes_on(group);
    });
}

#[test]
fn ranks_that_refuse_for_different_reasons_go_on() {
    on_each(&world(2), |group| {
        let outcome = match group.rank() {
            0 => group.broadcast(&mut [0], 9),
            _ => group.all_reduce(&mut [0.0], Op::Xor),
        };
        assert_fails(outcome, Invalid, &["#1 on group \"world\" was refused"]);
        assert_fails(group.broadcast(&mut [0], 9), Invalid, &["#2"]);
        assert_goes_on(group);
    });
}

#[test]
fn overlaps_that_are_no_in_place_form() {
    on_each(&world(2), |group| {
        let (queue, all) = (group.queue(), Buffer::from_iter(0..8));
        let part = |range| all.slice(range).unwrap();
        let (head, shifted) = (part(0..4), part(1..5));
        let reversed = all.strided(3, &[(4, -1)]).unwrap();
        let other_block = part([2..4, 0..2][group.rank()].clone());
        let lopsided = [[1, 3], [3, 1]][group.rank()];
        let other_split = [[1, 2], [2, 1]][group.rank()];
        let outcomes = [
            queue.all_reduce(&head, &shifted, Op::Sum),
            queue.all_reduce(&head, &reversed, Op::Sum),
            queue.all_gather(&other_block, &head, Even),
            queue.all_gather(&part(1..3), &head, Even),
            queue.reduce_scatter(&head, &other_block, Op::Sum, Even),
            queue.all_to_all(&head, Even, &shifted, Even),
            queue.all_to_all(&head, Counts(&lopsided), &part(0..3), Counts(&other_split)),
        ];
        for outcome in outcomes {
            assert_fails(outcome, Invalid, &["the input and the output overlap; in place, "]);
        }
        assert_eq!(read(&all), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_goes_on(group);
    });
}

#[test]
fn overlaps_on_the_root_that_are_no_in_place_form() {
    let group = &world(1)[0];
    let (queue, all) = (group.queue(), Buffer::from_iter(0..5));
    let (head, shifted) = (all.slice(..4).unwrap(), all.slice(1..).unwrap());
    for outcome in [
        queue.reduce(&head, &shifted, Op::Sum, 0),
        queue.broadcast(&head, &shifted, 0),
        queue.gather(&head, &shifted, Even, 0),
        queue.scatter(&head, &shifted, Even, 0),
    ] {
        assert_fails(outcome, Invalid, &["overlap"]);
    }
    assert_goes_on(group);
}

#[test]
fn interleaved_views_do_not_overlap() {
    on_each(&world(2), |group| {
        let all = Buffer::from_iter(0..6);
        let [even, odd] = [0, 1].map(|first| all.strided(first, &[(3, 2)]).unwrap());
        group.queue().all_reduce(&even, &odd, Op::Sum).unwrap().wait().unwrap();
        assert_eq!(read(&all), [0, 0, 2, 4, 4, 8]);
    });
}

#[test]
fn a_view_that_repeats_an_element_is_only_for_input() {
    on_each(&world(2), |group| {
        let repeated = Buffer::from(vec![5]).strided(0, &[(3, 0)]).unwrap();
        let plain = Buffer::from(vec![0; 3]);
        let outcome = group.queue().all_reduce(&plain, &repeated, Op::Sum);
        assert_fails(outcome, Invalid, &["cannot be written"]);
        group.queue().all_reduce(&repeated, &plain, Op::Sum).unwrap().wait().unwrap();
        assert_eq!(read(&plain), [10; 3]);
    });
}

#[test]
fn operands_that_a_rank_does_not_use_may_be_empty() {
    on_each(&world(2), |group| {
        let mut output = [0; 2];
        let (input, nothing) = ([group.rank() + 1; 2], Counts(&[]));
        if group.rank() == 0 {
            group.reduce_into(&input, &mut [], Op::Sum, 1).unwrap();
            group.gather_into(&input[..1], &mut [], nothing, 1).unwrap();
            group.broadcast_into(&[], &mut output, 1).unwrap();
            assert_eq!(output, [2, 2]);
            group.scatter_into(&[], &mut output[..1], nothing, 1).unwrap();
            assert_eq!(output, [8, 2]);
        } else {
            group.reduce_into(&input, &mut output, Op::Sum, 1).unwrap();
            assert_eq!(output, [3, 3]);
            group.gather_into(&input[..1], &mut output, Even, 1).unwrap();
            assert_eq!(output, [1, 2]);
            group.broadcast_into(&input, &mut output, 1).unwrap();
            group.scatter_into(&[8, 9], &mut output[..1], Even, 1).unwrap();
        }
    });
}

#[test]
fn an_allocation_too_large_to_count() {
    let group = &world(1)[0];
    assert_fails(group.alloc::<u64>(usize::MAX), Invalid, &["cannot hold"]);
    assert!(group.alloc::<u8>(usize::MAX).is_err());
    assert!(group.alloc::<u64>(0).unwrap().try_borrow().unwrap().is_empty());
}
