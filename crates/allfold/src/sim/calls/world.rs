//! Every rank's `Interpreter`, run through a series of calls on the same pipes.
//!
//! A rank is polled only when its last poll moved, or a pipe that it is blocked on has changed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use allfold_proto::program::{
    Batch, CallsDiffer, Chunk, Compute, Extent, HostMap, Interpreter, PipeDirection, Port,
    Schedule, Slicing,
};
use fastrand::Rng;

use super::device::{DevicePool, Launch};
use super::memory::{BufferLocation, Memory, POISON};
use super::pipe::{Pipe, PipeLimits};
use crate::sim::event_queue::EventQueue;
use crate::sim::seeds::any_magnitude;

/// The staging memory that each rank has by default.
pub(super) const STAGING_BYTES: usize = 8 << 20;

enum Event {
    Poll(usize),
    /// A rank's device may have finished a batch.
    Device(usize),
    Arrival {
        from: usize,
        to: usize,
    },
    Room {
        from: usize,
        to: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// A poll is in the event queue.
    Ready,
    Blocked,
    Finished,
    FoundDifference,
}

pub(super) struct Rank {
    interpreter: Interpreter,
    is_in_call: bool,
    pub state: State,
    to_do: VecDeque<Memory>,
    pub done: Vec<Memory>,
}

struct Network {
    event_queue: EventQueue<Event>,
    /// Each sender's, by receiver.
    pipes: Vec<BTreeMap<usize, Pipe>>,
    map: Arc<HostMap>,
    device_pools: Vec<DevicePool>,
    limits: PipeLimits,
    rng: Rng,
}

pub(super) struct World {
    pub ranks: Vec<Rank>,
    network: Network,
}

impl World {
    /// Runs each rank's `calls` until nothing can move.
    pub fn run(
        map: &Arc<HostMap>,
        slicing: Slicing,
        limits: PipeLimits,
        calls: Vec<VecDeque<Memory>>,
        rng: &mut Rng,
    ) -> Self {
        let rank = |(rank, to_do)| Rank {
            interpreter: Interpreter::new(
                Schedule::new(map.clone(), rank, slicing),
                map.size(),
                slicing.depth,
            ),
            is_in_call: false,
            state: State::Ready,
            to_do,
            done: Vec::new(),
        };
        let pipes = (0..map.size()).map(|_| BTreeMap::new()).collect();
        let (event_queue, device_pools) =
            (EventQueue::new(), vec![DevicePool::default(); map.size()]);
        let network =
            Network { event_queue, pipes, map: map.clone(), device_pools, limits, rng: rng.fork() };
        let mut world = Self { ranks: calls.into_iter().enumerate().map(rank).collect(), network };
        (0..map.size()).for_each(|rank| world.poll_soon(rank));
        while let Some(event) = world.network.event_queue.next() {
            match event {
                Event::Poll(rank) => world.poll(rank),
                Event::Device(rank) if world.ranks[rank].state == State::Blocked => {
                    world.poll_soon(rank)
                }
                Event::Device(_) => {}
                Event::Arrival { from, to } => world.wake(to, (from, PipeDirection::In)),
                Event::Room { from, to } => {
                    world.network.pipe(from, to).unacknowledged -= 1;
                    world.wake(from, (to, PipeDirection::Out));
                }
            }
        }
        world
    }

    pub fn has_empty_pipes(&self) -> bool {
        self.network.pipes.iter().flat_map(BTreeMap::values).all(|pipe| pipe.packets.is_empty())
    }

    /// The bytes that each host has sent to other hosts, and those that it has received from them.
    pub fn bytes_between_hosts(&self) -> [Vec<usize>; 2] {
        let Network { map, pipes, .. } = &self.network;
        let (mut sent, mut received) = (vec![0; map.hosts()], vec![0; map.hosts()]);
        for (from, pipes) in pipes.iter().enumerate() {
            for (&to, pipe) in pipes.iter().filter(|it| map.host_of(*it.0) != map.host_of(from)) {
                sent[map.host_of(from)] += pipe.carried_bytes;
                received[map.host_of(to)] += pipe.carried_bytes;
            }
        }
        [sent, received]
    }

    fn wake(&mut self, rank: usize, pipe: (usize, PipeDirection)) {
        let Rank { state, interpreter, .. } = &self.ranks[rank];
        if *state == State::Blocked && interpreter.blocked().contains(&pipe) {
            self.poll_soon(rank);
        }
    }

    /// Now and then a rank is held up for so long that the others run as far ahead as they can.
    fn poll_soon(&mut self, rank: usize) {
        self.ranks[rank].state = State::Ready;
        let stall = if self.network.rng.u8(..) == 0 { 1000 } else { 1 };
        self.network.later(stall, Event::Poll(rank));
    }

