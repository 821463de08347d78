//! The async calls whose end the program has not seen.
//!
//! If a call's borrows ended with the call, whether a careless second use conflicts would depend on
//! timing. So a call stays *open*, and keeps them, until the program has seen it end: by a wait, a
//! poll, a future, or one of those for a later call of its group. A call whose handle is gone keeps
//! them only until it ends.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use allfold::bindings::{KeptBorrows, has_ended, label, signal_when_done};
use allfold::{ErrorKind, Work};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::environment::Environment;
use super::staging::StagedBorrow;
use super::writes::Snapshot;
use crate::errors::{Exceptions, KeptError};
use crate::sync::lock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Collective,
    Send,
    Recv,
}

/// What an open call keeps.
#[derive(Default)]
pub(super) struct Borrows {
    pub regions: KeptBorrows,
    pub snapshots: SmallVec<[Snapshot; 1]>,
    pub staged: Option<StagedBorrow>,
}

/// One async call of torch's.
pub(super) struct OpenCall {
    /// For a coalesced call, the last of the core's calls.
    pub work: Work,
    /// Grows with the order of the group's calls.
    pub number: u64,
    /// `None` once the call is closed. The lock is taken only under the GIL.
    borrows: Mutex<Option<Borrows>>,
    /// What closing found wrong with a call that the core ended well.
    failure: OnceLock<Failure>,
}

enum Failure {
    CopyBack(KeptError),
    WasWritten,
}

impl OpenCall {
    /// Waits until any copies back are done. It raises only an interrupt.
    pub fn finish_copies(&self, py: Python<'_>) -> PyResult<()> {
        let staged =
            lock(&self.borrows).as_ref().and_then(|it| Some(Arc::clone(&it.staged.as_ref()?.call)));
        if let Some(staged) = staged
            && let Err(failure) = staged.finish(py)?
        {
            let _ = self.failure.set(Failure::CopyBack(KeptError::new(py, failure)));
        }
        Ok(())
    }

    /// For a call that has ended.
    fn close(&self, py: Python<'_>, environment: &Environment) -> PyResult<()> {
        self.finish_copies(py)?;
        // Another thread may close the call during this look, which runs Python code. Once it is
        // closed the program is free to write, so only the thread that closes it trusts its look.
        let mut snapshots = SmallVec::<[Snapshot; 1]>::new();
        for snapshot in lock(&self.borrows).iter().flat_map(|borrows| &borrows.snapshots) {
            snapshots.push(snapshot.clone_ref(py));
        }
        let mut was_written = false;
        for snapshot in snapshots {
            was_written |= snapshot.was_written(py, environment)?;
        }
        let borrows = lock(&self.borrows).take();
        if was_written && borrows.is_some() {
            let _ = self.failure.set(Failure::WasWritten);
        }
        Ok(())
    }

    /// For a call that has failed.
    pub fn abandon(&self) {
        let _borrows = lock(&self.borrows).take();
    }

    /// For a call that is closed.
    #[inline]
    pub fn outcome(&self, py: Python<'_>, exceptions: &Exceptions) -> PyResult<()> {
        match self.failure.get() {
            None => Ok(()),
            Some(Failure::CopyBack(error)) => Err(error.to_raise(py)),
            Some(Failure::WasWritten) => {
                let message = format!(
                    "a tensor was resized or written in place while {} was using it; wait for the \
                     call first.\n  Torch counts any in-place operation on any view of it as a \
                     write, even `unsqueeze_`. For a change of shape, use the form without the \
                     underscore.",
                    label(&self.work)
                );
                Err(exceptions.make(py, ErrorKind::Conflict, &message, &[]))
            }
        }
    }
}

struct Listed {
    number: u64,
    work: Work,
    role: Role,
    /// Dead once the program has dropped the handle.
    call: Weak<OpenCall>,
}

impl Listed {
    fn is_needed(&self) -> bool {
        self.call.strong_count() > 0 || !has_ended(&self.work)
    }
}

/// The open calls of one group. No operation looks at a call that it does not close.
#[derive(Default)]
pub(super) struct OpenCalls {
    /// The lock is taken only under the GIL.
    lists: Mutex<Lists>,
    /// The numbers of the transfers that have ended, which they do in any order. The core's threads
    /// add to it.
    ended_transfers: Arc<Mutex<BTreeSet<u64>>>,
}

#[derive(Default)]
struct Lists {
    last_number: u64,
    /// They end in this order.
    collectives: VecDeque<Listed>,
    transfers: BTreeMap<u64, Listed>,
    /// At this many calls, those that were dropped and have ended are forgotten.
    next_sweep: usize,
}

