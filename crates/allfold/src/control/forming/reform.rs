//! The program's side of a council: joining it, waiting for its decree, and forming the next epoch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_proto::call::name_ranks;
use allfold_proto::consensus::{Decision, Stance, Vote, longest_recovery};
use allfold_proto::membership::{Epoch, GroupRequest, MemberId, PeerInfo, Verdict, VerdictKind};

use super::form::GroupConfig;
use super::session::{Growth, Progress, Session};
use crate::control::bootstrap::BootstrapDeadline;
use crate::control::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::group::GroupRuntime;
use crate::sync::Ordering;
use crate::transport::Peer;

/// How long a call goes on trying once there is no quorum.
const QUORUM_PATIENCE: Duration = Duration::from_secs(1);

/// How long a newcomer on this host gets to answer.
const GREETING_PATIENCE: Duration = Duration::from_secs(1);

/// A council leaves out whatever keeps a group from forming. This is for a cause that it cannot see.
const MOST_FORMINGS: usize = 32;

/// What a chain of epochs has in common.
#[derive(Clone, Copy)]
pub(crate) struct Reconfiguration<'a> {
    pub name: &'a str,
    pub timeout: Duration,
    /// The members of the group that the call was made on. Errors go by their ranks.
    pub former: &'a [MemberId],
}

impl Reconfiguration<'_> {
    fn former_ranks(&self, session: &Session, ranks: &[usize]) -> Vec<usize> {
        let find = |&rank: &usize| self.former.iter().position(|&id| id == session.infos[rank].id);
        ranks.iter().filter_map(find).collect()
    }

    fn no_quorum(&self, session: &Session, missing: &[usize]) -> Error {
        let ranks = self.former_ranks(session, missing);
        let who = if ranks.is_empty() { "the newcomers".to_owned() } else { name_ranks(&ranks) };
        let how = format!(
            "there is no quorum without {who}, who may be alive and going on elsewhere; that \
             takes more than half of the {} members, or half with the lowest rank",
            session.infos.len()
        );
        Error::blaming(ErrorKind::NoQuorum, ranks, how)
    }
}

impl Endpoint {
    /// Ends the group's epoch on this rank, and joins its council. Only the first call counts.
    pub(crate) fn convene(
        &self,
        runtime: &GroupRuntime,
        vote: Vote,
        growth: Option<Growth>,
    ) -> Arc<Session> {
        let (registry, group) = (&*self.0.registry, &*runtime.group);
        let session = registry.table.lock().session_of(runtime);
        if growth.is_none() && !session.has_joined() {
            group.abort("has begun to re-form the group");
        }
        let from_seq = group.close() + 1;
        let stance = Stance { vote, would_grow: growth.is_some() };
        let cause = group.verdict().map(|verdict| (from_seq, verdict.clone()));
        session.join((stance, growth), cause, group.timeout());
        session.tend(registry, Some(group), Duration::ZERO);
        session
    }

    /// Ends the group's epoch for members that the caller has chosen, and tells the others so.
    pub(crate) fn dictate(&self, runtime: &GroupRuntime, members: &[usize]) {
        let session = self.0.registry.table.lock().session_of(runtime);
        runtime.group.abort("has begun to re-form the group");
        session.dictate(&self.0.registry, members);
    }

    /// Takes the caller's word that these ranks have died.
    pub(crate) fn bury(&self, runtime: &GroupRuntime, ranks: &[usize]) {
        let (registry, group) = (&*self.0.registry, &*runtime.group);
        let what = "died, as its launcher says";
        let verdict = |&rank: &usize| {
            Verdict::on_rank(VerdictKind::Dead, &group.peers[rank].info, rank, what)
        };
        let verdict = Verdict::joining(VerdictKind::Dead, ranks.iter().map(verdict).collect());
        let session = registry.table.lock().session_of(runtime);
        session.note_dead(&verdict.culprits);
        group.declare(verdict);
    }

    /// Waits for a decree that has this member in it.
    pub(crate) fn await_decision(
        &self,
        session: &Session,
        terms: Reconfiguration<'_>,
    ) -> Result<Decision> {
        let settings = self.settings();
        // The council gives up by itself: on late members, silent ones, and silent connections.
        let limit = settings.heartbeat_timeout;
        let waits = [terms.timeout, limit, limit, longest_recovery(limit), QUORUM_PATIENCE];
        let longest = waits.into_iter().fold(Duration::ZERO, Duration::saturating_add);
        let mut deadline = BootstrapDeadline::new(terms.name, longest, settings.warn_after);
        let (mut nap, mut short_since) = (Duration::ZERO, None);
        loop {
            let (awaited, is_short) = match session.progress(nap) {
                Progress::Decided(decision) => {
                    let how = "another rank has chosen the members with `shrink_to`, which this one \
                               has to call too; an open vote has no outcome";
                    let is_agreed = !decision.is_dictated;
                    return is_agreed
                        .then_some(decision)
                        .ok_or_else(|| Error::new(ErrorKind::Aborted, how));
                }
                Progress::LeftOut => {
                    let ranks = terms.former_ranks(session, &[session.rank]);
                    let how = "the others have gone on without this rank";
                    return Err(Error::blaming(ErrorKind::Excluded, ranks, how));
                }
                Progress::Resigned => return Err(Error::invalid("this rank has left the group")),
                Progress::Awaits(ranks) => (ranks, false),
                Progress::Lacks(ranks) => (ranks, true),
            };
            short_since = is_short.then(|| short_since.unwrap_or_else(Instant::now));
            nap = match deadline.nap(&terms.former_ranks(session, &awaited)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                Ok(nap) if short_since.is_none_or(|it| it.elapsed() < QUORUM_PATIENCE) => nap,
                _ => return Err(terms.no_quorum(session, &awaited)),
            };
        }
    }