    fn poll(&mut self, rank: usize) {
        let Rank { interpreter, is_in_call, state, to_do, done } = &mut self.ranks[rank];
        let Some(memory) = to_do.front_mut() else {
            *state = State::Finished;
            return;
        };
        if !std::mem::replace(is_in_call, true) {
            interpreter.schedule.prepare(&memory.call, &memory.tables, memory.is_in_place);
            interpreter.start();
            if memory.location == (BufferLocation::Device { has_peer_access: true })
                && interpreter.schedule.wants_peer_access()
            {
                interpreter.schedule.enable_peer_access();
                let (count, bytes) = interpreter.schedule.room_in_device_pool();
                let factor = memory.call.factor.unwrap_or(1.0);
                self.network.device_pools[rank] =
                    DevicePool { slots: vec![vec![POISON; bytes]; count], factor };
            }
        }
        let digest = interpreter.schedule.digest();
        match interpreter.poll(&mut Access { rank, digest, memory, network: &mut self.network }) {
            Err(CallsDiffer) => *state = State::FoundDifference,
            Ok(false) => *state = State::Blocked,
            Ok(true) => {
                if interpreter.is_done() {
                    done.extend(to_do.pop_front());
                    self.network.device_pools[rank].slots.clear();
                    *is_in_call = false;
                }
                self.poll_soon(rank);
            }
        }
    }
}

impl Network {
    fn pipe(&mut self, from: usize, to: usize) -> &mut Pipe {
        self.pipes[from].entry(to).or_default()
    }

    fn later(&mut self, scale: usize, event: Event) {
        let delay = scale * any_magnitude(&mut self.rng, self.limits.delay);
        self.event_queue.add(self.event_queue.now() + delay as u64, event);
    }
}

/// One rank's port, for one poll.
struct Access<'a> {
    rank: usize,
    digest: u64,
    memory: &'a mut Memory,
    network: &'a mut Network,
}

impl Port for Access<'_> {
    type Error = CallsDiffer;

    fn open(&mut self, slot: usize, scratch_bytes: usize) -> Result<bool, Self::Error> {
        self.memory.open(slot, scratch_bytes);
        Ok(true)
    }

    fn send(
        &mut self,
        peer: usize,
        slice: usize,
        slot: usize,
        from: Extent,
    ) -> Result<Option<usize>, CallsDiffer> {
        assert_ne!(peer, self.rank, "a rank sends to itself");
        let Network { event_queue, pipes, limits, rng, .. } = self.network;
        let from = self.memory.on_host(from);
        let (pipe, message) =
            (pipes[self.rank].entry(peer).or_default(), self.memory.read(slot, from));
        let packet = pipe.put((slice, self.digest), message, *limits, event_queue.now(), rng);
        Ok(packet.map(|packet| {
            for time in packet.arrives {
                event_queue.add(time, Event::Arrival { from: self.rank, to: peer });
            }
            packet.chunk.len
        }))
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Chunk>, CallsDiffer> {
        let now = self.network.event_queue.now();
        match self.network.pipe(peer, self.rank).packets.front() {
            Some(packet) if packet.arrives[0] > now => Ok(None),
            Some(packet) if packet.digest != self.digest => Err(CallsDiffer),
            packet => Ok(packet.map(|packet| packet.chunk)),
        }
    }

    fn receive(&mut self, peer: usize, slot: usize, to: Extent) -> Result<bool, CallsDiffer> {
        let now = self.network.event_queue.now();
        let packets = &mut self.network.pipe(peer, self.rank).packets;
        let (packet, to) = (&mut packets[0], self.memory.write(slot, self.memory.on_host(to)));
        assert_eq!(to.len(), packet.chunk.len);
        let is_whole = packet.arrives[1] <= now;
        // Each byte is handed over once, as a socket does.
        let start = packet.chunk.len - packet.bytes.len();
        let end = if is_whole { packet.chunk.len } else { packet.early_bytes };
        to[start..end].copy_from_slice(packet.bytes.drain(..end - start).as_slice());
        if is_whole {
            packets.pop_front();
            self.network.later(1, Event::Room { from: peer, to: self.rank });
        }
        Ok(is_whole)
    }

    fn compute(
        &mut self,
        slot: usize,
        compute: &Compute,
        sources: &[Extent],
    ) -> Result<(), CallsDiffer> {
        self.memory.compute(slot, compute, sources, self.network.map.host_sizes())
    }

    fn launch(&mut self, slot: usize, batch: Batch<'_>) -> Result<bool, CallsDiffer> {
        if self.network.rng.bool() {
            self.network.later(1, Event::Device(self.rank));
            return Ok(false);
        }
        let (Network { map, device_pools, .. }, rank) = (&mut *self.network, self.rank);
        Launch { map, rank, slot, batch, memory: self.memory, device_pools }.run().map(|()| true)
    }
}
