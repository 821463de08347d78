//! Rewrites a slice's program for buffers that are on a device.
//!
//! The CPU still handles the messages to other hosts and the folds across hosts, in the slice's
//! pinned [`Mirrors`]. The rest becomes *jobs* for the device, which run in batches between the
//! rounds. A batch ends before anything that follows it begins, so the program's order holds.
//!
//! If the ranks of a host have *peer access* to each other's device pools, a message between two of
//! them becomes a *loan*. The sender copies the bytes to its device pool, and sends only a word
//! that says where they are. The receiver's jobs read them there. In a last round the receiver says
//! that it has finished, and the sender may reuse the memory.

use super::instructions::{
    Area, Compute, Extent, FoldMode, Instruction, Loan, PeerMessage, Program,
};
use super::mirrors::Mirrors;
use super::residency::{Resident, Residents};

struct Rewrite<'a> {
    new: Program,
    has_peer_access: &'a dyn Fn(usize) -> bool,
    mirrors: Mirrors,
    residents: Residents,
    /// The first job that is in no batch yet.
    unlaunched: usize,
    /// The ranks that have got a loan, and those that have given one.
    borrowers: Vec<usize>,
    lenders: Vec<usize>,
}

impl Program {
    /// `has_peer_access` says whether this rank and another can read each other's device pools.
    pub fn move_to_device(&mut self, has_peer_access: &dyn Fn(usize) -> bool) {
        let mut new = Program::default();
        let mirrors = Mirrors::new(self.extents_on_host(has_peer_access), &mut new);
        let mut rewrite = Rewrite {
            new,
            has_peer_access,
            mirrors,
            residents: Residents::default(),
            unlaunched: 0,
            borrowers: Vec::new(),
            lenders: Vec::new(),
        };
        for mirror in rewrite.mirrors.of(Area::Input) {
            rewrite.copy(mirror, rewrite.mirrors.pinned(mirror));
        }
        for instructions in
            self.instructions.chunk_by(|one, next| one.is_message() && next.is_message())
        {
            match instructions {
                [Instruction::Compute(compute)] => rewrite.compute(compute, &self.sources),
                [Instruction::Await] => {}
                messages => rewrite.exchange(messages),
            }
        }
        *self = rewrite.finish();
    }

    fn extents_on_host(&self, has_peer_access: &dyn Fn(usize) -> bool) -> Vec<Extent> {
        let mut extents = Vec::new();
        for instruction in &self.instructions {
            match *instruction {
                Instruction::Send(PeerMessage { peer, extent, .. })
                | Instruction::Recv(PeerMessage { peer, extent, .. }) => {
                    extents.extend((!has_peer_access(peer)).then_some(extent))
                }
                Instruction::Compute(Compute::Copy { from, to }) if to.area != Area::Output => {
                    extents.extend([from, to])
                }
                // Its result is for the level across hosts.
                Instruction::Compute(Compute::Fold {
                    to,
                    mode: FoldMode::LocalPeers { .. },
                    ..
                }) => extents.push(to),
                Instruction::Compute(Compute::Fold { ref sources, to, .. }) => {
                    extents.extend(self.sources[sources.clone()].iter().chain([&to]))
                }
                Instruction::Compute(Compute::Fill(extent, _) | Compute::Verify(extent)) => {
                    extents.push(extent)
                }
                Instruction::Compute(Compute::Copy { .. })
                | Instruction::Await
                | Instruction::Launch(_) => {}
            }
        }
        extents
    }
}

