//! Voting, and going on without some ranks. `docs/survival.md` has the rules.

use std::sync::{Arc, OnceLock};

use allfold_proto::consensus::Vote;
use allfold_proto::membership::{Epoch, GroupRequest, MemberId};

use super::Group;
use super::growth::Origin;
use super::op::Op;
use crate::control::bootstrap::{BootstrapDeadline, Invitation, JoinListener};
use crate::control::forming::form::GroupConfig;
use crate::control::forming::reform::Reconfiguration;
use crate::control::forming::session::Session;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::GroupRuntime;
use crate::sync::{Mutex, MutexGuard, Ordering};

/// What a group has from the one before it, and hands to the next.
#[derive(Default)]
pub(super) struct Lineage {
    pub former_ranks: OnceLock<Vec<Option<usize>>>,
    pub state: Mutex<Standing>,
}

#[derive(Default)]
pub(super) struct Standing {
    pub vote: Vote,
    /// `agree` has returned an error, so the next call is the same vote.
    is_vote_open: bool,
    /// `None` for a group that no newcomer could find.
    pub origin: Option<Origin>,
    /// The origin has been found to name a place where newcomers can meet the group.
    pub is_origin_sound: bool,
    pub join_listener: Option<JoinListener>,
}

/// A rank's process, as it sees itself. It comes from [`Group::process_of`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Process {
    /// The name of its host.
    pub host: String,
    /// Its process id. A restarted container may have the same one again, and the same host name.
    pub pid: u32,
}

impl Group {
    /// A vote whose outcome is the same on every rank that gets one, even if ranks are lost before
    /// it or during it. True means that every rank that goes on has voted true.
    ///
    /// It also works on a group that has failed, and then waits for the survivors as
    /// [`shrink`](Self::shrink) does. After [`NoQuorum`](ErrorKind::NoQuorum), call it again for
    /// the outcome of the same vote. While nothing fails, a unanimous yes costs one small
    /// all-reduce.
    ///
    /// ```
    /// # use allfold::{Group, Op};
    /// # let (mut group, mut weights, gradient) = (Group::from_env()?, [0.0f32], [1.0]);
    /// let mut sum = [0.0];
    /// let is_done = group.all_reduce_into(&gradient, &mut sum, Op::Sum).is_ok();
    /// if group.agree(is_done)? {
    ///     weights[0] -= 0.1 * sum[0];
    /// } else {
    ///     group = group.shrink()?;
    /// }
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn agree(&self, vote: bool) -> Result<bool> {
        self.with_standing("agree", |standing| {
            let is_new = !std::mem::replace(&mut standing.is_vote_open, true);
            if is_new {
                standing.vote = Vote { number: standing.vote.number + 1, is_yes: vote };
            }
            let outcome = match is_new.then(|| self.poll(&mut standing.vote)) {
                Some(Ok(outcome)) => outcome,
                Some(Err(error)) if !self.has_ended_with(&error) => return Err(error),
                _ => {
                    let session = self.0.endpoint.convene(&self.0.runtime, standing.vote, None);
                    let former = self.ids();
                    let decision =
                        self.0.endpoint.await_decision(&session, self.reconfiguration(&former))?;
                    decision.outcome(standing.vote.number)
                }
            };
            standing.is_vote_open = false;
            Ok(outcome)
        })
    }

    /// [`Vote`] says why a no takes a second round.
    fn poll(&self, vote: &mut Vote) -> Result<bool> {
        let mut all = [vote.is_yes];
        self.all_reduce(&mut all, Op::And)?;
        if !all[0] {
            vote.is_yes = false;
            self.barrier()?;
        }
        Ok(all[0])
    }

    fn has_ended_with(&self, error: &Error) -> bool {
        self.0.runtime.group.is_over() && error.kind() != ErrorKind::Interrupted
    }

