//! Injects the random faults that a seed picks.

use super::world::{Phase, State, World};
use crate::seeds::pick;

impl World {
    /// Faults come in bursts, so that many fall during the consensus about an earlier one.
    pub fn inject_faults(&mut self, hosts: usize) {
        for _ in 0..self.rng.usize(1..=12) {
            self.inject_fault(hosts);
            let longest_us = pick(&mut self.rng, &[1_000, 30_000, 300_000, 2_000_000]);
            let pause_us = self.rng.u64(..longest_us);
            self.run_for(pause_us);
        }
    }

    fn inject_fault(&mut self, hosts: usize) {
        let victims = self.choose_victims();
        let some = self.rng.u64(..) >> (64 - hosts);
        match self.rng.u8(..13) {
            0..3 => victims.into_iter().for_each(|victim| self.end(victim)),
            3..5 => victims.into_iter().for_each(|victim| self.freeze(victim)),
            5..7 => self.cut(&[[some, !some], [!some, some]]),
            7 => {
                let receivers = !some & self.rng.u64(..);
                self.cut(&[[some, receivers]]);
            }
            8 => self.reset(|from, to| (some >> from | some >> to) & 1 == 1),
            9 => self.heal(),
            10 => victims.into_iter().for_each(|victim| self.leave(victim)),
            _ => {
                let host = self.rng.usize(..hosts);
                (0..self.rng.usize(1..4)).for_each(|_| _ = self.start(host));
            }
        }
    }

    /// One process, often the likely leader; or its host; or up to all that have got furthest.
    fn choose_victims(&mut self) -> Vec<usize> {
        let mut living: Vec<_> =
            (0..self.processes.len()).filter(|&it| self.is_alive(it)).collect();
        let Some(one) = self.rng.choice(living.iter().copied()) else { return living };
        let latest = living.iter().map(|&it| self.processes[it].epoch).max();
        match self.rng.u8(..8) {
            0..3 => living = vec![one],
            3..5 => {
                living.retain(|&it| self.processes[it].phase != Phase::Excluded);
                living.truncate(1);
            }
            5..7 => living.retain(|&other| self.are_local_peers(one, other)),
            _ => {
                living.retain(|&it| Some(self.processes[it].epoch) == latest);
                living.truncate(self.rng.usize(1..=living.len()));
            }
        }
        living
    }

    pub fn heal(&mut self) {
        self.heal_cuts();
        for process in self.processes.iter_mut().filter(|it| it.state == State::Frozen) {
            process.state = State::Running;
        }
        self.retry_deliveries();
    }
}
