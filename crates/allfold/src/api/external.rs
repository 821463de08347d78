//! Calls whose data another library moves, such as NCCL. The group compares their signatures, and
//! keeps each call open until it is told of its end, so that a fault meanwhile is still a verdict.

use std::sync::Arc;
use std::time::Duration;

use allfold_kernels::DType;
use allfold_proto::call::{Call, Collective, describe_payload};

use super::op::Op;
use super::request::Request;
use super::untyped::Caller;
use crate::error::{Error, Result};
use crate::group::GroupState;
use crate::group::external_calls::{ExternalFailure, ExternalId, ExternalKind};
use crate::p2p::Status;
use crate::stream::{Driver, Work};

/// An external collective. Its fields are as in [`Arguments`](super::untyped::Arguments).
#[doc(hidden)]
pub struct ExternalArguments<'a> {
    pub collective: Collective,
    pub dtype: DType,
    /// The bytes in one element.
    pub unit: usize,
    /// The elements in the input and in the output.
    pub lens: [usize; 2],
    pub op: Option<Op>,
    pub root: usize,
    pub counts: [Option<&'a [usize]>; 2],
    pub shape: Option<&'a [usize]>,
    pub timeout: Option<Duration>,
}

/// An open external call. If it is never [ended](Self::end), its group fails at the deadline.
#[doc(hidden)]
pub struct ExternalCall {
    group: Arc<GroupState>,
    id: ExternalId,
}

impl ExternalCall {
    /// The sequence number of a collective.
    pub fn number(&self) -> Option<u64> {
        self.id.sequence_number()
    }

    /// Says that this rank's device is in the call. Repeat it every few milliseconds while that is so,
    /// and the flight record shows whose device the call waits for.
    pub fn reach(&self) {
        self.group.reach_external(self.id);
    }

    /// Says that the peer of a send or a receive has made the matching call.
    pub fn note_matched(&self) {
        self.group.external.lock().note_matched(self.id);
    }

    /// Says that the call has ended on this rank. Collectives must end in order.
    pub fn end(&self) {
        self.group.end_external(self.id);
    }
}

impl<'a> Caller<'a> {
    /// Posts an external collective. The work ends once the signatures of all ranks have matched.
    pub fn post_external(self, arguments: &ExternalArguments<'_>) -> Result<(ExternalCall, Work)> {
        let &ExternalArguments { collective, dtype, unit, lens, root, timeout, .. } = arguments;
        let (op, splits) = (arguments.op.map(Op::for_kernels), arguments.counts);
        let call = Call { op, root, splits, ..Call::new(collective, dtype, unit) };
        let call = &arguments.shape.map_or(call, |axes| call.shape(axes));
        let checked = call.check_external(lens, self.0.rank(), self.0.size());
        let checked = checked.map_err(|cause| self.0.refuse(collective.into(), cause.into()))?;
        // A verdict may spare earlier collectives, but the other library may have been aborted for it.
        self.check_health(collective.name())?;
        let kind = ExternalKind::Collective(checked.signature);
        let request = Request { call, checked, operands: [None; 2], is_in_place: false };
        let work = self.0.queue().submit(request, timeout, None)?;
        // This thread shows the signature to the peers now, so the progress thread need not wake.
        let op_queue = &self.0.0.runtime.collectives;
        op_queue.notice_waiter();
        op_queue.poll();
        Ok((self.open_external(work.node().label.number, kind, timeout), work))
    }

    /// Starts the deadline of an external send or receive. One that `is_batched` ends together with
    /// others, which have other peers.
    pub fn open_external_transfer(
        self,
        is_send: bool,
        peer: usize,
        is_batched: bool,
    ) -> Result<ExternalCall> {
        self.0.check_rank(peer)?;
        Ok(self.open_external(None, ExternalKind::Transfer { is_send, peer, is_batched }, None))
    }

    /// Says that the open calls have just been polled, and those that had ended were ended.
    pub fn note_external_poll(self) {
        self.state().external.lock().unpolled_for = Some(Duration::ZERO);
    }

    /// Fails the group, because an external transfer needs a rank that has left.
    pub fn declare_absent(self, rank: usize) -> Result<()> {
        self.0.check_rank(rank).map(|()| self.state().declare_absent(rank))
    }

    /// Reports an error of the other library's, which fails the group within a second. A lost member
    /// gets the blame if there is one, and otherwise this rank only if the trouble `is_own`. `what`
    /// completes "rank 2 ...".
    pub fn fail_external(self, what: &str, is_own: bool) {
        let what = what.chars().take(2000).collect();
        self.state().external.lock().failure.get_or_insert(ExternalFailure { what, is_own });
    }

    /// Fails the group, because an external message does not fit this rank's receive. Each payload is
    /// a dtype, and a length in bytes.
    pub fn declare_transfer_mismatch(
        self,
        (sender, tag): (usize, u64),
        sent: (DType, u64),
        expected: (DType, u64),
    ) -> Result<()> {
        self.0.check_rank(sender)?;
        let message = Status { source: sender, tag, dtype: sent.0, bytes: sent.1, arrival: 0 };
        let receive = format_args!("recv({})", describe_payload(expected.0, expected.1));
        self.state().declare(message.mismatch(self.state(), receive));
        Ok(())
    }

    /// Whether [`check_health`](Self::check_health) would fail.
    #[inline]
    pub fn is_over(self) -> bool {
        self.state().is_over() || self.state().context.fork_guard.is_inherited()
    }

    /// Whether the group has failed.
    #[inline]
    pub fn has_verdict(self) -> bool {
        self.state().verdict().is_some()
    }

    /// Returns the group's error if it has a verdict or has been left. That names the oldest open
    /// call, or else `what`.
    #[inline]
    pub fn check_health(self, what: &'static str) -> Result<()> {
        let group = self.state();
        group.context.fork_guard.check()?;
        match group.is_over() {
            true => {
                let label = group.oldest_external().unwrap_or_else(|| group.label(what, None));
                Err(group.error(&label)).inspect_err(Error::await_record)
            }
            false => Ok(()),
        }
    }

    /// Fails this group with the verdict of `other`, if that has one and this one is not over.
    pub fn adopt_verdict_of(self, other: Caller<'_>) {
        if let Some(verdict) = other.state().verdict().filter(|_| !self.state().is_over()) {
            self.state().declare(verdict.clone());
        }
    }

    fn open_external(
        self,
        seq: Option<u64>,
        kind: ExternalKind,
        timeout: Option<Duration>,
    ) -> ExternalCall {
        let group = Arc::clone(&self.0.0.runtime.group);
        let id = group.external.lock().open(seq, kind, timeout);
        ExternalCall { group, id }
    }

    fn state(self) -> &'a GroupState {
        &self.0.0.runtime.group
    }
}
