//! The [`Group`] handle: its ranks, its subgroups, and how it ends. Its calls are in other files.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allfold_proto::membership::{Epoch, GroupRequest, MemberId};

use super::reform_state::EpochState;
use crate::collective::export::alloc;
use crate::control::forming::form::GroupConfig;
use crate::control::{Endpoint, ManagedRuntime};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::memory::Buffer;
use crate::stream::{Stream, StreamPosition};
use crate::sync::{Mutex, Ordering, RunLock};

/// A set of ranks that make calls together, as one of them sees it. It corresponds to a
/// communicator in NCCL or MPI. Clones are the same group.
///
/// All ranks must make the same collectives in the same order. That is checked on every call. The
/// methods here block, and take plain slices; [`queue`](Self::queue) has their async forms.
///
/// Once a call has returned a verdict (see [`ErrorKind`](crate::ErrorKind)), its output holds
/// unspecified values, and the group refuses all calls with that same error.
///
/// Dropping the last clone lets queued calls end, and leaves the group. Only
/// [`shutdown`](Self::shutdown) reports how that went.
#[derive(Clone)]
pub struct Group(pub(super) Arc<GroupInner>);

/// What the clones of a [`Group`] share. Dropping it leaves the group.
pub(super) struct GroupInner {
    pub(super) runtime: Arc<ManagedRuntime>,
    pub(super) stream: Stream,
    pub(super) endpoint: Endpoint,
    /// How many subgroups have been made of each set of ranks, in ascending order.
    subgroups: Mutex<HashMap<Vec<usize>, u64>>,
    pub(super) former_ranks: Vec<Option<usize>>,
    pub(super) epoch_state: RunLock<EpochState>,
}

impl Group {
    /// `former` are the members of the group that this one was re-formed from, if any.
    pub(super) fn new(
        endpoint: Endpoint,
        runtime: Arc<ManagedRuntime>,
        former: &[MemberId],
        state: EpochState,
    ) -> Self {
        let ids = runtime.group.peers.iter().map(|peer| peer.id()).filter(|_| !former.is_empty());
        Self(Arc::new(GroupInner {
            former_ranks: ids.map(|id| former.iter().position(|&other| other == id)).collect(),
            runtime,
            stream: Stream::with_sync_timeout(endpoint.settings().sync_timeout),
            endpoint,
            subgroups: Mutex::default(),
            epoch_state: RunLock::new(state),
        }))
    }

