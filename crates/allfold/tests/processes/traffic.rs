//! Calls whose results are checked.

use allfold::{Buffer, Group, Op, Result, Split};

/// Lengths of `u32` that travel with the signature, in the group's own memory, and in slices.
pub const LENGTHS: [usize; 3] = [2, 2_000, 500_000];

/// What `rank` puts in. It differs by `salt`, so that an earlier call's data can't pass for it.
pub fn values(rank: usize, salt: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| (index + salt).wrapping_mul(rank as u32 + 1)).collect()
}

#[track_caller]
fn assert_same(data: &[u32], expected: &[u32], complaint: &str) {
    if data != expected {
        let wrong: Vec<_> = (0..data.len()).filter(|&at| data[at] != expected[at]).collect();
        let (count, first, last) = (wrong.len(), wrong[0], wrong[wrong.len() - 1]);
        let (len, found, expected) = (data.len(), data[first], expected[first]);
        panic!("{complaint}: {count} of {len} in {first}..={last}; first {found}, not {expected}");
    }
}

#[track_caller]
pub fn assert_from(data: &[u32], rank: usize, salt: u32) {
    let complaint = format!("these are not the values of rank {rank}");
    assert_same(data, &values(rank, salt, data.len()), &complaint);
}

#[track_caller]
pub fn assert_sum(data: &[u32], size: usize, salt: u32) {
    assert_same(data, &values(size * (size + 1) / 2 - 1, salt, data.len()), "the sum is wrong");
}

pub fn all_reduce(group: &Group, salt: u32, len: usize) -> Result<()> {
    let mut data = values(group.rank(), salt, len);
    group.all_reduce(&mut data, Op::Sum)?;
    assert_sum(&data, group.size(), salt);
    Ok(())
}

/// A seeded run of every kind of call. All ranks give the same seed.
pub struct Mix<'a> {
    group: &'a Group,
    shared: Buffer<u32>,
    random: fastrand::Rng,
}

impl<'a> Mix<'a> {
    pub fn new(group: &'a Group, seed: u64) -> Self {
        let shared = group.alloc(LENGTHS[2]).unwrap();
        Self { group, shared, random: fastrand::Rng::with_seed(seed) }
    }

    pub fn run(&mut self, steps: usize) -> Result<()> {
        (0..steps).try_for_each(|_| self.step())
    }

    fn step(&mut self) -> Result<()> {
        let (group, rank, size) = (self.group, self.group.rank(), self.group.size());
        let most = LENGTHS[self.random.usize(..LENGTHS.len())];
        let (len, salt) = (self.random.usize(1..=most), self.random.u32(..1 << 30));
        let (root, mut data) = (self.random.usize(..size), values(rank, salt, len));
        match self.random.u8(..8) {
            0 => all_reduce(group, salt, len)?,
            1 => group.barrier()?,
            2 => {
                group.broadcast(&mut data, root)?;
                assert_from(&data, root, salt);
            }
            3 => {
                let mut all = vec![0; len * size];
                group.all_gather_into(&data, &mut all, Split::Even)?;
                all.chunks(len).enumerate().for_each(|(from, got)| assert_from(got, from, salt));
            }
            4 => {
                let shared = self.shared.slice(..len)?;
                shared.try_borrow_mut()?.copy_from_slice(&data);
                group.queue().all_reduce(&shared, &shared, Op::Sum)?.wait()?;
                assert_sum(&shared.try_borrow()?, size, salt);
            }
            5 => {
                let (summed, copied) = (Buffer::from(data.clone()), Buffer::from(data));
                let sum = group.queue().all_reduce(&summed, &summed, Op::Sum)?;
                let copy = group.queue().broadcast(&copied, &copied, root)?;
                sum.wait()?;
                assert_sum(&summed.try_borrow()?, size, salt);
                copy.wait()?;
                assert_from(&copied.try_borrow()?, root, salt);
            }
            6 => {
                let (from, inbox) = ((rank + size - 1) % size, Buffer::from(vec![0; len]));
                let receive = group.queue().recv(&inbox, from, 6)?;
                group.send(&data, (rank + 1) % size, 6)?;
                receive.wait()?;
                assert_from(&inbox.try_borrow()?, from, salt);
            }
            _ if rank == root => group.send(&data, (root + 1) % size, 7)?,
            _ if rank == (root + 1) % size => {
                group.recv(&mut data, root, 7)?;
                assert_from(&data, root, salt);
            }
            _ => {}
        }
        Ok(())
    }
}
