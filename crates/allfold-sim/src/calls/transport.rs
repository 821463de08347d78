//! A simulated [`Transport`]. Each direction is bounded, in order, and late by whatever the seed
//! says.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use allfold::simulation::{BadRange, Operation, Polled, Span, StagingLease, Transport, Waker};
use fastrand::Rng;

use crate::event_queue::EventQueue;
use crate::seeds::any_magnitude;

/// The capacity and delay of all links.
#[derive(Clone, Copy, Debug)]
pub(super) struct LinkLimits {
    pub packet_bytes: usize,
    /// How many packets a link holds.
    pub packets: usize,
    pub delay: usize,
    /// Whether a send completes only once its receiver has read it, as a long one on one host does.
    pub awaits_reader: bool,
}

impl LinkLimits {
    pub const ROOMY: Self =
        Self { packet_bytes: 64 << 10, packets: 4, delay: 10, awaits_reader: false };

    pub fn random(rng: &mut Rng, least_packet_bytes: usize) -> Self {
        Self {
            packet_bytes: least_packet_bytes * any_magnitude(rng, 1000),
            packets: if rng.bool() { 1 } else { any_magnitude(rng, 100) },
            delay: any_magnitude(rng, 10_000),
            awaits_reader: rng.bool(),
        }
    }
}

pub(super) enum Event {
    Poll(usize),
    /// A rank's GPU may have finished a batch.
    Device(usize),
    Arrival {
        from: usize,
        to: usize,
    },
    /// The sender learns that a packet has been read.
    Room {
        from: usize,
        to: usize,
    },
}

struct Packet {
    send: Operation,
    at: usize,
    bytes: Vec<u8>,
    arrives: u64,
}

/// One direction between two ranks.
#[derive(Default)]
pub(super) struct Link {
    sends: VecDeque<Operation>,
    /// How much of the first send is in packets. `None` before its first packet.
    sent: Option<usize>,
    packets: VecDeque<Packet>,
    recvs: Vec<Operation>,
    /// The packets that the sender does not yet know to have been read.
    pub unacknowledged: usize,
    /// All the bytes that were put into it.
    pub carried_bytes: usize,
}

impl Link {
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.packets.is_empty() && self.recvs.is_empty()
    }
}

pub(super) struct Network {
    pub event_queue: EventQueue<Event>,
    /// By sender and receiver.
    pub links: BTreeMap<(usize, usize), Link>,
    pub limits: LinkLimits,
    pub rng: Rng,
    /// The rank that is being polled. All ranks share one list of transports, since a list for each
    /// of 4,096 would take gigabytes.
    pub rank: usize,
}

impl Network {
    pub fn later(&mut self, scale: usize, event: Event) {
        let delay = scale * any_magnitude(&mut self.rng, self.limits.delay);
        self.event_queue.add(self.event_queue.now() + delay as u64, event);
    }
}

/// The transport between `peer` and the rank that is being polled.
pub(super) struct SimTransport<'a> {
    pub network: &'a RefCell<Network>,
    pub peer: usize,
}

impl Transport for SimTransport<'_> {
    fn post_send(&mut self, send: Operation) {
        let Network { links, rank, .. } = &mut *self.network.borrow_mut();
        assert_ne!(self.peer, *rank, "a rank sends to itself");
        links.entry((*rank, self.peer)).or_default().sends.push_back(send);
    }

    fn post_recv(&mut self, recv: Operation) {
        let Network { links, rank, .. } = &mut *self.network.borrow_mut();
        links.entry((self.peer, *rank)).or_default().recvs.push(recv);
    }

    fn poll_send<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange> {
        let Network { event_queue, links, limits, rng, rank } = &mut *self.network.borrow_mut();
        let link = links.entry((*rank, self.peer)).or_default();
        let Some(&send) = link.sends.front() else { return Ok(Polled::Blocked) };
        if link.sent == Some(send.bytes) {
            if limits.awaits_reader && link.unacknowledged > 0 {
                return Ok(Polled::Blocked);
            }
            link.sends.pop_front();
            link.sent = None;
            return Ok(Polled::Completed(send.id));
        }
        if link.unacknowledged == limits.packets {
            return Ok(Polled::Blocked);
        }
        let most = rng.usize(limits.packet_bytes.div_ceil(2)..=limits.packet_bytes);
        let at = link.sent.unwrap_or(0);
        let mut bytes = vec![0; most.min(send.bytes - at)];
        buffer(send.id)?.part(at, bytes.len())?.copy_to(Span::of_mut(&mut bytes))?;
        let earliest = link.packets.back().map_or(0, |last| last.arrives);
        let arrives = earliest.max(event_queue.now() + any_magnitude(rng, limits.delay) as u64);
        event_queue.add(arrives, Event::Arrival { from: *rank, to: self.peer });
        link.sent = Some(at + bytes.len());
        link.unacknowledged += 1;
        link.carried_bytes += bytes.len();
        link.packets.push_back(Packet { send, at, bytes, arrives });
        Ok(Polled::Moved)
    }

    fn poll_recv<'a>(
        &mut self,
        buffer: impl FnOnce(u64) -> Result<Span<'a>, BadRange>,
    ) -> Result<Polled, BadRange> {
        let network = &mut *self.network.borrow_mut();
        let (from, to, now) = (self.peer, network.rank, network.event_queue.now());
        let link = network.links.entry((from, to)).or_default();
        let Some(&Packet { send, at, ref bytes, .. }) =
            link.packets.front().filter(|packet| packet.arrives <= now)
        else {
            return Ok(Polled::Blocked);
        };
        let index = link.recvs.iter().position(|recv| recv.tag == send.tag);
        let Some(index) = index.filter(|&index| link.recvs[index].bytes == send.bytes) else {
            return Ok(Polled::Unmatched { tag: send.tag, bytes: send.bytes });
        };
        Span::of(bytes).copy_to(buffer(link.recvs[index].id)?.part(at, bytes.len())?)?;
        let polled = match at + bytes.len() == send.bytes {
            true => Polled::Completed(link.recvs.remove(index).id),
            false => Polled::Moved,
        };
        link.packets.pop_front();
        network.later(1, Event::Room { from, to });
        Ok(polled)
    }

    /// A packet that is in a link always arrives.
    fn is_flushed(&mut self) -> bool {
        true
    }

    /// The event queue wakes a rank.
    fn register_waker(&self, _: &Waker) -> bool {
        false
    }

    fn cancel(&mut self) -> Vec<StagingLease> {
        let Network { links, rank, .. } = &mut *self.network.borrow_mut();
        links.entry((*rank, self.peer)).and_modify(|link| link.sends.clear());
        links.entry((self.peer, *rank)).and_modify(|link| link.recvs.clear());
        Vec::new()
    }
}