    /// This process's rank, from zero.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.runtime.group.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.runtime.group.size()
    }

    /// What errors call this group.
    pub fn name(&self) -> &str {
        &self.0.runtime.group.name
    }

    /// The group's own stream, which [`queue`](Self::queue) uses. A blocking collective comes after
    /// the closures and events on it.
    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    /// Sets this rank's time-out, for later calls and for those under way.
    pub fn set_timeout(&self, timeout: Duration) {
        self.0.runtime.group.set_timeout(timeout);
    }

    /// A zeroed buffer in shared memory. In an async collective on this group or a subgroup, peers
    /// read and write it where it is, with no staging, unless the group spans hosts. Only this rank
    /// takes part in allocating.
    ///
    /// Each buffer is a mapping in every rank, so allocate few and [`slice`](Buffer::slice) them.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        alloc(&self.0.runtime.group, len)
    }

    /// Forms a group of some of this group's ranks, numbered in the order given.
    ///
    /// Only those ranks call this, each with the same name and list, and it waits for all of them.
    /// They must make the subgroups that they share in the same order, or they get a mismatch.
    /// The new group starts with this one's time-out, and is otherwise independent of it.
    pub fn subgroup(&self, name: &str, ranks: &[usize]) -> Result<Self> {
        let (parent, endpoint) = (&*self.0.runtime.group, &self.0.endpoint);
        endpoint.fork_guard().check()?;
        if parent.is_over() {
            return Err(parent.error(&parent.label("subgroup", None)))
                .inspect_err(Error::await_record);
        }
        let form = || {
            let rank = self.rank_among(ranks)?;
            let key = self.next_key_of(ranks);
            let infos: Vec<_> = ranks.iter().map(|&rank| parent.peers[rank].info.clone()).collect();
            let ids = (Epoch::hash_of(&(key, name, ranks)), GroupRequest::new(key, name, ranks));
            let mut config = GroupConfig::new(ids, (rank, &infos), name, parent.timeout());
            config.parent = Some((parent, ranks));
            Ok(Self::new(endpoint.clone(), endpoint.form(&config)?, &[], EpochState::default()))
        };
        form().map_err(|error: Error| {
            let parent = self.name();
            error.within(format_args!(
                "forming group {name:?} from ranks {ranks:?} of {parent:?} failed"
            ))
        })
    }

    /// The key of the next subgroup of these ranks. It does not depend on their order.
    fn next_key_of(&self, ranks: &[usize]) -> Epoch {
        let mut members = ranks.to_vec();
        members.sort_unstable();
        let mut made = self.0.subgroups.lock();
        let count = made.entry(members.clone()).or_default();
        *count += 1;
        Epoch::hash_of(&(self.0.runtime.group.epoch, members, *count))
    }

    pub(super) fn rank_among(&self, ranks: &[usize]) -> Result<usize> {
        for (index, &rank) in ranks.iter().enumerate() {
            self.check_rank(rank)?;
            if ranks[..index].contains(&rank) {
                return Err(Error::invalid(format_args!("rank {rank} is listed twice")));
            }
        }
        let own = self.rank();
        let index = ranks.iter().position(|&rank| rank == own);
        index.ok_or_else(|| {
            Error::invalid(format_args!(
                "rank {own} is not one of them, and only members take part"
            ))
        })
    }

    #[inline]
    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        if rank >= self.size() {
            let last = self.size() - 1;
            return Err(Error::invalid(format_args!(
                "there is no rank {rank}: the ranks are 0 to {last}"
            )));
        }
        Ok(())
    }

    /// Fails the group on every rank, calls under way included. They are told the `reason`.
    pub fn abort(&self, reason: &str) {
        if !self.0.endpoint.fork_guard().is_inherited() {
            let reason: String = reason.chars().take(1000).collect();
            self.0.runtime.group.abort(&format!("aborted the group: {reason}"));
        }
    }

    /// Lets queued calls end, and leaves the group. It also waits until this rank's small sends
    /// have been received, to learn whether they matched.
    ///
    /// Returns the group's verdict if it has one. Sends and collectives get their usual time-out.
    /// Receives and closures get 30 s more. A receive that nothing waits for is then cancelled, or
    /// sooner if its sender leaves. Anything else is aborted, and the error says on whom it was
    /// stuck. `ALLFOLD_SYNC_TIMEOUT` sets one limit for all.
    pub fn shutdown(&self) -> Result<()> {
        self.0.endpoint.fork_guard().check()?;
        self.0.runtime.shut_down(&self.0.stream).inspect_err(Error::await_record)
    }
}

impl Drop for GroupInner {
    fn drop(&mut self) {
        let (runtime, stream) = (Arc::clone(&self.runtime), self.stream.clone());
        runtime.is_dropped.store(true, Ordering::Release);
        if self.endpoint.fork_guard().is_inherited() {
            std::mem::forget((runtime, stream));
        } else if std::thread::panicking() {
            runtime.leave_after(Some("panicked"));
        } else if StreamPosition::of_running_closure().is_none() {
            let _ = runtime.drain_and_leave(&stream);
        } else {
            // Queued calls may be waiting for this very closure to return.
            let endpoint = self.endpoint.clone();
            let shut_down = move || drop((runtime.drain_and_leave(&stream), endpoint));
            if std::thread::Builder::new().spawn(shut_down).is_err() {
                self.runtime.leave();
            }
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group({:?}, rank {} of {})", self.name(), self.rank(), self.size())
    }
}
