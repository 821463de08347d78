//! What one rank does for one slice.
//!
//! A program is a list of *rounds*: some sends and receives, and then some computing. A round's
//! sends begin when the round before has ended, but a receive may land at any time, so its place
//! must be free from the moment that its sender can send. Two ranks list their messages to each
//! other in the same order.

use std::ops::Range;

use allfold_kernels::{Stage, Staging};

use super::flow::Differs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Area {
    Input,
    Output,
    /// The slice's own slot.
    Scratch,
    /// Only for a device's jobs: the slice's slot in this rank's depot, and the program's n-th loan.
    DevicePool,
    Loan(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub area: Area,
    pub at: usize,
    pub len: usize,
}

impl Place {
    pub fn new(area: Area, range: Range<usize>) -> Self {
        Self { area, at: range.start, len: range.len() }
    }

    pub fn part(self, range: Range<usize>) -> Self {
        Self { at: self.at + range.start, len: range.len(), ..self }
    }

    /// The reverse of [`part`](Self::part).
    pub(super) fn range_in(self, whole: Self) -> Range<usize> {
        self.at - whole.at..self.at - whole.at + self.len
    }

    pub(super) fn start(&self) -> (Area, usize) {
        (self.area, self.at)
    }

    pub(super) fn end(&self) -> (Area, usize) {
        (self.area, self.at + self.len)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Out,
    In,
}

/// Bytes that a rank of this host keeps for us in its depot, until the slice ends.
#[derive(Clone, Copy)]
pub struct Loan {
    pub lender: usize,
    /// Where the word lands that tells of them.
    pub word: Place,
    pub len: usize,
}

impl Loan {
    pub(super) fn word_for(lent: Place) -> u64 {
        (lent.at as u64) << 32 | lent.len as u64
    }

    /// Where the bytes are in the lender's slot, going by its word.
    pub fn offset(self, word: u64) -> Result<usize, Differs> {
        (word as u32 as usize == self.len).then_some((word >> 32) as usize).ok_or(Differs)
    }
}

/// Copies and folds that a device does one after another.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub jobs: &'a [Compute],
    pub sources: &'a [Place],
    pub loans: &'a [Loan],
    /// Which of the slots in each depot is this slice's.
    pub device_pool_slot: usize,
}

/// How a fold combines its sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// With the call's own op.
    Call(Stage),
    /// The host's level, on the device. The sources are the inputs of its ranks, each with its factor.
    LocalPeers {
        /// It leaves the results of half floats as f32, for the CPU to round.
        to_f32: bool,
    },
    /// Byte by byte. It merges buffers of which at most one is not zero at each place.
    Xor,
}

#[derive(Clone, Debug)]
pub enum Compute {
    Copy {
        from: Place,
        to: Place,
    },
    /// Zeroes, after as much of this word as fits.
    Fill(Place, u64),
    /// `sources` is a range of the program's.
    Fold {
        sources: Range<usize>,
        to: Place,
        mix: Mix,
    },
    /// The calls differ unless this word is zero.
    Verify(Place),
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    Send(Message),
    Recv(Message),
    Compute(Compute),
    /// Ends a round that computes nothing.
    Await,
    /// Has the device do this range of the jobs, and waits until it has.
    Launch(Range<usize>),
}

impl Step {
    pub fn is_message(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Recv(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub peer: usize,
    pub place: Place,
    /// The bytes that have yet to move. `None` once all have, which an empty message needs too.
    pub left: Option<usize>,
}

impl Message {
    pub fn new(peer: usize, place: Place) -> Self {
        Self { peer, place, left: Some(place.len) }
    }
}

/// It is reused, so that planning allocates nothing once it has grown.
#[derive(Default)]
pub(super) struct Program {
    pub steps: Vec<Step>,
    pub sources: Vec<Place>,
    pub scratch_bytes: usize,
    /// The computing of the round that is being written.
    later: Vec<Compute>,
    /// Where the partial results are that the tree has yet to pass on.
    pub partials: Vec<Place>,
    /// Whether the host's level is for the device to fold.
    pub folds_on_device: bool,
    /// The rest is for a program that has been moved to a device.
    pub jobs: Vec<Compute>,
    pub loans: Vec<Loan>,
    pub device_pool_bytes: usize,
}

impl Program {
    pub fn clear(&mut self) {
        self.steps.clear();
        self.sources.clear();
        self.partials.clear();
        self.jobs.clear();
        self.loans.clear();
        (self.scratch_bytes, self.device_pool_bytes) = (0, 0);
    }

    /// Makes a program that has run ready to run again.
    pub fn rewind(&mut self) {
        for step in &mut self.steps {
            if let Step::Send(message) | Step::Recv(message) = step {
                message.left = Some(message.place.len);
            }
        }
    }

    pub fn sends(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Send(_)))
    }

