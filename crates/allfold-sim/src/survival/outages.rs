//! TCP's back-off: a connection that has lost a packet retransmits after 200 ms, and then at twice
//! the interval each time. So it stays silent after a cut has healed, for up to as long again.

use std::ops::Range;

use fastrand::Rng;

/// Linux's least retransmission time-out, and the round trip that it adds.
const FIRST_TIMEOUT_US: Range<u64> = 200_000..260_000;
const LONGEST_TIMEOUT_US: u64 = 120_000_000;

/// A connection's first packet to be lost is its next heartbeat.
const HEARTBEATS_APART_US: u64 = 50_000;

const MOST_PROCESSES: usize = 128;

/// An outage of one direction of one connection.
#[derive(Clone, Copy, Default)]
struct Outage {
    since_us: u64,
    /// `None` while the cut lasts.
    until_us: Option<u64>,
}

/// The latest of each, by sender and receiver.
pub(super) struct Outages(Vec<[Option<Outage>; MOST_PROCESSES]>);

impl Outages {
    pub fn new() -> Self {
        Self(vec![[None; MOST_PROCESSES]; MOST_PROCESSES])
    }

    fn current(&self, from: usize, to: usize, now_us: u64) -> Option<Outage> {
        self.0[from][to].filter(|outage| outage.until_us.is_none_or(|until| until > now_us))
    }

    /// A connection that has not recovered from the last cut goes on backing off.
    pub fn begin(&mut self, from: usize, to: usize, now_us: u64) {
        let since_us = self.current(from, to, now_us).map_or(now_us, |outage| outage.since_us);
        self.0[from][to] = Some(Outage { since_us, until_us: None });
    }

    /// Each ends at its first retransmission from now on.
    pub fn heal(&mut self, now_us: u64, rng: &mut Rng) {
        for outage in self.0.iter_mut().flatten().flatten().filter(|it| it.until_us.is_none()) {
            let mut sent_us = outage.since_us + rng.u64(..HEARTBEATS_APART_US);
            let mut timeout_us = rng.u64(FIRST_TIMEOUT_US);
            while sent_us < now_us {
                sent_us += timeout_us;
                timeout_us = LONGEST_TIMEOUT_US.min(2 * timeout_us);
            }
            outage.until_us = Some(sent_us);
        }
    }

    /// When the current outage from one process to the other began, if there is one.
    pub fn since_us(&self, from: usize, to: usize, now_us: u64) -> Option<u64> {
        self.current(from, to, now_us).map(|outage| outage.since_us)
    }

    /// The earliest that a packet could pass. While a cut lasts, that is not known.
    pub fn resumes_us(&self, from: usize, to: usize, now_us: u64) -> u64 {
        self.current(from, to, now_us).and_then(|outage| outage.until_us).unwrap_or(now_us)
    }
}
