//! The network that all algorithms run on. Times are in picoseconds.

use crate::sim::agenda::Agenda;

pub(super) const MICROSECOND: u64 = 1_000_000;
pub(super) const LATENCY: u64 = 10 * MICROSECOND;
/// What each network message costs the rank that sends it.
pub(super) const SENDER_TIME: u64 = 2 * MICROSECOND;

/// At 100 Gbit/s.
pub(super) fn time_on_link(bytes: usize) -> u64 {
    80 * bytes as u64
}

/// From one rank of a host to another: a microsecond, and 25 GB/s for each message.
pub(super) fn time_inside_host(bytes: usize) -> u64 {
    MICROSECOND + 40 * bytes as u64
}

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub sender: usize,
    pub from_host: usize,
    pub to_host: usize,
    pub bytes: usize,
}

enum Event<M> {
    AtUplink(Route, M),
    /// Its first byte is.
    AtDownlink(Route, M),
    Arrived(M),
}

/// A message queues for its sender, for its host's uplink, and for the other host's downlink.
pub(super) struct Wire<M> {
    agenda: Agenda<Event<M>>,
    /// When each is next free.
    senders: Vec<u64>,
    uplinks: Vec<u64>,
    downlinks: Vec<u64>,
}

impl<M> Wire<M> {
    pub fn new(hosts: usize, ranks: usize) -> Self {
        let (senders, uplinks, downlinks) = (vec![0; ranks], vec![0; hosts], vec![0; hosts]);
        Self { agenda: Agenda::new(), senders, uplinks, downlinks }
    }

    pub fn now(&self) -> u64 {
        self.agenda.now()
    }

    pub fn send(&mut self, route: Route, message: M) {
        let start = reserve(&mut self.senders[route.sender], self.agenda.now(), SENDER_TIME);
        self.agenda.add(start + SENDER_TIME, Event::AtUplink(route, message));
    }

    /// For what does not cross the network.
    pub fn deliver_at(&mut self, time: u64, message: M) {
        self.agenda.add(time, Event::Arrived(message));
    }

    /// Moves the clock on until a message has arrived in full.
    pub fn next(&mut self) -> Option<M> {
        loop {
            let (event, now) = (self.agenda.next()?, self.agenda.now());
            match event {
                Event::AtUplink(route, message) => {
                    let link = &mut self.uplinks[route.from_host];
                    let start = reserve(link, now, time_on_link(route.bytes));
                    self.agenda.add(start + LATENCY, Event::AtDownlink(route, message));
                }
                Event::AtDownlink(route, message) => {
                    let time = time_on_link(route.bytes);
                    let start = reserve(&mut self.downlinks[route.to_host], now, time);
                    self.deliver_at(start + time, message);
                }
                Event::Arrived(message) => return Some(message),
            }
        }
    }
}

/// Returns when the turn starts.
fn reserve(free_at: &mut u64, now: u64, time: u64) -> u64 {
    let start = now.max(*free_at);
    *free_at = start + time;
    start
}