    pub fn scratch(&mut self, len: usize) -> Place {
        let at = self.scratch_bytes;
        self.scratch_bytes += len.next_multiple_of(64);
        Place { area: Area::Scratch, at, len }
    }

    pub fn device_pool(&mut self, len: usize) -> Place {
        let at = self.device_pool_bytes;
        self.device_pool_bytes += len.next_multiple_of(64);
        Place { area: Area::DevicePool, at, len }
    }

    /// How a level of the tree folds. See [`Staging::at_level`].
    pub fn mix(&self, staging: Staging, level: usize, top: usize, first_host: usize) -> Mix {
        match level {
            0 if self.folds_on_device => {
                Mix::LocalPeers { to_f32: staging.after_device().is_some() }
            }
            _ => Mix::Call(staging.at_level(level, top, first_host)),
        }
    }

    pub fn send(&mut self, peer: usize, place: Place) {
        self.steps.push(Step::Send(Message::new(peer, place)));
    }

    pub fn recv(&mut self, peer: usize, place: Place) {
        self.steps.push(Step::Recv(Message::new(peer, place)));
    }

    /// Computes at the end of this round.
    pub fn then(&mut self, compute: Compute) {
        self.later.push(compute);
    }

    pub fn copy(&mut self, from: Place, to: Place) {
        if from != to && from.len > 0 {
            self.then(Compute::Copy { from, to });
        }
    }

    pub fn end_round(&mut self) {
        if self.later.is_empty() && self.steps.last().is_some_and(Step::is_message) {
            self.steps.push(Step::Await);
        }
        self.steps.extend(self.later.drain(..).map(Step::Compute));
    }

    /// Receives from each of `ranks` what `rank` itself has in `own`, and folds it all in their
    /// order. Returns where the result is, which is `to` if that is given.
    pub fn fold(
        &mut self,
        rank: usize,
        ranks: impl Iterator<Item = usize>,
        own: Place,
        mix: Mix,
        mut to: Option<Place>,
    ) -> Place {
        let (first, len) = (self.sources.len(), mix.result_bytes(own.len));
        for other in ranks {
            let mut source = own;
            if other != rank {
                source = self.scratch(own.len);
                self.recv(other, source);
                to = to.or(Some(source).filter(|source| source.len == len));
            }
            self.sources.push(source);
        }
        let sources = first..self.sources.len();
        if sources.len() == 1 && to.is_none() && !mix.changes_a_lone_source() {
            return own;
        }
        let to = to.unwrap_or_else(|| self.scratch(len));
        if len > 0 {
            self.then(Compute::Fold { sources, to, mix });
        }
        to
    }

    /// Rounds the host's result at this index of the partials, if the device has left that to do.
    /// All the device's folds of a round come first, so that they make one batch.
    pub fn round_device_result(&mut self, rank: usize, staging: Staging, index: usize) {
        if let Some(stage) = staging.after_device().filter(|_| self.folds_on_device) {
            let (ranks, unrounded) = ([rank].into_iter(), self.partials[index]);
            self.partials[index] = self.fold(rank, ranks, unrounded, Mix::Call(stage), None);
        }
    }
}

impl Mix {
    /// Where a source has the elements that are this range of a plain buffer.
    pub(super) fn source_range(self, plain: Range<usize>) -> Range<usize> {
        match self {
            Self::Call(Stage { from, .. }) => {
                from.bytes_for(plain.start)..from.bytes_for(plain.end)
            }
            Self::LocalPeers { .. } | Self::Xor => plain,
        }
    }

    fn result_bytes(self, source_bytes: usize) -> usize {
        match self {
            Self::Call(stage) => stage.result_bytes(source_bytes),
            Self::LocalPeers { to_f32: true } => 2 * source_bytes,
            Self::LocalPeers { to_f32: false } | Self::Xor => source_bytes,
        }
    }

    fn changes_a_lone_source(self) -> bool {
        matches!(self, Self::Call(stage) if stage.changes_a_lone_source())
    }
}
