//! A [`Program`]: the instructions that one rank runs for one slice, and the methods that write
//! them.
//!
//! A program is a list of *rounds*. A round has some sends and receives, and then some copies and
//! folds. Its sends begin when the round before has ended. But a receive may complete at any time,
//! so its destination must be free from the moment that its sender can send. Two ranks list their
//! messages to each other in the same order.

use std::ops::Range;

use allfold_kernels::{FoldStage, StagedReduction};

/// The error for a peer's messages that do not fit this rank's call.
pub struct CallsDiffer;

/// The kinds of memory that a program can address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Area {
    Input,
    Output,
    /// The slice's own scratch slot.
    Scratch,
    /// The slice's slot in this rank's device pool. Only a device's jobs use it.
    DevicePool,
    /// The program's n-th loan. Only a device's jobs use it.
    Loan(u32),
}

/// A range of bytes in an [`Area`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub area: Area,
    pub at: usize,
    pub len: usize,
}

impl Extent {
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
pub enum PipeDirection {
    Out,
    In,
}

/// Bytes that a rank of this host keeps for us in its device pool, until the slice ends.
#[derive(Clone, Copy)]
pub struct Loan {
    pub lender: usize,
    /// Where the word is received that says where those bytes are.
    pub word: Extent,
    pub len: usize,
}

impl Loan {
    pub(super) fn word_for(lent: Extent) -> u64 {
        (lent.at as u64) << 32 | lent.len as u64
    }

    /// Where the bytes are in the lender's slot, going by its word.
    pub fn offset(self, word: u64) -> Result<usize, CallsDiffer> {
        (word as u32 as usize == self.len).then_some((word >> 32) as usize).ok_or(CallsDiffer)
    }
}

/// Copies and folds that a device does one after another.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub jobs: &'a [Compute],
    pub sources: &'a [Extent],
    pub loans: &'a [Loan],
    /// Which of the slots in each device pool is this slice's.
    pub device_pool_slot: usize,
}

/// How a fold combines its sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FoldMode {
    /// With the call's own op.
    Call(FoldStage),
    /// Folds the inputs of this host's ranks on the device, each with its rank's factor.
    LocalPeers {
        /// It leaves the results of half floats as f32, for the CPU to round.
        to_f32: bool,
    },
    /// Bytewise XOR. It merges buffers of which at most one is not zero at each offset.
    Xor,
}

#[derive(Clone, Debug)]
pub enum Compute {
    Copy {
        from: Extent,
        to: Extent,
    },
    /// Writes as much of this word as fits, and fills the rest with zeroes.
    Fill(Extent, u64),
    /// `sources` is a range of the program's list of sources.
    Fold {
        sources: Range<usize>,
        to: Extent,
        mode: FoldMode,
    },
    /// The calls differ unless this word is zero.
    Verify(Extent),
}

#[derive(Clone, Debug)]
pub(super) enum Instruction {
    Send(PeerMessage),
    Recv(PeerMessage),
    Compute(Compute),
    /// Ends a round that computes nothing.
    Await,
    /// Has the device do this range of the jobs, and waits until it has.
    Launch(Range<usize>),
}