    /// Agrees with the other survivors on who is left, and forms a group of them in the same order.
    /// This group fails if it has not yet, and is of no further use.
    ///
    /// It waits for every rank that is neither lost nor already late, for up to the time-out. It
    /// takes more than half of the ranks, or half with rank 0, unless all the others are proven
    /// dead, by a pidfd or by [`confirm_dead`](Self::confirm_dead). Otherwise the error is
    /// [`NoQuorum`](ErrorKind::NoQuorum), and it can be called again. A rank that the others went
    /// on without gets [`Excluded`](ErrorKind::Excluded).
    pub fn shrink(&self) -> Result<Self> {
        self.with_standing("shrink", |standing| {
            let session = self.0.endpoint.convene(&self.0.runtime, standing.vote, None);
            self.follow(&session, standing)
        })
    }

    /// Like [`shrink`](Self::shrink), but the caller says which ranks go on, and in what order.
    ///
    /// Only those ranks call this, each with the same list, and it waits for all of them. There is
    /// no quorum: the caller has to make sure that the others do not go on as well. It does not
    /// settle an open vote, so take the state from one rank afterwards.
    pub fn shrink_to(&self, ranks: &[usize]) -> Result<Self> {
        self.with_standing("shrink_to", |standing| {
            let (endpoint, group) = (&self.0.endpoint, &*self.0.runtime.group);
            let (rank, former) = (self.rank_among(ranks)?, self.ids());
            endpoint.dictate(&self.0.runtime, ranks);
            let infos: Vec<_> = ranks.iter().map(|&rank| group.peers[rank].info.clone()).collect();
            let (epoch, name, timeout) =
                (Epoch::hash_of(&(group.epoch, "chosen", ranks)), self.name(), group.timeout());
            let (parent, session) = (None, None);
            let mut members = ranks.to_vec();
            members.sort_unstable();
            let key = Epoch::hash_of(&(group.epoch, "chosen members", members));
            let request = GroupRequest::new(key, name, ranks);
            let config =
                GroupConfig { epoch, request, name, infos: &infos, rank, timeout, parent, session };
            let mut deadline =
                BootstrapDeadline::new(name, timeout, endpoint.settings().warn_after);
            let runtime = endpoint.form(&config, &mut deadline).map_err(|error| {
                let at_fault = error.ranks().iter().map(|&rank| ranks[rank]).collect();
                Error::blaming(error.kind(), at_fault, format!("among ranks {ranks:?}, {error}"))
            })?;
            self.0.runtime.has_moved_on.store(true, Ordering::Release);
            Ok(self.bequeath(runtime, &former, standing))
        })
    }

    /// Passes on a launcher's word that these ranks' processes have died, which then counts towards
    /// the quorum as a pidfd's does. The group fails if it has not yet.
    ///
    /// One survivor's call is enough. It never waits, and may come from another thread during an
    /// [`agree`](Self::agree) or a [`shrink`](Self::shrink). Pass on only what is certain: if such
    /// a rank lives, or re-formed the group without this one before it died, two sides may go on.
    /// A time-out of the launcher's is not certain.
    ///
    /// ```
    /// # use allfold::{ErrorKind, Group};
    /// # let (group, launcher_saw_it_fail) = (Group::from_env()?, |_: allfold::Process| true);
    /// let smaller = loop {
    ///     match group.shrink() {
    ///         Err(error) if error.kind() == ErrorKind::NoQuorum => {
    ///             for &rank in error.ranks() {
    ///                 if launcher_saw_it_fail(group.process_of(rank)?) {
    ///                     group.confirm_dead(&[rank])?;
    ///                 }
    ///             }
    ///         }
    ///         outcome => break outcome?,
    ///     }
    /// };
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn confirm_dead(&self, ranks: &[usize]) -> Result<()> {
        let check = || {
            self.0.endpoint.birth().check()?;
            self.check_is_current()?;
            ranks.iter().try_for_each(|&rank| self.check_rank(rank))?;
            match ranks.contains(&self.rank()) {
                true => Err(Error::invalid(format_args!("rank {} is this one", self.rank()))),
                false => Ok(()),
            }
        };
        let name = self.name();
        check().map_err(|it| it.within(format_args!("confirm_dead on group {name:?} failed")))?;
        if !ranks.is_empty() {
            self.0.endpoint.bury(&self.0.runtime, ranks);
        }
        Ok(())
    }

