//! A short cut for a small blocking send or receive on one host, while no other is under way.
//!
//! It moves one eager frame, exactly as a pass over the table would. In any other case it gives up
//! with nothing changed, and the call takes the usual path.

use allfold_kernels::DType;

use super::envelope::{Direction, Envelope};
use super::frames::EAGER;
use super::table::TransferTable;
use crate::group::GroupState;
use crate::group::polling::SPINS;
use crate::memory::Span;
use crate::transport::{Pipe, TrafficClass};

impl TransferTable {
    /// Returns the peer, or `None` if it gave up.
    #[inline]
    pub fn try_quick(
        &mut self,
        group: &GroupState,
        envelope: Envelope,
        span: Span<'_>,
    ) -> Option<usize> {
        let peer = envelope.peer?;
        let peer_state = &mut self.peer_states[peer];
        let (local_rank, id) = (peer_state.pipe.local_rank()?, self.next_id + 1);
        let is_plain = self.transfers.is_empty()
            && !group.has_absent_member()
            && !group.flight_recorder.is_detailed();
        let frame = peer_state.eager_frame(group, envelope, id, span.len()).filter(|_| is_plain)?;
        match envelope.direction {
            Direction::Send => {
                let has_budget = peer_state.has_budget_for(group, &frame);
                (has_budget && peer_state.pipe.write(&group.mailboxes, frame, span).ok()?)
                    .then_some(())?;
                peer_state.eager_bytes += frame.footprint() as u64;
            }
            Direction::Recv if self.unexpected[peer].frames.is_empty() => {
                let Pipe::Local(rings) = &mut peer_state.pipe else { return None };
                let ring = rings.incoming(&group.mailboxes);
                let mut spins = if group.is_oversubscribed { 0 } else { SPINS };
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
                peer_state.pipe.add_receipt(&group.mailboxes, frame.footprint() as u64);
                if envelope.dtype == DType::Bool {
                    span.make_bools_valid();
                }
            }
            Direction::Recv => return None,
        }
        self.next_id = id;
        group.flight_recorder.note_brief(envelope.subject(id, span.len()));
        group.notify(TrafficClass::Transfers, [local_rank]);
        if envelope.direction == Direction::Send {
            peer_state.pipe.expect_another(&group.mailboxes, &frame);
        }
        Some(peer)
    }
}
