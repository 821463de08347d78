//! Wires over loopback: whole frames in any order of use, and damaged ones.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allfold_proto::membership::{Epoch, MemberId};
use fastrand::Rng;
use rustix::net::{Shutdown, shutdown, sockopt};

use super::channel::{Header, WINDOW_BYTES};
use super::{ChannelId, DataConnection, MAX_BODY_BYTES, MAX_STRANDS, Reactor};
use crate::memory::Span;
use crate::net::AuthStream;
use crate::net::tests::{fuzz, mutate, pair, until};
use crate::sys::wake::Doorbell;
use crate::transport::Frame;

type Message = ([u64; 3], Vec<u8>);

/// With the connections that it has dialled, and those that it has accepted.
fn wire(dialled: Vec<AuthStream>, accepted: Vec<AuthStream>) -> Arc<DataConnection> {
    let reactor = Reactor::new(Arc::new(Doorbell::new().unwrap()), 1, Duration::MAX).unwrap();
    let wire = DataConnection::new(MemberId(1), reactor);
    for auth_stream in dialled.iter().chain(&accepted) {
        // Or a long run would use up the ports.
        sockopt::set_socket_linger(auth_stream, Some(Duration::ZERO)).unwrap();
    }
    (0..).step_by(2).zip(dialled).for_each(|(index, it)| wire.install(index, it).unwrap());
    (0..).step_by(2).zip(accepted).for_each(|(index, it)| wire.add_accepted(index, it).unwrap());
    wire
}

/// Both ends of a wire with this many strands in each direction.
fn ends(strands: usize, uses_tls: bool) -> [Arc<DataConnection>; 2] {
    let connect = || -> (Vec<_>, Vec<_>) { (0..strands).map(|_| pair(uses_tls).into()).unzip() };
    let (forth, back) = (connect(), connect());
    [wire(forth.0, back.1), wire(back.0, forth.1)]
}

fn channel(track: usize) -> ChannelId {
    ChannelId::new(Epoch(4), track)
}

fn message(random: &mut Rng, most: usize) -> Message {
    let mut body = vec![0; random.usize(..=most) >> random.u32(..12)];
    random.fill(&mut body);
    ([0; 3].map(|_| random.u64(..)), body)
}

/// One channel's reader, which keeps the place of a body until all of it has come.
#[derive(Default)]
struct Reader {
    body: Vec<u8>,
    received: Vec<Message>,
}

impl Reader {
    /// Returns whether it got a whole frame.
    fn read(&mut self, wire: &DataConnection, id: ChannelId) -> bool {
        let Some(frame) = wire.peek(id) else { return false };
        self.body.resize(frame.body_bytes as usize, 0);
        let is_whole = wire.read_body(id, Span::of_mut(&mut self.body)).unwrap();
        self.received.extend(is_whole.then(|| (frame.words, std::mem::take(&mut self.body))));
        is_whole
    }
}

/// The first channel's reader waits until the others are through, and its writer runs out of credit.
#[test]
fn channels_keep_their_order_and_do_not_wait_for_each_other() {
    for (seed, (strands, uses_tls)) in (0..).zip([(1, false), (3, false), (1, true), (2, true)]) {
        let random = &mut Rng::with_seed(seed);
        let [near, far] = ends(strands, uses_tls);
        let sent =
            [0; 3].map(|_| (0..200).map(|_| message(random, MAX_BODY_BYTES)).collect::<Vec<_>>());
        assert!(sent[0].iter().map(|message| message.1.len() as u64).sum::<u64>() > WINDOW_BYTES);
        let mut unsent = sent.each_ref().map(VecDeque::from_iter);
        let mut readers = [0; 3].map(|_| Reader::default());
        until(|| {
            let (track, is_done) =
                (random.usize(..3), |track: usize| readers[track].received.len() == 200);
            let (may_read, are_all_done) =
                (track > 0 || is_done(1) && is_done(2), (0..3).all(is_done));
            if random.bool() {
                near.flush(channel(track));
            }
            if let Some((words, body)) = unsent[track].front() {
                let frame = Frame { words: *words, ..Frame::default() };
                let write =
                    if random.bool() { DataConnection::write } else { DataConnection::hold };
                write(&near, channel(track), frame, Span::of(body))
                    .unwrap()
                    .then(|| unsent[track].pop_front());
            }
            if may_read && random.bool() {
                readers[track].read(&far, channel(track));
            }
            are_all_done.then_some(())
        });
        assert!(
            readers.map(|reader| reader.received) == sent,
            "{strands} strands, TLS: {uses_tls}"
        );
    }
}

