//! Reads frames from a data connection. Input that breaks the protocol closes the connection.

use std::io;

use super::channel::{ChannelId, ChannelState, Header, WINDOW_BYTES, cost};
use super::direction::renumber;
use super::outbound::MAX_BODY_BYTES;
use super::socket::DataSocket;
use super::state::{Arriving, MAX_SOCKETS, State};
use crate::memory::{BadRange, Span};
use crate::transport::framing::Frame;

/// Each group that uses the connection has up to three channels.
const MAX_CHANNELS: usize = 1 << 16;

impl State {
    pub(super) fn peek(&mut self, id: ChannelId) -> Option<Frame> {
        self.read_until(id, |channel| !channel.frames_in.is_empty());
        self.channel(id).frames_in.front().copied()
    }

    /// Reads into the stashes until the channel `is_ready` or the input runs out. Returns whether
    /// the channel is ready, and records that it awaits input if not.
    pub(super) fn read_until(
        &mut self,
        id: ChannelId,
        is_ready: impl Fn(&ChannelState) -> bool,
    ) -> bool {
        let is_ready = self.stash_until(id, is_ready);
        self.channel(id).awaits.input = !is_ready;
        is_ready
    }

    pub(super) fn stash_until(
        &mut self,
        id: ChannelId,
        is_ready: impl Fn(&ChannelState) -> bool,
    ) -> bool {
        while !is_ready(self.channel(id)) {
            if !self.stash_more() {
                return false;
            }
        }
        true
    }

    /// Reads the next header, or more of a body into its stash. Returns whether there was input.
    pub(super) fn stash_more(&mut self) -> bool {
        let outcome = match self.arriving {
            _ if self.is_closed => Ok(false),
            Some(arriving) => self.stash_body(arriving),
            None => self.read_header(),
        };
        self.check_read(outcome) == Some(true)
    }

    fn check_read<T>(&mut self, outcome: io::Result<T>) -> Option<T> {
        if let Err(cause) = &outcome {
            self.is_closed = true;
            self.note_broken(cause);
        }
        outcome.ok()
    }

    pub(super) fn socket_in(&mut self) -> Option<&mut DataSocket> {
        self.sockets.get_mut(self.reading)?.as_mut()
    }

    /// Returns whether any bytes came.
    fn read_header(&mut self) -> io::Result<bool> {
        let Some(socket) = self.socket_in() else { return Ok(false) };
        if socket.unread().len() < size_of::<Header>() {
            return socket.read_ahead();
        }
        let header: Header = bytemuck::pod_read_unaligned(socket.take(size_of::<Header>()));
        let (id, frame, has_frame) = (header.channel, header.frame, header.has_frame != 0);
        let arriving = Arriving {
            channel: id,
            left: if has_frame { frame.body_bytes as usize } else { 0 },
            next_socket: renumber(header.next_socket.into()),
            is_handed_over: header.hands_over != 0,
        };
        let invalid = |what| Err(io::Error::new(io::ErrorKind::InvalidData, what));
        if arriving.left > MAX_BODY_BYTES || arriving.next_socket >= MAX_SOCKETS {
            return invalid("a frame's header is damaged");
        }
        // A header without a frame only reports on frames that we wrote. So if its channel is
        // unknown, its group has ended.
        if has_frame || self.channels.contains_key(&id) {
            if self.channels.len() >= MAX_CHANNELS {
                return invalid("it carries too many groups");
            }
            let channel = self.channel(id);
            channel.arrived_bytes += if has_frame { cost(&frame) } else { 0 };
            if channel.arrived_bytes - channel.own.taken_bytes > WINDOW_BYTES {
                return invalid("more bytes came than there was credit for");
            }
            channel.theirs = header.counts;
            channel.frames_in.extend(has_frame.then_some(frame));
        }
        self.consume_body(arriving, 0);
        Ok(true)
    }

    fn consume_body(&mut self, arriving: Arriving, bytes: usize) {
        self.changes += 1;
        self.arriving = Some(Arriving { left: arriving.left - bytes, ..arriving });
        if arriving.left == bytes {
            self.arriving = None;
            self.note_read(arriving.next_socket, arriving.is_handed_over);
        }
    }

    fn stash_body(&mut self, arriving: Arriving) -> io::Result<bool> {
        let Some(Some(socket)) = self.sockets.get_mut(self.reading) else { return Ok(false) };
        if socket.unread().is_empty() {
            return socket.read_ahead();
        }
        let bytes = socket.take(arriving.left);
        let len = bytes.len();
        self.channels.entry(arriving.channel).or_default().stash.extend(bytes);
        self.consume_body(arriving, len);
        Ok(true)
    }

    pub(super) fn read_body(&mut self, id: ChannelId, to: Span<'_>) -> Result<bool, BadRange> {
        let channel = self.channel(id);
        let frame = *channel.frames_in.front().ok_or(BadRange)?;
        if frame.body_bytes as usize != to.len() {
            return Err(BadRange);
        }
        let mut done = channel.body_read;
        while done < to.len() && !channel.stash.is_empty() {
            let stashed = channel.stash.as_slices().0;
            let len = stashed.len().min(to.len() - done);
            Span::of(&stashed[..len]).copy_to(to.part(done, len)?)?;
            channel.stash.drain(..len);
            done += len;
        }
        // Whatever is missing is next in the socket.
        while let Some(arriving) = self.arriving.filter(|_| done < to.len() && !self.is_closed) {
            let rest = to.part(done, arriving.left)?;
            let outcome = self.socket_in().ok_or(BadRange)?.read_into(rest);
            let Some(len @ 1..) = self.check_read(outcome) else { break };
            self.consume_body(arriving, len);
            done += len;
        }

        let channel = self.channel(id);
        (channel.body_read, channel.awaits.input) = (done, done < to.len());
        if done < to.len() {
            return Ok(false);
        }
        channel.frames_in.pop_front();
        channel.body_read = 0;
        channel.frames[1] += 1;
        channel.own.taken_bytes += cost(&frame);
        self.report_if(id, ChannelState::is_report_due);
        Ok(true)
    }
}