impl Instruction {
    pub fn is_message(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Recv(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PeerMessage {
    pub peer: usize,
    pub extent: Extent,
    /// The bytes that have yet to move. `None` once all have, which an empty message needs too.
    pub left: Option<usize>,
}

impl PeerMessage {
    pub fn new(peer: usize, extent: Extent) -> Self {
        Self { peer, extent, left: Some(extent.len) }
    }
}

/// One rank's instructions for one slice. It is reused, so that planning allocates nothing once its
/// vectors have grown.
#[derive(Default)]
pub(super) struct Program {
    pub instructions: Vec<Instruction>,
    pub sources: Vec<Extent>,
    pub scratch_bytes: usize,
    /// The copies and folds of the round that is being written.
    later: Vec<Compute>,
    /// Where the partial results are that the tree has yet to pass on.
    pub partials: Vec<Extent>,
    /// Whether the device folds the inputs of this host's ranks.
    pub folds_on_device: bool,
    /// This field and those below are only for a program that has been moved to a device.
    pub jobs: Vec<Compute>,
    pub loans: Vec<Loan>,
    pub device_pool_bytes: usize,
}

impl Program {
    pub fn clear(&mut self) {
        self.instructions.clear();
        self.sources.clear();
        self.partials.clear();
        self.jobs.clear();
        self.loans.clear();
        (self.scratch_bytes, self.device_pool_bytes) = (0, 0);
    }

    /// Makes a program that has run ready to run again.
    pub fn rewind(&mut self) {
        for instruction in &mut self.instructions {
            if let Instruction::Send(message) | Instruction::Recv(message) = instruction {
                message.left = Some(message.extent.len);
            }
        }
    }

    pub fn sends(&self) -> bool {
        self.instructions.iter().any(|instruction| matches!(instruction, Instruction::Send(_)))
    }

    pub fn scratch(&mut self, len: usize) -> Extent {
        let at = self.scratch_bytes;
        self.scratch_bytes += len.next_multiple_of(64);
        Extent { area: Area::Scratch, at, len }
    }

    pub fn device_pool(&mut self, len: usize) -> Extent {
        let at = self.device_pool_bytes;
        self.device_pool_bytes += len.next_multiple_of(64);
        Extent { area: Area::DevicePool, at, len }
    }

    /// How a level of the tree folds. See [`StagedReduction::at_level`].
    pub fn fold_mode(
        &self,
        staging: StagedReduction,
        level: usize,
        top: usize,
        first_host: usize,
    ) -> FoldMode {
        match level {
            0 if self.folds_on_device => {
                FoldMode::LocalPeers { to_f32: staging.after_device().is_some() }
            }
            _ => FoldMode::Call(staging.at_level(level, top, first_host)),
        }
    }

    pub fn send(&mut self, peer: usize, extent: Extent) {
        self.instructions.push(Instruction::Send(PeerMessage::new(peer, extent)));
    }

    pub fn recv(&mut self, peer: usize, extent: Extent) {
        self.instructions.push(Instruction::Recv(PeerMessage::new(peer, extent)));
    }

    /// Computes at the end of this round.
    pub fn then(&mut self, compute: Compute) {
        self.later.push(compute);
    }

    pub fn copy(&mut self, from: Extent, to: Extent) {
        if from != to && from.len > 0 {
            self.then(Compute::Copy { from, to });
        }
    }

    pub fn end_round(&mut self) {
        if self.later.is_empty() && self.instructions.last().is_some_and(Instruction::is_message) {
            self.instructions.push(Instruction::Await);
        }
        self.instructions.extend(self.later.drain(..).map(Instruction::Compute));
    }

    /// Folds one source for each of `ranks`, in their order: `own` for `rank` itself, and a message
    /// for each of the others. Returns where the result is, which is `to` if that is given.
    pub fn fold(
        &mut self,
        rank: usize,
        ranks: impl Iterator<Item = usize>,
        own: Extent,
        mode: FoldMode,
        mut to: Option<Extent>,
    ) -> Extent {
        let (first, len) = (self.sources.len(), mode.result_bytes(own.len));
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
        if sources.len() == 1 && to.is_none() && !mode.changes_a_lone_source() {
            return own;
        }
        let to = to.unwrap_or_else(|| self.scratch(len));
        if len > 0 {
            self.then(Compute::Fold { sources, to, mode });
        }
        to
    }

    /// Rounds the host's result at this index of the partials, if the device has left that to do.
    /// All the device's folds of a round come first, so that they make one batch.
    pub fn round_device_result(&mut self, rank: usize, staging: StagedReduction, index: usize) {
        if let Some(stage) = staging.after_device().filter(|_| self.folds_on_device) {
            let (ranks, unrounded) = ([rank].into_iter(), self.partials[index]);
            self.partials[index] = self.fold(rank, ranks, unrounded, FoldMode::Call(stage), None);
        }
    }
}

impl FoldMode {
    /// Where a source has the elements that are this range of a plain buffer.
    pub(super) fn source_range(self, plain: Range<usize>) -> Range<usize> {
        match self {
            Self::Call(FoldStage { from, .. }) => {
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