    /// Follows the decrees from a session that this member has joined, until a group forms.
    /// `on_epoch` hears of each epoch before that is formed. After an error it can be called again.
    pub(crate) fn re_form(
        &self,
        runtime: &GroupRuntime,
        first: &Session,
        terms: Reconfiguration<'_>,
        on_epoch: impl FnMut(&Session),
    ) -> Result<Arc<GroupRuntime>> {
        let next = self.await_successor(first, terms)?;
        let formed = self.form_at_last(next, terms, on_epoch)?;
        runtime.has_moved_on.store(true, Ordering::Release);
        first.hand_over();
        Ok(formed)
    }

    /// The same for a newcomer, which starts with the epoch that it was invited to.
    pub(crate) fn take_up(
        &self,
        epochs: (Epoch, Epoch),
        place: (usize, Vec<PeerInfo>),
        terms: Reconfiguration<'_>,
    ) -> Result<Arc<GroupRuntime>> {
        let (registry, limit) = (&*self.0.registry, self.settings().heartbeat_timeout);
        let session = Session::new(epochs, place, limit, registry.context.peers().iter());
        registry.table.lock().sessions.open.push(Arc::clone(&session));
        let formed = self.form_at_last(Arc::clone(&session), terms, |_| ());
        formed.inspect_err(|_| session.resign(registry, false))
    }

    fn await_successor(
        &self,
        session: &Session,
        terms: Reconfiguration<'_>,
    ) -> Result<Arc<Session>> {
        self.await_decision(session, terms)?;
        session.next().ok_or_else(|| Error::invalid("this rank has left the group"))
    }

    fn form_at_last(
        &self,
        mut session: Arc<Session>,
        terms: Reconfiguration<'_>,
        mut on_epoch: impl FnMut(&Session),
    ) -> Result<Arc<GroupRuntime>> {
        let (Reconfiguration { name, timeout, .. }, mut failures) = (terms, 0);
        loop {
            if !session.has_joined() {
                on_epoch(&session);
                let Session { epoch, rank, ref infos, .. } = *session;
                let (parent, own) = (None, Some(&session));
                let request = GroupRequest::new(epoch, name, &[]);
                let config = GroupConfig {
                    epoch,
                    request,
                    name,
                    infos,
                    rank,
                    timeout,
                    parent,
                    session: own,
                };
                let mut deadline =
                    BootstrapDeadline::new(name, timeout, self.settings().warn_after);
                let error = match self.form(&config, &mut deadline) {
                    Ok(runtime) => return Ok(runtime),
                    Err(error) => error,
                };
                self.give_up_epoch(&session, self.blame(&config, &error), timeout);
                failures += 1;
                if !error.kind().is_verdict() || failures == MOST_FORMINGS {
                    let ranks = terms.former_ranks(&session, error.ranks());
                    return Err(Error::blaming(error.kind(), ranks, error));
                }
            }
            session = self.await_successor(&session, terms)?;
        }
    }

    /// Other members may have formed it, so it ends like any other.
    fn give_up_epoch(&self, session: &Session, verdict: Verdict, timeout: Duration) {
        let registry = &*self.0.registry;
        registry.context.reactor.retire(session.epoch);
        session.join((Stance::default(), None), Some((1, verdict)), timeout);
        session.tend(registry, None, Duration::ZERO);
    }

    /// Connects to processes on this host. Returns those that have answered, or this one's own
    /// trouble, such as a lack of descriptors. Errors call them by the first rank that is free.
    pub(crate) fn meet(&self, infos: &[&PeerInfo], first_rank: usize) -> Result<Vec<Arc<Peer>>> {
        let (registry, start) = (&*self.0.registry, Instant::now());
        let is_new = |info: &&&PeerInfo| registry.context.member(info.id).is_none();
        let mut table = registry.table.lock();
        let dial = |info: &&PeerInfo| match self.dial(&mut table, info, first_rank) {
            Err(error) if error.kind().is_verdict() => None,
            attempt => Some(attempt.map(|attempt| (info.id, attempt))),
        };
        let attempts: Vec<_> =
            infos.iter().filter(is_new).filter_map(dial).collect::<Result<_>>()?;
        drop(table);
        while start.elapsed() < GREETING_PATIENCE {
            let table = registry.table.lock();
            if attempts
                .iter()
                .all(|it| it.1.strong_count() == 0 || registry.context.member(it.0).is_some())
            {
                break;
            }
            drop(registry.changed.wait(table, Duration::from_millis(5)));
        }
        Ok(infos.iter().filter_map(|info| registry.context.member(info.id)).collect())
    }
}
