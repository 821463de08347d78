//! Rewrites a slice's program for buffers that are on a device.
//!
//! Messages to other hosts, and the folds across hosts, stay with the host and move to the slice's
//! pinned [`Pages`]. The rest becomes *jobs* for the device, which run in batches between the
//! rounds. A batch has ended before anything that follows it begins, so the program's order holds.
//!
//! If the ranks of the host are *linked*, a message between two of them becomes a *loan*. The sender
//! copies the bytes to its depot, and sends only a word that says where they are. The receiver's
//! jobs read them there. In a last round it says that it has finished, which frees the depot.

use super::pages::Pages;
use super::program::{Area, Compute, Loan, Message, Mix, Place, Program, Step};
use super::residency::{Resident, Residents};

struct Rewrite<'a> {
    new: Program,
    is_linked: &'a dyn Fn(usize) -> bool,
    pages: Pages,
    residents: Residents,
    /// The first job that is in no batch yet.
    unlaunched: usize,
    /// The ranks that have got a loan, and those that have given one.
    borrowers: Vec<usize>,
    lenders: Vec<usize>,
}

impl Program {
    /// `is_linked` says whether this rank and another can read each other's depots.
    pub fn move_to_device(&mut self, is_linked: &dyn Fn(usize) -> bool) {
        let mut new = Program::default();
        let pages = Pages::new(self.places_on_host(is_linked), &mut new);
        let mut rewrite = Rewrite {
            new,
            is_linked,
            pages,
            residents: Residents::default(),
            unlaunched: 0,
            borrowers: Vec::new(),
            lenders: Vec::new(),
        };
        for page in rewrite.pages.of(Area::Input) {
            rewrite.copy(page, rewrite.pages.pinned(page));
        }
        for steps in self.steps.chunk_by(|one, next| one.is_message() && next.is_message()) {
            match steps {
                [Step::Compute(compute)] => rewrite.compute(compute, &self.sources),
                [Step::Await] => {}
                messages => rewrite.exchange(messages),
            }
        }
        *self = rewrite.finish();
    }

    fn places_on_host(&self, is_linked: &dyn Fn(usize) -> bool) -> Vec<Place> {
        let mut places = Vec::new();
        for step in &self.steps {
            match *step {
                Step::Send(Message { peer, place, .. })
                | Step::Recv(Message { peer, place, .. }) => {
                    places.extend((!is_linked(peer)).then_some(place))
                }
                Step::Compute(Compute::Copy { from, to }) if to.area != Area::Output => {
                    places.extend([from, to])
                }
                // Its result is for the level across hosts.
                Step::Compute(Compute::Fold { to, mix: Mix::LocalPeers { .. }, .. }) => {
                    places.push(to)
                }
                Step::Compute(Compute::Fold { ref sources, to, .. }) => {
                    places.extend(self.sources[sources.clone()].iter().chain([&to]))
                }
                Step::Compute(Compute::Fill(place, _) | Compute::Verify(place)) => {
                    places.push(place)
                }
                Step::Compute(Compute::Copy { .. }) | Step::Await | Step::Launch(_) => {}
            }
        }
        places
    }
}