/// The ends write and read in any order. A strand never has two writers, and an end that may write
/// on one has read all that came on it, so it could exit without a reset.
#[test]
fn strands_change_direction_and_stay_half_duplex() {
    for (seed, (strands, uses_tls)) in (0..).zip([(2, false), (4, false), (2, true)]) {
        let (random, wires) = (&mut Rng::with_seed(seed), ends(strands, uses_tls));
        let sent = [0; 2].map(|_| (0..300).map(|_| message(random, 200_000)).collect::<Vec<_>>());
        let mut unsent = sent.each_ref().map(VecDeque::from_iter);
        let (mut readers, mut has_reversed) = ([0; 2].map(|_| Reader::default()), false);
        until(|| {
            let end = random.usize(..2);
            if let Some((words, body)) = unsent[end].front().filter(|_| random.bool()) {
                let frame = Frame { words: *words, ..Frame::default() };
                let is_taken = wires[end].write(channel(0), frame, Span::of(body)).unwrap();
                is_taken.then(|| unsent[end].pop_front());
            } else {
                readers[1 - end].read(&wires[end], channel(0));
            }
            let (here, there) = (wires[end].state.lock(), wires[1 - end].state.lock());
            for (index, strand) in here.strands.iter().flatten().enumerate() {
                if strand.may_write {
                    assert!(!there.strands[index ^ 1].as_ref().unwrap().may_write);
                    assert!(strand.unread().is_empty());
                    has_reversed |= index % 2 == 1;
                }
            }
            readers.iter().all(|reader| reader.received.len() == 300).then_some(())
        });
        assert!(has_reversed && readers.map(|reader| reader.received) == sent);
    }
}

#[test]
fn credit_that_was_due_before_the_strand_back_existed_is_sent() {
    let ([dialled, accepted], [dialled_back, accepted_back]) = (pair(false), pair(false));
    let writer = wire(vec![dialled], vec![accepted_back]);
    let (receiver, mut reader) = (wire(Vec::new(), vec![accepted]), Reader::default());
    let body = vec![7u8; MAX_BODY_BYTES];
    let write = || writer.write(channel(0), Frame::default(), Span::of(&body)).unwrap();
    let window = WINDOW_BYTES as usize / MAX_BODY_BYTES - 1;
    until(|| {
        write();
        reader.read(&receiver, channel(0));
        (reader.received.len() == window).then_some(())
    });
    assert!(!write());
    receiver.install(0, dialled_back).unwrap();
    until(|| write().then_some(()));
}

/// What a plain reading of the bytes gives the first two channels, and whether it ends at a frame
/// that names a strand which may yet be connected.
fn read_plainly(mut bytes: &[u8]) -> ([Vec<Message>; 2], bool) {
    let mut messages = [Vec::new(), Vec::new()];
    while let Some((head, rest)) = bytes.split_at_checked(size_of::<Header>()) {
        let header: Header = bytemuck::pod_read_unaligned(head);
        let len = if header.has_frame == 0 { 0 } else { header.frame.body_bytes as usize };
        let is_legal = len <= MAX_BODY_BYTES && (header.next_strand as usize) < MAX_STRANDS;
        let Some((body, rest)) = rest.split_at_checked(len).filter(|_| is_legal) else { break };
        if let Some(track) =
            (0..2).find(|&track| header.has_frame != 0 && header.channel == channel(track))
        {
            messages[track].push((header.frame.words, body.to_vec()));
        }
        if header.next_strand != 0 {
            return (messages, true);
        }
        bytes = rest;
    }
    (messages, false)
}

#[test]
fn fuzz_frames() {
    fuzz("frames", |random| {
        let mut bytes = Vec::new();
        for _ in 0..random.usize(1..6) {
            let (words, body) = message(random, 600);
            let frame = Frame { words, body_bytes: body.len() as u32, ..Frame::default() };
            let header = Header {
                channel: channel(random.usize(..2)),
                has_frame: 1,
                frame,
                ..Header::default()
            };
            bytes.extend(bytemuck::bytes_of(&header).iter().chain(&body));
        }
        let bytes = mutate(random, &bytes);
        let (expected, awaits_strand) = read_plainly(&bytes);
        let [mut peer, auth_stream] = pair(false);
        let (wire, mut readers) =
            (wire(Vec::new(), vec![auth_stream]), [0; 2].map(|_| Reader::default()));
        for piece in bytes.chunks(random.usize(1..300)) {
            assert_eq!(peer.write(piece).unwrap(), piece.len());
            let track = random.usize(..2);
            readers[track].read(&wire, channel(track));
        }
        shutdown(&peer, Shutdown::Write).unwrap();
        until(|| {
            let has_ended = awaits_strand || wire.is_dry();
            (0..2).for_each(|track| while readers[track].read(&wire, channel(track)) {});
            wire.with(channel(0), |state| while state.stash_more() {});
            let has_all =
                (0..2).all(|track| readers[track].received.len() >= expected[track].len());
            (has_ended && has_all).then_some(())
        });
        assert_eq!(readers.map(|reader| reader.received), expected);
    });
}
