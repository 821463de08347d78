//! Reading a wire. Whatever breaks its rules closes it.

use std::io;

use super::channel::{Channel, ChannelId, Header, WINDOW_BYTES, cost};
use super::direction::renumber;
use super::outbound::MAX_BODY_BYTES;
use super::socket::Strand;
use super::{MAX_STRANDS, State};
use crate::memory::{BadRange, Span};
use crate::transport::shm::ring::Frame;

/// Three for each group that uses the wire.
const MAX_CHANNELS: usize = 1 << 16;

/// The frame whose body is next in the socket.
#[derive(Clone, Copy)]
pub(super) struct Arriving {
    channel: ChannelId,
    left: usize,
    next_strand: usize,
    is_handed_over: bool,
}

impl State {
    pub(super) fn peek(&mut self, id: ChannelId) -> Option<Frame> {
        self.read_until(id, |channel| !channel.frames_in.is_empty());
        self.channel(id).frames_in.front().copied()
    }

    /// Reads, into the stashes, until the channel `is_ready`. Returns whether it is.
    pub(super) fn read_until(
        &mut self,
        id: ChannelId,
        is_ready: impl Fn(&Channel) -> bool,
    ) -> bool {
        let is_ready = self.stash_until(id, is_ready);
        self.channel(id).awaits.input = !is_ready;
        is_ready
    }

    pub(super) fn stash_until(
        &mut self,
        id: ChannelId,
        is_ready: impl Fn(&Channel) -> bool,
    ) -> bool {
        while !is_ready(self.channel(id)) {
            if !self.stash_more() {
                return false;
            }
        }
        true
    }

    /// Returns whether there was any more.
    pub(super) fn stash_more(&mut self) -> bool {
        let outcome = match self.arriving {
            _ if self.is_closed => Ok(false),
            Some(arriving) => self.stash_body(arriving),
            None => self.read_header(),
        };
        self.settle_read(outcome) == Some(true)
    }

    fn settle_read<T>(&mut self, outcome: io::Result<T>) -> Option<T> {
        if let Err(cause) = &outcome {
            self.is_closed = true;
            self.note_broken(cause);
        }
        outcome.ok()
    }

    pub(super) fn strand_in(&mut self) -> Option<&mut Strand> {
        self.strands.get_mut(self.reading)?.as_mut()
    }

    /// Returns whether any bytes came.
    fn read_header(&mut self) -> io::Result<bool> {
        let Some(strand) = self.strand_in() else { return Ok(false) };
        if strand.unread().len() < size_of::<Header>() {
            return strand.read_ahead();
        }
        let header: Header = bytemuck::pod_read_unaligned(strand.take(size_of::<Header>()));
        let (id, frame, has_frame) = (header.channel, header.frame, header.has_frame != 0);
        let arriving = Arriving {
            channel: id,
            left: if has_frame { frame.body_bytes as usize } else { 0 },
            next_strand: renumber(header.next_strand.into()),
            is_handed_over: header.hands_over != 0,
        };
        let invalid = |what| Err(io::Error::new(io::ErrorKind::InvalidData, what));
        if arriving.left > MAX_BODY_BYTES || arriving.next_strand >= MAX_STRANDS {
            return invalid("a frame's header is damaged");
        }
        // Counts alone are about frames that we wrote, so without a channel their group has ended.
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
        self.pass_over(arriving, 0);
        Ok(true)
    }

    fn pass_over(&mut self, arriving: Arriving, bytes: usize) {
        self.changes += 1;
        self.arriving = Some(Arriving { left: arriving.left - bytes, ..arriving });
        if arriving.left == bytes {
            self.arriving = None;
            self.note_read(arriving.next_strand, arriving.is_handed_over);
        }
    }

    fn stash_body(&mut self, arriving: Arriving) -> io::Result<bool> {
        let Some(Some(strand)) = self.strands.get_mut(self.reading) else { return Ok(false) };
        if strand.unread().is_empty() {
            return strand.read_ahead();
        }
        let bytes = strand.take(arriving.left);
        let len = bytes.len();
        self.channels.entry(arriving.channel).or_default().stash.extend(bytes);
        self.pass_over(arriving, len);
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
            let outcome = self.strand_in().ok_or(BadRange)?.read_into(rest);
            let Some(len @ 1..) = self.settle_read(outcome) else { break };
            self.pass_over(arriving, len);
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
        self.report_if(id, Channel::owes_much);
        Ok(true)
    }
}
