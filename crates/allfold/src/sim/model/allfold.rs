//! The shipped `Schedule` and `Flow` of every rank, on the model's wire.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::RANKS_A_HOST;
use super::wire::{Route, Wire, time_inside_host};
use crate::element::DType;
use crate::plan::Collective;
use crate::plan::hosts::{
    Chunk, Compute, Differs, Flow, HostMap, Place, Port, Schedule, Terms, Way,
};
use crate::sim::case::Case;
use crate::sim::{STAGING_BYTES, layout};

/// A longer call is taken to go on at the rate that it has between these two lengths.
pub(super) const STEADY_BYTES: [usize; 2] = [8 << 20, 32 << 20];

/// What one call took.
pub(super) struct Usage {
    pub time: u64,
    /// By each host, over the network.
    pub sent_bytes: Vec<usize>,
    pub received_bytes: Vec<usize>,
    /// The most that any rank's slots held at once.
    pub scratch_bytes: usize,
}

enum Event {
    Poll(usize),
    Arrival { from: usize, to: usize, chunk: Chunk },
}

#[derive(Default)]
struct Pipe {
    arrived: VecDeque<Chunk>,
    /// Inside a host, when the last message arrives. None overtakes it.
    clear_at: u64,
}

/// The port of whichever `rank` is being polled.
struct Model<'a> {
    map: &'a HostMap,
    rank: usize,
    wire: Wire<Event>,
    /// Each receiver's, by sender.
    pipes: Vec<BTreeMap<usize, Pipe>>,
    /// The scratch of each rank's slots.
    slots: Vec<Vec<usize>>,
    usage: Usage,
}

pub(super) fn all_reduce_time(hosts: usize, bytes: usize) -> u64 {
    let case = Case::new(Collective::AllReduce, DType::F32, bytes / 4);
    run(&layout::regular(hosts, RANKS_A_HOST), &case).time
}

/// From the times at `STEADY_BYTES`.
pub(super) fn extrapolate([early, late]: [u64; 2], bytes: usize) -> u64 {
    let [from, to] = STEADY_BYTES;
    late + ((late - early) as f64 * (bytes - to) as f64 / (to - from) as f64) as u64
}

/// All ranks start at once, with the default settings.
pub(super) fn run(map: &Arc<HostMap>, case: &Case) -> Usage {
    let (size, hosts) = (map.size(), map.hosts());
    let terms = Terms::new(None, STAGING_BYTES, map.widest());
    let mut flows: Vec<_> = (0..size).map(|rank| start(map, rank, terms, case)).collect();
    let (sent_bytes, received_bytes) = (vec![0; hosts], vec![0; hosts]);
    let mut model = Model {
        map,
        rank: 0,
        wire: Wire::new(hosts, size),
        pipes: (0..size).map(|_| BTreeMap::new()).collect(),
        slots: vec![vec![0; terms.depth]; size],
        usage: Usage { time: 0, sent_bytes, received_bytes, scratch_bytes: 0 },
    };
    (0..size).for_each(|rank| model.wire.deliver_at(0, Event::Poll(rank)));
    let mut is_due = vec![true; size];
    while let Some(event) = model.wire.next() {
        match event {
            Event::Poll(rank) => {
                (model.rank, is_due[rank]) = (rank, false);
                while flows[rank].poll(&mut model).ok().expect("the calls are the same") {}
            }
            Event::Arrival { from, to, chunk } => {
                model.pipes[to].entry(from).or_default().arrived.push_back(chunk);
                if !is_due[to] && flows[to].blocked().contains(&(from, Way::In)) {
                    is_due[to] = true;
                    model.wire.deliver_at(model.wire.now(), Event::Poll(to));
                }
            }
        }
    }
    assert!(flows.iter().all(Flow::is_done), "{case:?} is stuck");
    Usage { time: model.wire.now(), ..model.usage }
}

fn start(map: &Arc<HostMap>, rank: usize, terms: Terms, case: &Case) -> Flow {
    let arguments = case.arguments(rank, map.size());
    let call = arguments.call();
    let checked = call.check(arguments.lens(), rank, map.size()).unwrap();
    let tables: Vec<_> = call.tables(&checked, map.size()).collect();
    let mut schedule = Schedule::new(map.clone(), rank, terms);
    schedule.prepare(&checked, &tables, arguments.is_in_place);
    let mut flow = Flow::new(schedule, map.size(), terms.depth);
    flow.start();
    flow
}

impl Port for Model<'_> {
    type Error = Differs;

    fn open(&mut self, slot: usize, scratch_bytes: usize) -> Result<bool, Self::Error> {
        let slots = &mut self.slots[self.rank];
        slots[slot] = scratch_bytes;
        self.usage.scratch_bytes = self.usage.scratch_bytes.max(slots.iter().sum());
        Ok(true)
    }

    fn send(
        &mut self,
        peer: usize,
        slice: usize,
        _: usize,
        from: Place,
    ) -> Result<Option<usize>, Differs> {
        let (sender, bytes) = (self.rank, from.len);
        let (from_host, to_host) = (self.map.host_of(sender), self.map.host_of(peer));
        let chunk = Chunk { slice, left: bytes, len: bytes };
        let arrival = Event::Arrival { from: sender, to: peer, chunk };
        if from_host == to_host {
            let pipe = self.pipes[peer].entry(sender).or_default();
            pipe.clear_at = pipe.clear_at.max(self.wire.now() + time_inside_host(bytes));
            self.wire.deliver_at(pipe.clear_at, arrival);
        } else {
            self.usage.sent_bytes[from_host] += bytes;
            self.usage.received_bytes[to_host] += bytes;
            self.wire.send(Route { sender, from_host, to_host, bytes }, arrival);
        }
        Ok(Some(bytes))
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Chunk>, Differs> {
        Ok(self.pipes[self.rank].get(&peer).and_then(|pipe| pipe.arrived.front().copied()))
    }

    fn receive(&mut self, peer: usize, _: usize, _: Place) -> Result<bool, Differs> {
        Ok(self.pipes[self.rank].entry(peer).or_default().arrived.pop_front().is_some())
    }

    /// Folds and copies take no time, here as in the baselines.
    fn compute(&mut self, _: usize, _: &Compute, _: &[Place]) -> Result<(), Differs> {
        Ok(())
    }
}
