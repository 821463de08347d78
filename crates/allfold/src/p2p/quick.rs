//! A short cut for a small blocking send or receive on one host, while no other is under way.
//!
//! It moves one eager frame, as a pass would. If it meets anything else, it has changed nothing.

use allfold_kernels::DType;

use super::Table;
use super::transfer::{Direction, EAGER, Envelope};
use crate::collective::shm::quick::SPINS;
use crate::group::GroupState;
use crate::memory::Span;
use crate::transport::{Channel, Pipe};

impl Table {
    /// Returns the peer, or `None` if it gave up.
    #[inline]
    pub(super) fn move_at_once(
        &mut self,
        group: &GroupState,
        envelope: Envelope,
        span: Span<'_>,
    ) -> Option<usize> {
        let peer = envelope.peer?;
        let outlet = &mut self.outlets[peer];
        let (local_rank, id) = (outlet.pipe.local_rank()?, self.next_id + 1);
        let is_plain = self.transfers.is_empty()
            && !group.is_alarmed()
            && !group.flight_recorder.is_detailed();
        let frame = outlet.eager_frame(group, envelope, id, span.len()).filter(|_| is_plain)?;
        match envelope.direction {
            Direction::Send => {
                let has_budget = outlet.has_budget_for(group, &frame);
                (has_budget && outlet.pipe.write(&group.mailboxes, frame, span).ok()?)
                    .then_some(())?;
                outlet.eager_bytes += frame.footprint() as u64;
            }
            Direction::Recv if self.inlets[peer].early.is_empty() => {
                let Pipe::Near(rings) = &mut outlet.pipe else { return None };
                let ring = rings.incoming(&group.mailboxes);
                let mut spins = if group.is_crowded { 0 } else { SPINS };
                let found = loop {
                    if let Some(found) = rings.reader.peek(ring).ok()? {
                        break found;
                    }
                    spins = spins.checked_sub(1)?;
                    std::hint::spin_loop();
                };
                let is_ours = (found.kind, found.dtype, found.body_bytes)
                    == (EAGER, frame.dtype, frame.body_bytes)
                    && found.words[..2] == frame.words[..2];
                is_ours.then(|| rings.reader.take(ring, &found, span))?.ok()?;
                outlet.pipe.add_receipt(&group.mailboxes, frame.footprint() as u64);
                if envelope.dtype == DType::Bool {
                    span.make_bools_valid();
                }
            }
            Direction::Recv => return None,
        }
        self.next_id = id;
        group.flight_recorder.note_brief(envelope.subject(id, span.len()));
        group.ring(Channel::Transfers, [local_rank]);
        if envelope.direction == Direction::Send {
            outlet.pipe.expect_another(&group.mailboxes, &frame);
        }
        Some(peer)
    }
}
