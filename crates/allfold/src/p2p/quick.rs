//! A short cut for a small send or receive on one host, while no other is under way.
//!
//! It moves one eager message, exactly as a pass over the table would. In any other case it gives up
//! with nothing changed, and the call takes the usual path.

use allfold_kernels::DType;

use super::envelope::{Direction, Envelope};
use super::protocol::Kind;
use super::status::Status;
use super::table::TransferTable;
use crate::group::GroupState;
use crate::group::polling::SPINS;
use crate::memory::Span;
use crate::transport::{AnyTransport, SHORT_BODY, footprint};

impl TransferTable {
    /// Returns `None` if it gave up. If it `may_spin`, a receive waits for a moment.
    #[inline]
    pub fn try_quick(
        &mut self,
        group: &GroupState,
        envelope: Envelope,
        span: Span<'_>,
        may_spin: bool,
    ) -> Option<Status> {
        // The compiler makes a copy for each arm, with most of its arithmetic and checks gone.
        let is_short = span.len() <= SHORT_BODY && span.is_contiguous();
        let is_send = envelope.direction == Direction::Send;
        let moved = match (is_short, is_send) {
            (true, true) => self.move_one(group, (envelope, true), span, false),
            (true, false) => self.move_one(group, (envelope, false), span, may_spin),
            (false, _) => self.move_one(group, (envelope, is_send), span, may_spin),
        };
        moved.map(|()| Status::of_call(envelope, span.len(), 0))
    }

    #[inline(always)]
    fn move_one(
        &mut self,
        group: &GroupState,
        (envelope, is_send): (Envelope, bool),
        span: Span<'_>,
        may_spin: bool,
    ) -> Option<()> {
        let (rank, tag) = (envelope.peer?, envelope.tag.number()?);
        let peer = &mut self.peers[rank];
        let is_plain = matches!(peer.transport, AnyTransport::Shm(_))
            && self.transfers.is_empty()
            && !group.has_absent_member()
            && !group.flight_recorder.is_detailed()
            && match is_send {
                true => peer.may_be_eager(span.len()),
                false => self.matching.unexpected.first(rank, Some(tag)).is_none(),
            };
        let (true, AnyTransport::Shm(transport)) = (is_plain, &mut peer.transport) else {
            return None;
        };
        let tag = Kind::Eager.tag(envelope.dtype, [tag, 0]);
        if is_send {
            transport.send_frame(tag, span)?;
            peer.eager_bytes += footprint(span.len()) as u64;
        } else {
            transport.receive_frame(tag, span, if may_spin { SPINS } else { 0 })?;
            if envelope.dtype == DType::Bool {
                span.make_bools_valid();
            }
        }
        self.last_id += 1;
        group.flight_recorder.note_brief(envelope.subject(self.last_id, span.len()));
        Some(())
    }
}