impl OpenCalls {
    #[inline]
    pub fn is_empty(&self) -> bool {
        let lists = lock(&self.lists);
        lists.collectives.is_empty() && lists.transfers.is_empty()
    }

    pub fn last_collective(&self) -> Option<Work> {
        lock(&self.lists).collectives.back().map(|listed| listed.work.clone())
    }

    /// Oldest first within each role.
    pub fn all(&self) -> Vec<(Work, Role)> {
        let lists = lock(&self.lists);
        let all = lists.collectives.iter().chain(lists.transfers.values());
        all.map(|listed| (listed.work.clone(), listed.role)).collect()
    }

    pub fn add(&self, work: Work, role: Role, borrows: Borrows) -> allfold::Result<Arc<OpenCall>> {
        let mut lists = lock(&self.lists);
        if lists.collectives.len() + lists.transfers.len() >= lists.next_sweep {
            self.sweep(&mut lists);
        }
        lists.last_number += 1;
        let (number, borrows) = (lists.last_number, Mutex::new(Some(borrows)));
        let call =
            Arc::new(OpenCall { work: work.clone(), number, borrows, failure: OnceLock::new() });
        let listed = Listed { number, work, role, call: Arc::downgrade(&call) };
        if role == Role::Collective {
            lists.collectives.push_back(listed);
            return Ok(call);
        }
        lists.transfers.insert(number, listed);
        drop(lists);
        let ended = Arc::clone(&self.ended_transfers);
        signal_when_done(&call.work, move || _ = lock(&ended).insert(number)).map(|()| call)
    }

    #[cold]
    fn sweep(&self, lists: &mut Lists) {
        lists.collectives.retain(Listed::is_needed);
        lists.transfers.retain(|_, listed| listed.is_needed());
        lock(&self.ended_transfers).retain(|number| lists.transfers.contains_key(number));
        lists.next_sweep = 2 * (lists.collectives.len() + lists.transfers.len()) + 32;
    }

    /// The program has seen a call end well. This closes it, and the earlier ones that have ended.
    /// `None` stands for a blocking call, which is later than all.
    pub fn close_up_to(
        &self,
        py: Python<'_>,
        seen: Option<&OpenCall>,
        environment: &Environment,
    ) -> PyResult<()> {
        seen.map_or(Ok(()), |call| call.close(py, environment))?;
        let last = seen.map_or_else(|| lock(&self.lists).last_number, |call| call.number);
        loop {
            while let Some(call) = self.take_ended(py, last) {
                call.upgrade().map_or(Ok(()), |call| call.close(py, environment))?;
            }
            if !self.poll_transfers(py, last) {
                return Ok(());
            }
        }
    }

    /// A message may have come that no thread has taken in. If a transfer up to number `last` is
    /// open, this polls them all, and returns whether it is worth looking again.
    fn poll_transfers(&self, py: Python<'_>, last: u64) -> bool {
        let oldest = lock(&self.lists).transfers.range(..=last).next().map(|it| it.1.work.clone());
        oldest.is_some_and(|oldest| {
            let ended_before = lock(&self.ended_transfers).len();
            py.detach(|| oldest.is_done()) || lock(&self.ended_transfers).len() > ended_before
        })
    }

    fn take_ended(&self, py: Python<'_>, last: u64) -> Option<Weak<OpenCall>> {
        let mut lists = lock(&self.lists);
        if let Some(first) = lists.collectives.front().filter(|first| first.number <= last) {
            if has_ended(&first.work) {
                return lists.collectives.pop_front().map(|listed| listed.call);
            }
            // A later collective may be seen to end just before the core marks this one as ended,
            // and a poll waits for that.
            let (work, number) = (first.work.clone(), first.number);
            drop(lists);
            let has_ended = py.detach(|| work.is_done());
            lists = lock(&self.lists);
            if has_ended && lists.collectives.front().is_some_and(|it| it.number == number) {
                return lists.collectives.pop_front().map(|listed| listed.call);
            }
        }
        // The oldest may have ended a moment before the signal of that.
        let oldest = lists.transfers.first_entry()?;
        if *oldest.key() <= last && has_ended(&oldest.get().work) {
            let Listed { number, call, .. } = oldest.remove();
            lock(&self.ended_transfers).remove(&number);
            return Some(call);
        }
        let mut ended = lock(&self.ended_transfers);
        let number = ended.first().copied().filter(|&number| number <= last)?;
        ended.pop_first();
        Some(lists.transfers.remove(&number).map_or_else(Weak::new, |listed| listed.call))
    }
}