    /// What a launcher knows a rank by. It does not know the rank's number, which changes when the
    /// group re-forms.
    pub fn process_of(&self, rank: usize) -> Result<Process> {
        self.check_rank(rank)?;
        let info = &self.0.runtime.group.peers[rank].info;
        Ok(Process { host: info.host.clone(), pid: info.pid })
    }

    /// For each rank, its rank in the group that [`shrink`](Self::shrink) or [`grow`](Self::grow)
    /// was called on, or `None` for a newcomer. Empty for a group that was formed from scratch.
    ///
    /// It may differ between ranks, so it must not decide which collectives they make: when a rank
    /// is lost during a re-forming, some may get a group in between that others never see.
    pub fn former_ranks(&self) -> &[Option<usize>] {
        self.0.lineage.former_ranks.get().map_or(&[], Vec::as_slice)
    }

    /// Runs one of the calls that may end the epoch.
    pub(super) fn with_standing<T>(
        &self,
        call: &'static str,
        body: impl FnOnce(&mut Standing) -> Result<T>,
    ) -> Result<T> {
        self.0.endpoint.birth().check()?;
        let explain = |error: Error| match self.0.runtime.group.has_returned(&error) {
            true => error,
            false => error.within(format_args!("{call} on group {:?} failed", self.name())),
        };
        let mut standing = self.take_standing().map_err(explain)?;
        body(&mut standing).map_err(|error| {
            if matches!(error.kind(), ErrorKind::NoQuorum | ErrorKind::Excluded) {
                // Newcomers should not wait at the door of a rank that may never go on.
                standing.join_listener = None;
            }
            explain(error)
        })
    }

    fn take_standing(&self) -> Result<MutexGuard<'_, Standing>> {
        let standing = self.0.lineage.state.try_lock();
        self.check_is_current()?;
        standing.ok_or_else(|| Error::invalid("another agree, shrink or grow is under way"))
    }

    fn check_is_current(&self) -> Result<()> {
        let runtime = &self.0.runtime;
        if runtime.has_moved_on.load(Ordering::Acquire) {
            return Err(Error::invalid(
                "it has been re-formed already; use the group that came of it",
            ));
        }
        if runtime.has_left.load(Ordering::Acquire) {
            return Err(Error::invalid("the group has been shut down"));
        }
        Ok(())
    }

    pub(super) fn ids(&self) -> Vec<MemberId> {
        self.0.runtime.group.peers.iter().map(|peer| peer.id()).collect()
    }

    fn reconfiguration<'a>(&'a self, former: &'a [MemberId]) -> Reconfiguration<'a> {
        Reconfiguration { name: self.name(), timeout: self.0.runtime.group.timeout(), former }
    }

    /// Goes on to the group that comes of the council.
    pub(super) fn follow(&self, session: &Session, standing: &mut Standing) -> Result<Self> {
        let former = self.ids();
        let admit = |next: &Session| {
            let (infos, former) = (next.infos.clone(), former.clone());
            let invitation = Invitation { epoch: next.epoch, root: next.root, infos, former };
            standing
                .join_listener
                .as_ref()
                .inspect(|join_listener| join_listener.admit(&invitation));
        };
        let formed =
            self.0.endpoint.re_form(&self.0.runtime, session, self.reconfiguration(&former), admit);
        Ok(self.bequeath(formed?, &former, standing))
    }

    fn bequeath(
        &self,
        runtime: Arc<GroupRuntime>,
        former: &[MemberId],
        standing: &mut Standing,
    ) -> Self {
        let heir = Self::new(self.0.endpoint.clone(), runtime);
        heir.inherit(former, standing.origin.take(), standing.join_listener.take());
        heir
    }

    pub(super) fn inherit(
        &self,
        former: &[MemberId],
        origin: Option<Origin>,
        join_listener: Option<JoinListener>,
    ) {
        let find = |id: MemberId| former.iter().position(|&other| other == id);
        let ranks = self.ids().into_iter().map(find).filter(|_| !former.is_empty());
        let _ = self.0.lineage.former_ranks.set(ranks.collect());
        *self.0.lineage.state.lock() = Standing { origin, join_listener, ..Standing::default() };
    }
}
