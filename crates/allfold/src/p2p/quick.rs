//! Short cuts for a small send, a small receive or a probe on one host, while no other is under way.
//!
//! Each moves one eager message, exactly as a pass over the table would. In any other case it gives up
//! with nothing changed, and the call takes the usual path.

use allfold_kernels::DType;

use super::envelope::{Direction, Envelope, Selector};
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
        if let Selector::Claimed(arrival) = envelope.tag {
            return self.copy_claimed(group, (envelope, arrival), span);
        }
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

    /// The short cut for a blocking probe. It may have read messages into the unexpected queue when
    /// it gives up.
    pub fn try_quick_probe(&mut self, group: &GroupState, probe: Envelope) -> Option<Status> {
        let is_plain = self.transfers.is_empty()
            && group.multi_host.is_none()
            && !group.has_absent_member()
            && !group.flight_recorder.is_detailed();
        let ranks = is_plain.then(|| probe.peer.map_or(0..group.size(), |rank| rank..rank + 1))?;
        let rounds =
            if group.is_oversubscribed { 1 } else { (SPINS as usize).div_ceil(ranks.len()) };
        for _ in 0..rounds {
            ranks.clone().for_each(|rank| _ = self.read_uninvolved(group, rank));
            if let Some((rank, message)) = self.matching.find_message(probe) {
                let (peer, tag) = (Some(rank), Selector::Tag(message.tag));
                self.end_quickly(group, Envelope { peer, tag, ..probe }, Span::EMPTY);
                return Some(Status::of(rank, message));
            }
            std::hint::spin_loop();
        }
        None
    }

    /// Receives an eager message that a matched probe has set aside. Its bytes are here already.
    fn copy_claimed(
        &mut self,
        group: &GroupState,
        (envelope, arrival): (Envelope, u64),
        span: Span<'_>,
    ) -> Option<Status> {
        let (rank, fits) = (envelope.peer?, (Kind::Eager, envelope.dtype, span.len() as u64));
        let message = self.matching.claimed(rank, arrival)?;
        if (message.kind, message.dtype, message.bytes) != fits
            || group.flight_recorder.is_detailed()
        {
            return None;
        }
        let peer = &mut self.peers[rank];
        peer.stored.take(message.number, span).ok()?;
        peer.transport.add_receipt(footprint(span.len()) as u64);
        self.matching.unclaim(rank, arrival);
        self.end_quickly(group, Envelope { tag: Selector::Tag(message.tag), ..envelope }, span);
        Some(Status::of(rank, message))
    }

    #[inline(always)]
    fn end_quickly(&mut self, group: &GroupState, envelope: Envelope, span: Span<'_>) {
        if envelope.dtype == DType::Bool && envelope.direction == Direction::Recv {
            span.make_bools_valid();
        }
        self.last_id += 1;
        group.flight_recorder.note_brief(envelope.subject(self.last_id, span.len()));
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
        }
        self.end_quickly(group, envelope, span);
        Some(())
    }
}
