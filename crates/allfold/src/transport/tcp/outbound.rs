//! Writes frames, and reports of credit and receipts, to a data connection.

use super::channel::{ChannelId, ChannelState, Header, cost};
use super::direction::HANDOVER_BYTES;
use super::socket::{DataSocket, Timing};
use super::state::{MAX_SOCKETS, State};
use crate::memory::{BadRange, Span};
use crate::transport::framing::Frame;

/// The longest body of a frame. Frames of half this size move a tenth less over a fast link, and
/// frames of 1 MiB are no faster.
pub(crate) const MAX_BODY_BYTES: usize = 512 << 10;

/// A body up to this size is accepted even if the socket is full, and is then copied.
const SHORT_BYTES: usize = 16 << 10;

/// Once consecutive long frames with this many bytes in total have each found unsent data ahead of
/// them, one socket may be the bottleneck, so the connection asks for more.
const LONG_BACKLOG: usize = 4 << 20;

impl State {
    pub(super) fn flush(&mut self) {
        if self.failure.is_some() {
            return;
        }
        let mut sockets = self.sockets.iter_mut().flatten();
        match sockets.try_fold(false, |any, socket| socket.flush().map(|cleared| any | cleared)) {
            Ok(has_cleared) => self.changes += u64::from(has_cleared),
            Err(cause) => self.note_broken(&cause),
        }
    }

    pub(super) fn uncork(&mut self) {
        self.sockets.iter_mut().flatten().for_each(DataSocket::uncork);
        self.flush();
    }

    pub(super) fn write(
        &mut self,
        id: ChannelId,
        mut frame: Frame,
        body: Span<'_>,
        may_cork: bool,
    ) -> Result<bool, BadRange> {
        if body.len() > MAX_BODY_BYTES {
            return Err(BadRange);
        }
        frame.body_bytes = body.len() as u32;
        self.wanted = self.wanted.max(1);
        let has_credit = self.stash_until(id, |channel| channel.has_credit(&frame));
        let socket = self.writing;
        let timing = match body.len() {
            ..=SHORT_BYTES if may_cork => Timing::Corked,
            ..=SHORT_BYTES => Timing::Now,
            _ => Timing::NowOrRefuse,
        };
        let end = if has_credit { self.write_header(id, Some(frame), body, timing) } else { None };
        let channel = self.channel(id);
        (channel.awaits.credit, channel.awaits.room) = (!has_credit, has_credit && end.is_none());
        let Some(end) = end else { return Ok(false) };
        channel.written_bytes += cost(&frame);
        channel.frames[0] += 1;
        channel.ends.resize(channel.ends.len().max(socket + 1), 0);
        channel.ends[socket] = end;
        Ok(true)
    }

    /// Tells the other end of the channel's counts, if they are due.
    pub(super) fn report_if(&mut self, id: ChannelId, is_due: impl Fn(&ChannelState) -> bool) {
        if is_due(self.channel(id)) {
            self.write_header(id, None, Span::EMPTY, Timing::Now);
        }
    }

    /// Sends the receipts of all channels, and any credit that fell due while there was no socket
    /// to send it on.
    pub(super) fn send_due_reports(&mut self) {
        let is_due =
            |channel: &ChannelState| channel.is_report_due() || channel.has_unreported_receipts();
        let due = self.channels.iter().filter(|(_, channel)| is_due(channel));
        for id in due.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.write_header(id, None, Span::EMPTY, Timing::Now);
        }
    }

    /// Writes a header and its body. Returns the position on the socket at which they end, or
    /// `None` if they were not accepted.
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
            Timing::Corked => (self.writing, false),
            _ => self.choose_next(is_long, frame.is_some() && body.len() <= HANDOVER_BYTES),
        };
        let header = Header {
            channel: id,
            counts: self.channel(id).own,
            next_socket: next as u16,
            hands_over: hands_over.into(),
            has_frame: u32::from(frame.is_some()),
            frame: frame.unwrap_or_default(),
        };
        let socket =
            self.sockets.get_mut(self.writing)?.as_mut().filter(|_| self.failure.is_none())?;
        let is_backed_up = is_long && self.backlog_bytes < LONG_BACKLOG && socket.unsent() > 0;
        let outcome = socket.write(bytemuck::bytes_of(&header), body, timing);
        let end = socket.position;
        if !outcome.inspect_err(|cause| self.note_broken(cause)).ok()? {
            return None;
        }
        if is_long && self.backlog_bytes < LONG_BACKLOG {
            self.backlog_bytes = if is_backed_up { self.backlog_bytes + body.len() } else { 0 };
            if self.backlog_bytes >= LONG_BACKLOG {
                self.wanted = MAX_SOCKETS;
            }
        }
        self.channel(id).reported = header.counts;
        self.note_written(next, hands_over);
        Some(end)
    }

    pub(super) fn is_sent(&mut self, id: ChannelId) -> bool {
        let channel = self.channels.entry(id).or_default();
        let has_left = |(socket, &end): (&Option<DataSocket>, &u64)| {
            socket.as_ref().filter(|_| end > 0).is_none_or(|socket| {
                let unsent = socket.unwritten() + socket.unsent();
                socket.position.saturating_sub(unsent as u64) >= end
            })
        };
        let is_sent = self.sockets.iter().zip(&channel.ends).all(has_left);
        channel.awaits.transmission = !is_sent;
        if is_sent {
            channel.ends.clear();
        }
        is_sent
    }
}
