//! Jobs that go on: `agree`, `shrink` and `grow`.

mod growth;
mod healed_cut;
mod losses;
mod partitions;
mod proofs;
mod soak;

use allfold::{ErrorKind, Group, Op, Result};

use crate::harness::{Job, Ranks};
use crate::traffic::Mix;

/// An empty layout is one host.
fn job_on(layout: &[usize], size: usize) -> Job {
    if layout.is_empty() { Job::here(size) } else { Job::across(layout) }
}

/// The ranks that the group's members had before it was re-formed.
fn survivors(group: &Group) -> Vec<usize> {
    group.former_ranks().iter().flatten().copied().collect()
}

#[track_caller]
fn meet(ranks: &mut Ranks, some: &[usize]) {
    for &rank in some {
        ranks.hear::<()>(rank);
    }
}

#[track_caller]
fn expect_excluded(ranks: &mut Ranks, some: &[usize]) {
    for &rank in some {
        ranks.expect([rank], ErrorKind::Excluded, &[rank], &["gone on without this rank"]);
    }
}

fn with_quorum<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::NoQuorum => eprintln!("{error}"),
            outcome => return outcome,
        }
    }
}

/// A training loop. It panics if two ranks ever differ on the steps that have been applied.
struct Trainer {
    group: Group,
    /// The number of steps, and a digest of their results. `None` on a newcomer.
    state: Option<[u64; 2]>,
    is_in_step: bool,
}

impl Trainer {
    fn new(group: Group) -> Self {
        let state = group.former_ranks().is_empty().then_some([0; 2]);
        Self { group, state, is_in_step: false }
    }

    /// Returns once one more step has been applied.
    fn step(&mut self) -> Result<()> {
        loop {
            let next = if self.is_in_step { self.compute() } else { self.hand_over() };
            if !with_quorum(|| self.group.agree(next.is_ok()))? {
                self.shrink()?;
                continue;
            }
            self.state = Some(next.expect("the vote went against this rank"));
            if std::mem::replace(&mut self.is_in_step, true) {
                return Ok(());
            }
        }
    }

    fn compute(&self) -> Result<[u64; 2]> {
        let [steps, digest] = self.state.unwrap();
        Mix::new(&self.group, digest).run(2)?;
        let mut sum = [fastrand::u64(..)];
        self.group.all_reduce(&mut sum, Op::Sum)?;
        Ok([steps + 1, digest.rotate_left(7) ^ sum[0]])
    }

    fn hand_over(&self) -> Result<[u64; 2]> {
        assert!(self.group.rank() > 0 || self.state.is_some(), "rank 0 has no state");
        let mut state = self.state.unwrap_or_default();
        self.group.broadcast(&mut state, 0)?;
        assert!(self.state.is_none_or(|own| own == state), "{:?} is not {state:?}", self.state);
        Ok(state)
    }

    fn shrink(&mut self) -> Result<()> {
        (self.group, self.is_in_step) = (with_quorum(|| self.group.shrink())?, false);
        Ok(())
    }

    fn grow(&mut self) -> Result<()> {
        match self.group.grow() {
            Ok(None) => {}
            Ok(Some(group)) => (self.group, self.is_in_step) = (group, false),
            Err(_) => self.shrink()?,
        }
        Ok(())
    }
}