impl Rewrite<'_> {
    /// The messages of one round.
    fn exchange(&mut self, instructions: &[Instruction]) {
        let mut round = Vec::new();
        // What goes to several ranks is lent once.
        let mut last_lent = None;
        for instruction in instructions {
            let (&Instruction::Send(message) | &Instruction::Recv(message)) = instruction else {
                continue;
            };
            let PeerMessage { peer, extent, .. } = message;
            let is_loan = (self.has_peer_access)(peer) && extent.len > 0;
            round.push(match (instruction, is_loan) {
                (Instruction::Send(_), false) => {
                    Instruction::Send(PeerMessage::new(peer, self.read_on_host(extent)))
                }
                (Instruction::Send(_), true) => {
                    let known = last_lent.filter(|&(lent, _)| lent == extent);
                    let (_, word) =
                        *last_lent.insert(known.unwrap_or_else(|| (extent, self.lend(extent))));
                    self.borrowers.push(peer);
                    Instruction::Send(PeerMessage::new(peer, word))
                }
                (_, false) => Instruction::Recv(PeerMessage::new(peer, self.write_on_host(extent))),
                (_, true) => Instruction::Recv(PeerMessage::new(peer, self.borrow(peer, extent))),
            });
        }
        self.launch();
        self.new.instructions.extend(round);
        self.new.end_round();
    }

    /// Copies the extent to the device pool. Returns the word that describes the loan.
    fn lend(&mut self, extent: Extent) -> Extent {
        let lent = self.new.device_pool(extent.len);
        self.gather(extent, lent);
        // A result that came from another host then crosses to the device only once.
        for (part, at) in self.residents.parts(extent) {
            if at.is_none() && part.area != Area::Input {
                let at = lent.part(part.range_in(extent));
                self.residents.insert(Resident { extent: part, at, is_mirrored: true });
            }
        }
        let word = self.new.scratch(size_of::<u64>());
        self.new.instructions.push(Instruction::Compute(Compute::Fill(word, Loan::word_for(lent))));
        word
    }

    /// Returns where the word about the loan goes.
    fn borrow(&mut self, lender: usize, extent: Extent) -> Extent {
        let word = self.new.scratch(size_of::<u64>());
        let at = Extent::new(Area::Loan(self.new.loans.len() as u32), 0..extent.len);
        self.new.loans.push(Loan { lender, word, len: extent.len });
        self.residents.insert(Resident { extent, at, is_mirrored: false });
        self.lenders.push(lender);
        word
    }

    fn compute(&mut self, compute: &Compute, sources: &[Extent]) {
        let first = self.new.sources.len();
        let on_host = match *compute {
            Compute::Copy { from, to } if to.area == Area::Output => {
                self.gather(from, to);
                return self.residents.insert(Resident { extent: to, at: to, is_mirrored: false });
            }
            Compute::Fold { sources: ref range, to, mode: mode @ FoldMode::LocalPeers { .. } } => {
                // Each is a piece of the input, or one loan.
                for &source in &sources[range.clone()] {
                    let lent = self.residents.within(source).first().map(|resident| resident.at);
                    self.new.sources.push(lent.unwrap_or(source));
                }
                let (sources, to) = (first..self.new.sources.len(), self.write_on_host(to));
                return self.new.jobs.push(Compute::Fold { sources, to, mode });
            }
            Compute::Copy { from, to } => {
                Compute::Copy { from: self.read_on_host(from), to: self.write_on_host(to) }
            }
            Compute::Fold { sources: ref range, to, mode } => {
                for &source in &sources[range.clone()] {
                    let source = self.read_on_host(source);
                    self.new.sources.push(source);
                }
                let sources = first..self.new.sources.len();
                Compute::Fold { sources, to: self.write_on_host(to), mode }
            }
            Compute::Fill(extent, word) => Compute::Fill(self.write_on_host(extent), word),
            Compute::Verify(extent) => Compute::Verify(self.read_on_host(extent)),
        };
        self.launch();
        self.new.instructions.push(Instruction::Compute(on_host));
    }

    /// Brings the rest of the output to the device, and ends the loans.
    fn finish(mut self) -> Program {
        for mirror in self.mirrors.of(Area::Output) {
            for (part, _) in self.residents.parts(mirror).into_iter().filter(|it| it.1.is_none()) {
                self.copy(self.mirrors.pinned(part), part);
            }
        }
        for Resident { extent, at, .. } in self.residents.of(Area::Output).collect::<Vec<_>>() {
            self.copy(at, extent);
        }
        self.launch();
        for ranks in [&mut self.lenders, &mut self.borrowers] {
            ranks.sort_unstable();
            ranks.dedup();
        }
        let nothing = Extent::new(Area::Scratch, 0..0);
        self.lenders.iter().for_each(|&lender| self.new.send(lender, nothing));
        self.borrowers.iter().for_each(|&borrower| self.new.recv(borrower, nothing));
        self.new.end_round();
        self.new
    }

    /// Returns where the host finds these bytes after the next batch.
    fn read_on_host(&mut self, extent: Extent) -> Extent {
        for resident in self.residents.within(extent) {
            if !std::mem::replace(&mut resident.is_mirrored, true) {
                let (from, to) = (resident.at, self.mirrors.pinned(resident.extent));
                self.new.jobs.push(Compute::Copy { from, to });
            }
        }
        self.mirrors.pinned(extent)
    }

    /// Returns where new bytes for this extent go, which then only the host has.
    fn write_on_host(&mut self, extent: Extent) -> Extent {
        self.residents.remove(extent);
        self.mirrors.pinned(extent)
    }

    /// Copies an extent to the device, from wherever its parts are.
    fn gather(&mut self, extent: Extent, to: Extent) {
        if extent.area == Area::Input {
            return self.copy(extent, to);
        }
        for (part, at) in self.residents.parts(extent) {
            let from = at.unwrap_or_else(|| self.mirrors.pinned(part));
            self.copy(from, to.part(part.range_in(extent)));
        }
    }

    fn copy(&mut self, from: Extent, to: Extent) {
        if from != to {
            self.new.jobs.push(Compute::Copy { from, to });
        }
    }

    fn launch(&mut self) {
        let jobs = std::mem::replace(&mut self.unlaunched, self.new.jobs.len())..self.unlaunched;
        if !jobs.is_empty() {
            self.new.instructions.push(Instruction::Launch(jobs));
        }
    }
}
