//! A short cut for a small blocking send or receive on one host, while no other is under way.
//!
//! It moves one eager frame, as a pass would. If it meets anything else, it has changed nothing.

use super::Table;
use super::transfer::{Direction, EAGER, Envelope};
use crate::buffer::Span;
use crate::element::DType;
use crate::engine::near::quick::SPINS;
use crate::engine::team::Team;
use crate::link::{Channel, Pipe};

impl Table {
    /// Returns the peer, or `None` if it gave up.
    #[inline]
    pub(super) fn move_at_once(
        &mut self,
        team: &Team,
        envelope: Envelope,
        span: Span<'_>,
    ) -> Option<usize> {
        let peer = envelope.peer?;
        let outlet = &mut self.outlets[peer];
        let (seat, id) = (outlet.pipe.seat()?, self.next_id + 1);
        let is_plain =
            self.transfers.is_empty() && !team.is_alarmed() && !team.logbook.is_detailed();
        let frame = outlet.eager_frame(team, envelope, id, span.len()).filter(|_| is_plain)?;
        match envelope.direction {
            Direction::Send => {
                let has_budget = outlet.has_budget_for(team, &frame);
                (has_budget && outlet.pipe.write(&team.mailboxes, frame, span).ok()?)
                    .then_some(())?;
                outlet.eager_bytes += frame.footprint() as u64;
            }
            Direction::Recv if self.inlets[peer].early.is_empty() => {
                let Pipe::Near(rings) = &mut outlet.pipe else { return None };
                let ring = rings.incoming(&team.mailboxes);
                let mut spins = if team.is_crowded { 0 } else { SPINS };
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
                outlet.pipe.add_receipt(&team.mailboxes, frame.footprint() as u64);
                if envelope.dtype == DType::Bool {
                    span.make_bools_valid();
                }
            }
            Direction::Recv => return None,
        }
        self.next_id = id;
        team.logbook.note_brief(envelope.subject(id, span.len()));
        team.ring(Channel::Transfers, [seat]);
        if envelope.direction == Direction::Send {
            outlet.pipe.expect_another(&team.mailboxes, &frame);
        }
        Some(peer)
    }
}
