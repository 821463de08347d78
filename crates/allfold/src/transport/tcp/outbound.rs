//! Writing to a wire.

use super::channel::{Channel, ChannelId, Header, cost};
use super::direction::HANDOVER_BYTES;
use super::socket::{Strand, Timing};
use super::{MAX_STRANDS, State};
use crate::memory::{BadRange, Span};
use crate::transport::shm::ring::Frame;

/// Frames of half this size move a tenth less over a fast link.
pub(crate) const MAX_BODY_BYTES: usize = 512 << 10;

/// A body up to this size never waits for the socket.
const SHORT_BYTES: usize = 16 << 10;

/// After long frames of this many bytes in a row have each found a backlog, one connection may be
/// the limit.
const LONG_BACKLOG: usize = 4 << 20;

impl State {
    pub(super) fn flush(&mut self) {
        if self.failure.is_some() {
            return;
        }
        let mut strands = self.strands.iter_mut().flatten();
        match strands.try_fold(false, |any, strand| strand.flush().map(|cleared| any | cleared)) {
            Ok(has_cleared) => self.changes += u64::from(has_cleared),
            Err(cause) => self.note_broken(&cause),
        }
    }

    pub(super) fn release(&mut self) {
        self.strands.iter_mut().flatten().for_each(Strand::release);
        self.flush();
    }

    pub(super) fn write(
        &mut self,
        id: ChannelId,
        mut frame: Frame,
        body: Span<'_>,
        may_hold: bool,
    ) -> Result<bool, BadRange> {
        if body.len() > MAX_BODY_BYTES {
            return Err(BadRange);
        }
        frame.body_bytes = body.len() as u32;
        self.wanted = self.wanted.max(1);
        let has_credit = self.stash_until(id, |channel| channel.has_credit(&frame));
        let strand = self.writing;
        let timing = match body.len() {
            ..=SHORT_BYTES if may_hold => Timing::Held,
            ..=SHORT_BYTES => Timing::Now,
            _ => Timing::NowOrNot,
        };
        let end = if has_credit { self.write_header(id, Some(frame), body, timing) } else { None };
        let channel = self.channel(id);
        (channel.awaits.credit, channel.awaits.room) = (!has_credit, has_credit && end.is_none());
        let Some(end) = end else { return Ok(false) };
        channel.written_bytes += cost(&frame);
        channel.frames[0] += 1;
        channel.ends.resize(channel.ends.len().max(strand + 1), 0);
        channel.ends[strand] = end;
        Ok(true)
    }

    /// Tells the other end of the channel's counts, if they are due.
    pub(super) fn report_if(&mut self, id: ChannelId, is_due: impl Fn(&Channel) -> bool) {
        if is_due(self.channel(id)) {
            self.write_header(id, None, Span::EMPTY, Timing::Now);
        }
    }

    /// Sends the receipts of all channels, and the credit that had no strand to go on.
    pub(super) fn report_all_due(&mut self) {
        let is_due = |channel: &Channel| channel.owes_much() || channel.owes_receipts();
        let owing = self.channels.iter().filter(|(_, channel)| is_due(channel));
        for id in owing.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.write_header(id, None, Span::EMPTY, Timing::Now);
        }
    }

    /// Returns where the frame ends on its strand, if it was taken.
    fn write_header(
        &mut self,
        id: ChannelId,
        frame: Option<Frame>,
        body: Span<'_>,
        timing: Timing,
    ) -> Option<u64> {
        let is_long = body.len() > SHORT_BYTES;
        let (next, hands_over) = match timing {
            // It is to share a packet with the next frame.
            Timing::Held => (self.writing, false),
            _ => self.choose_next(is_long, frame.is_some() && body.len() <= HANDOVER_BYTES),
        };
        let header = Header {
            channel: id,
            counts: self.channel(id).own,
            next_strand: next as u16,
            hands_over: hands_over.into(),
            has_frame: u32::from(frame.is_some()),
            frame: frame.unwrap_or_default(),
        };
        let strand =
            self.strands.get_mut(self.writing)?.as_mut().filter(|_| self.failure.is_none())?;
        let is_backed_up = is_long && self.pending < LONG_BACKLOG && strand.unsent() > 0;
        let outcome = strand.write(bytemuck::bytes_of(&header), body, timing);
        let end = strand.position;
        if !outcome.inspect_err(|cause| self.note_broken(cause)).ok()? {
            return None;
        }
        if is_long && self.pending < LONG_BACKLOG {
            self.pending = if is_backed_up { self.pending + body.len() } else { 0 };
            if self.pending >= LONG_BACKLOG {
                self.wanted = MAX_STRANDS;
            }
        }
        self.channel(id).reported = header.counts;
        self.note_written(next, hands_over);
        Some(end)
    }

    pub(super) fn is_sent(&mut self, id: ChannelId) -> bool {
        let channel = self.channels.entry(id).or_default();
        let has_left = |(strand, &end): (&Option<Strand>, &u64)| {
            strand.as_ref().filter(|_| end > 0).is_none_or(|strand| {
                let unsent = strand.unwritten() + strand.unsent();
                strand.position.saturating_sub(unsent as u64) >= end
            })
        };
        let is_sent = self.strands.iter().zip(&channel.ends).all(has_left);
        channel.awaits.departure = !is_sent;
        if is_sent {
            channel.ends.clear();
        }
        is_sent
    }
}
