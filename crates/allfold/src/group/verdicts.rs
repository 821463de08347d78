//! How a group fails. A *verdict* says what went wrong and which members are at fault. This rank
//! declares one or adopts another member's, and its calls then return it as an error.

use std::time::{Duration, Instant};

use allfold_proto::call::{Posted, compare};
use allfold_proto::membership::{Cause, MOST_LINES, Update, Verdict, VerdictKind};

use super::GroupState;
use crate::error::Error;
use crate::stream::Label;
use crate::sync::Ordering;
use crate::transport::PeerMessage;

/// How long a slow disk may delay a verdict.
const RECORD_FLUSH_TIMEOUT: Duration = Duration::from_millis(50);

impl GroupState {
    /// Whether collective `seq` has to fail.
    #[inline]
    pub fn must_fail(&self, seq: u64) -> bool {
        seq >= self.error_state.failed_from.load(Ordering::Acquire)
    }

    /// Whether the group has a verdict, or was shut down.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.must_fail(u64::MAX - 1)
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        self.error_state.verdict.get()
    }

    /// Fails the group from its current collective on, and tells the members why.
    #[cold]
    pub fn declare(&self, verdict: Verdict) {
        let from_seq = self.finished.load(Ordering::Acquire) + 1;
        // A verdict that was there already goes out again, since it now applies to us from here.
        let verdict = self.error_state.verdict.get_or_init(|| verdict).clone();
        if !self.must_fail(from_seq) {
            // Sent before any call fails, as the process may exit right after that.
            self.publish(Update::Failed { from_seq, verdict });
        }
        self.fail_from(from_seq);
    }

    /// Declares that this rank is at fault. `what` completes "rank 2 (host b, pid 4711) ...".
    #[cold]
    pub fn abort(&self, what: &str) {
        let info = &self.context.me.info;
        self.declare(Verdict::on_rank(VerdictKind::Aborted, info, self.rank, what));
    }

    /// Declares that some peer's bytes make no sense.
    #[cold]
    pub fn reject_peer_data(&self) {
        self.abort("found a peer's lengths or offsets out of range");
    }

    /// Adopts a verdict that another member has declared.
    pub fn adopt(&self, verdict: Verdict, from_seq: u64) {
        let _ = self.error_state.verdict.set(verdict);
        self.fail_from(from_seq.min(u64::MAX - 1));
        self.signal_absence();
    }

    /// Fails all calls that have not ended, with no verdict. Returns the number of the last
    /// collective that did not fail.
    pub fn close(&self) -> u64 {
        self.fail_from(self.finished.load(Ordering::Acquire) + 1);
        self.error_state.failed_from.load(Ordering::Acquire).saturating_sub(1)
    }

    fn fail_from(&self, seq: u64) {
        self.error_state.failed_from.fetch_min(seq, Ordering::AcqRel);
        self.wake_own_op_queues();
    }

    /// The verdict, if the calls that have been posted differ.
    pub fn mismatch(&self, seq: u64, posted: &impl Posted) -> Option<Verdict> {
        let difference = compare(posted).err()?;
        Some(self.mismatch_among(seq, &difference.ranks, &difference.listing))
    }

    pub fn mismatch_among(&self, seq: u64, ranks: &[usize], listing: &str) -> Verdict {
        let culprits = ranks.iter().map(|&rank| self.peers[rank].id()).collect();
        let mut reason =
            format!("call #{seq} on group {:?} differs between ranks:{listing}", self.name);
        let translate = |&rank: &usize| {
            let job_rank = self.peers[rank].info.job_rank_unless(rank)?;
            Some(format!("rank {rank} is job rank {job_rank}"))
        };
        let job_ranks: Vec<_> = ranks.iter().filter_map(translate).take(MOST_LINES).collect();
        if !job_ranks.is_empty() {
            reason += &format!("\n  ({})", job_ranks.join(", "));
        }
        Verdict::against(VerdictKind::Mismatch, culprits, reason)
    }

    /// Tells all members: directly on one host, and by gossip across hosts.
    pub(super) fn publish(&self, update: Update) {
        if let Some(multi_host) = &self.multi_host {
            multi_host.gossip.lock().post(self.rank, update);
            multi_host.forward_updates(&self.context, self.epoch, &self.peers, false);
        } else {
            let message = PeerMessage::Updates(self.epoch, vec![update]);
            self.peers.iter().for_each(|peer| peer.send(&message, None));
        }
    }

    /// The error for a call on a group that is over. It never waits for the disk: see
    /// [`Error::await_record`].
    #[cold]
    pub fn error(&self, call: &Label) -> Error {
        let Some(verdict) = self.error_state.verdict.get() else {
            return Error::invalid(format_args!("{call} failed: the group has been shut down"));
        };
        let make = || {
            // Members of this rank's other groups need it too, should this error end the process.
            let cause = Cause { group: self.name.to_string(), verdict: verdict.clone() };
            self.context.announce_cause(Some(cause));
            self.record_external_failures();
            self.flight_recorder.note_verdict(verdict, Some(call.to_string()));
            self.context.record_writer.write(&self.flight_recorder);

            let ranks = verdict.ranks(self.peers.iter().map(|peer| peer.id()));
            let reason = &verdict.reason;
            let error = match verdict.kind {
                // These name the call that differed, which need not be this one.
                VerdictKind::Mismatch => Error::blaming(verdict.kind.into(), ranks, reason),
                kind => Error::blaming(kind.into(), ranks, format!("{call} failed: {reason}")),
            };
            error.with_record(
                &self.context.record_writer.worker,
                Instant::now() + RECORD_FLUSH_TIMEOUT,
            )
        };
        self.error_state.error.get_or_init(make).clone()
    }

    /// [`Error::await_record`] for a call that may return another error than the group's, as one that
    /// was interrupted does.
    #[cold]
    pub fn await_record(&self) {
        self.error_state.error.get().inspect(|error| error.await_record());
    }

    /// Whether `error` is the one that this group's failed calls return.
    pub fn has_returned(&self, error: &Error) -> bool {
        self.error_state.error.get() == Some(error)
    }

    /// Puts a verdict that no call has returned into the flight recorder. Returns whether the
    /// recorder did not have it yet.
    pub fn log_verdict(&self) -> bool {
        let Some(verdict) = self.verdict() else { return false };
        self.record_external_failures();
        self.flight_recorder.note_verdict(verdict, None)
    }
}