impl Rewrite<'_> {
    /// The messages of one round.
    fn exchange(&mut self, steps: &[Step]) {
        let mut round = Vec::new();
        // What goes to several ranks is lent once.
        let mut last_lent = None;
        for step in steps {
            let (&Step::Send(message) | &Step::Recv(message)) = step else { continue };
            let Message { peer, place, .. } = message;
            let is_loan = (self.is_linked)(peer) && place.len > 0;
            round.push(match (step, is_loan) {
                (Step::Send(_), false) => Step::Send(Message::new(peer, self.read_on_host(place))),
                (Step::Send(_), true) => {
                    let known = last_lent.filter(|&(lent, _)| lent == place);
                    let (_, word) =
                        *last_lent.insert(known.unwrap_or_else(|| (place, self.lend(place))));
                    self.borrowers.push(peer);
                    Step::Send(Message::new(peer, word))
                }
                (_, false) => Step::Recv(Message::new(peer, self.write_on_host(place))),
                (_, true) => Step::Recv(Message::new(peer, self.borrow(peer, place))),
            });
        }
        self.launch();
        self.new.steps.extend(round);
        self.new.end_round();
    }

    /// Returns the word that tells of the loan.
    fn lend(&mut self, place: Place) -> Place {
        let lent = self.new.device_pool(place.len);
        self.gather(place, lent);
        // A result that came from another host then crosses to the device only once.
        for (part, at) in self.residents.parts(place) {
            if at.is_none() && part.area != Area::Input {
                let at = lent.part(part.range_in(place));
                self.residents.insert(Resident { place: part, at, is_paged: true });
            }
        }
        let word = self.new.scratch(size_of::<u64>());
        self.new.steps.push(Step::Compute(Compute::Fill(word, Loan::word_for(lent))));
        word
    }

    /// Returns where the word about the loan goes.
    fn borrow(&mut self, lender: usize, place: Place) -> Place {
        let word = self.new.scratch(size_of::<u64>());
        let at = Place::new(Area::Loan(self.new.loans.len() as u32), 0..place.len);
        self.new.loans.push(Loan { lender, word, len: place.len });
        self.residents.insert(Resident { place, at, is_paged: false });
        self.lenders.push(lender);
        word
    }

    fn compute(&mut self, compute: &Compute, sources: &[Place]) {
        let first = self.new.sources.len();
        let on_host = match *compute {
            Compute::Copy { from, to } if to.area == Area::Output => {
                self.gather(from, to);
                return self.residents.insert(Resident { place: to, at: to, is_paged: false });
            }
            Compute::Fold { sources: ref range, to, mix: mix @ Mix::LocalPeers { .. } } => {
                // Each is a piece of the input, or one loan.
                for &source in &sources[range.clone()] {
                    let lent = self.residents.within(source).first().map(|resident| resident.at);
                    self.new.sources.push(lent.unwrap_or(source));
                }
                let (sources, to) = (first..self.new.sources.len(), self.write_on_host(to));
                return self.new.jobs.push(Compute::Fold { sources, to, mix });
            }
            Compute::Copy { from, to } => {
                Compute::Copy { from: self.read_on_host(from), to: self.write_on_host(to) }
            }
            Compute::Fold { sources: ref range, to, mix } => {
                for &source in &sources[range.clone()] {
                    let source = self.read_on_host(source);
                    self.new.sources.push(source);
                }
                let sources = first..self.new.sources.len();
                Compute::Fold { sources, to: self.write_on_host(to), mix }
            }
            Compute::Fill(place, word) => Compute::Fill(self.write_on_host(place), word),
            Compute::Verify(place) => Compute::Verify(self.read_on_host(place)),
        };
        self.launch();
        self.new.steps.push(Step::Compute(on_host));
    }

    /// Brings the rest of the output to the device, and ends the loans.
    fn finish(mut self) -> Program {
        for page in self.pages.of(Area::Output) {
            for (part, _) in self.residents.parts(page).into_iter().filter(|it| it.1.is_none()) {
                self.copy(self.pages.pinned(part), part);
            }
        }
        for Resident { place, at, .. } in self.residents.of(Area::Output).collect::<Vec<_>>() {
            self.copy(at, place);
        }
        self.launch();
        for ranks in [&mut self.lenders, &mut self.borrowers] {
            ranks.sort_unstable();
            ranks.dedup();
        }
        let nothing = Place::new(Area::Scratch, 0..0);
        self.lenders.iter().for_each(|&lender| self.new.send(lender, nothing));
        self.borrowers.iter().for_each(|&borrower| self.new.recv(borrower, nothing));
        self.new.end_round();
        self.new
    }

    /// Returns where the host finds these bytes after the next batch.
    fn read_on_host(&mut self, place: Place) -> Place {
        for resident in self.residents.within(place) {
            if !std::mem::replace(&mut resident.is_paged, true) {
                let (from, to) = (resident.at, self.pages.pinned(resident.place));
                self.new.jobs.push(Compute::Copy { from, to });
            }
        }
        self.pages.pinned(place)
    }

    /// Returns where new bytes for this place go, which then only the host has.
    fn write_on_host(&mut self, place: Place) -> Place {
        self.residents.remove(place);
        self.pages.pinned(place)
    }

    /// Copies a place to the device, from wherever its parts are.
    fn gather(&mut self, place: Place, to: Place) {
        if place.area == Area::Input {
            return self.copy(place, to);
        }
        for (part, at) in self.residents.parts(place) {
            let from = at.unwrap_or_else(|| self.pages.pinned(part));
            self.copy(from, to.part(part.range_in(place)));
        }
    }

    fn copy(&mut self, from: Place, to: Place) {
        if from != to {
            self.new.jobs.push(Compute::Copy { from, to });
        }
    }

    fn launch(&mut self) {
        let jobs = std::mem::replace(&mut self.unlaunched, self.new.jobs.len())..self.unlaunched;
        if !jobs.is_empty() {
            self.new.steps.push(Step::Launch(jobs));
        }
    }
}
