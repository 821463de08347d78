//! Runs the steps of a one-host collective, as copies and reductions.
//!
//! If the rank has helper threads, each thread takes the same range of every piece, and runs all
//! steps of the stage on that *share*. Folds work element by element, so no bit depends on the shares.

use std::ops::Range;

use allfold_kernels::{NON_TEMPORAL_BYTES, Reduction, hands_back};
use allfold_proto::call::{Checked, Collective};
use allfold_proto::shm::tuning::{LEAST_SHARE_BYTES, LEAST_THREADED_BYTES, is_worth_trading};
use allfold_proto::shm::{Block, Piece, Plan, SliceStage, Step, Swap, SwapRound};

use super::route::{Route, Window};
use crate::group::GroupState;
use crate::memory::operands::Operands;
use crate::memory::{BadRange, FoldScratch, ScanScratch, Span};
use crate::sync::{AtomicBool, Mutex, Ordering};

/// Shares start on a pair of cache lines, and so on an element.
const SHARE_ALIGNMENT: usize = 128;

/// The most threads that a call on these operands uses.
#[inline]
pub(super) fn threads_for(group: &GroupState, Operands { input, output }: Operands<'_>) -> usize {
    let is_large = input.len().max(output.len()) >= LEAST_THREADED_BYTES;
    if is_large { group.context.thread_pool.threads() } else { 1 }
}

/// What one thread keeps between calls.
struct Scratch {
    folds: FoldScratch,
    scans: ScanScratch,
}

/// The lists that folds need, so that no call allocates.
pub(super) struct Workspace {
    /// For a call on one thread, which takes no lock.
    alone: Scratch,
    /// One for each thread.
    shares: Vec<Mutex<Scratch>>,
}

impl Workspace {
    pub fn new(group: &GroupState) -> Self {
        let new =
            || Scratch { folds: FoldScratch::new(group.size()), scans: ScanScratch::default() };
        let shares = (0..group.context.thread_pool.threads()).map(|_| Mutex::new(new()));
        Self { alone: new(), shares: shares.collect() }
    }

    /// Sets each rank's factor, for a pre-multiplied sum.
    pub fn set_factors(&mut self, factor_of: impl Fn(usize) -> f64) {
        self.alone.folds.factors.iter_mut().zip(0..).for_each(|(it, rank)| *it = factor_of(rank));
        self.shares
            .iter()
            .for_each(|it| it.lock().folds.factors.clone_from(&self.alone.folds.factors));
    }
}

/// The memory that the steps of one call refer to.
pub(super) struct StepRunner<'a> {
    group: &'a GroupState,
    seq: u64,
    windows: &'a [Window],
    plan: &'a Plan,
    operands: Operands<'a>,
    /// The bytes of each piece that it moves.
    share: Range<usize>,
}

/// Lets several threads each take a share of a stage.
struct Shares<'a>(&'a StepRunner<'a>);

// SAFETY: the spans are all that keeps a runner from being `Sync`. A thread touches only its share
// of each piece. Two pieces of a call are either the same bytes or disjoint, so shares are disjoint.
unsafe impl Sync for Shares<'_> {}

impl<'a> Shares<'a> {
    fn of(&self, share: Range<usize>) -> StepRunner<'a> {
        StepRunner { share, ..*self.0 }
    }
}

impl<'a> StepRunner<'a> {
    #[inline]
    pub fn new(
        (group, seq): (&'a GroupState, u64),
        windows: &'a [Window],
        plan: &'a Plan,
        operands: Operands<'a>,
    ) -> Self {
        Self { group, seq, windows, plan, operands, share: 0..usize::MAX }
    }

    /// Runs one stage of a slice.
    #[inline]
    pub fn run_stage(
        &self,
        (stage, slice): (SliceStage, usize),
        call: &Checked,
        workspace: &mut Workspace,
    ) -> Result<(), BadRange> {
        let recorder = &self.group.flight_recorder;
        let began = recorder.begin_stage();
        let longest = self.plan.piece.min(self.plan.longest);
        match threads_for(self.group, self.operands).min(longest / LEAST_SHARE_BYTES) {
            0 | 1 => self.run_share((stage, slice), call, &mut workspace.alone)?,
            threads => {
                self.run_shares((stage, slice), call, longest, &workspace.shares[..threads])?
            }
        }
        if let Some(began) = began {
            recorder.end_stage(began, (self.seq, stage.name()), Some(slice), None);
        }
        Ok(())
    }

    /// Runs a stage on one thread for each of `scratches`. No piece is longer than `longest`.
    fn run_shares(
        &self,
        stage: (SliceStage, usize),
        call: &Checked,
        longest: usize,
        scratches: &[Mutex<Scratch>],
    ) -> Result<(), BadRange> {
        let (shares, has_failed) = (Shares(self), AtomicBool::new(false));
        let length = longest.div_ceil(scratches.len()).next_multiple_of(SHARE_ALIGNMENT);
        self.group.context.thread_pool.run(scratches.len(), &|index| {
            let end = if index + 1 == scratches.len() { usize::MAX } else { (index + 1) * length };
            let runner = shares.of(index * length..end);
            if runner.run_share(stage, call, &mut scratches[index].lock()).is_err() {
                has_failed.store(true, Ordering::Relaxed);
            }
        });
        if has_failed.load(Ordering::Relaxed) { Err(BadRange) } else { Ok(()) }
    }

    fn run_share(
        &self,
        (stage, slice): (SliceStage, usize),
        call: &Checked,
        scratch: &mut Scratch,
    ) -> Result<(), BadRange> {
        match self.plan.swaps {
            true => self.run_round(self.plan.round(stage, slice), call, scratch),
            false => self.plan.steps(stage, slice, |step| self.run(step, call, scratch)),
        }
    }

    /// This runner's share of the piece with `len` bytes from `at`.
    #[inline]
    fn cut(&self, span: Span<'a>, at: usize, len: usize) -> Result<Span<'a>, BadRange> {
        let (start, end) = (self.share.start.min(len), self.share.end.min(len));
        span.part(at, len)?.part(start, end - start)
    }

    /// Where a piece of `owner` is posted (side 0), or where its result goes (side 1).
    #[inline]
    fn posted(&self, owner: usize, piece: Piece, side: usize) -> Result<Span<'a>, BadRange> {
        let window = &self.windows[owner];
        let at = match window.route.uses_slots() {
            true => self.plan.slot_offset(owner, piece),
            false => piece.at,
        };
        self.cut(window.span(self.group, owner, self.seq, side)?, at, piece.len)
    }

    #[inline]
    fn input_of(&self, owner: usize, piece: Piece) -> Result<Span<'a>, BadRange> {
        match owner == self.group.rank {
            true => self.cut(self.operands.input, piece.at, piece.len),
            false => self.posted(owner, piece, 0),
        }
    }

    /// Whether to move a piece with [`Span::trade`]. That needs staging memory that has no other
    /// reader, and a piece that is long enough to gain from it.
    #[inline]
    fn is_traded(&self, owner: usize, piece: Piece) -> bool {
        let is_staged = !matches!(self.windows[owner].route, Route::Shared(_));
        self.plan.is_pairwise && is_staged && is_worth_trading(piece.len)
    }

    #[inline]
    fn run(&self, step: Step, call: &Checked, scratch: &mut Scratch) -> Result<(), BadRange> {
        let (rank, output) = (self.group.rank, self.operands.output);
        match step {
            Step::Publish(piece) => {
                let (from, slot) = (self.input_of(rank, piece)?, self.posted(rank, piece, 0)?);
                from.copy_into_slot(slot, self.is_traded(rank, piece))
            }
            Step::Fetch { owner, piece, to } => {
                let (from, to) = (self.input_of(owner, piece)?, self.cut(output, to, piece.len)?);
                match owner != rank && self.is_traded(owner, piece) {
                    true => from.copy_slot_to_output(to, output.len()),
                    false => from.copy_to(to),
                }
            }
            Step::Collect(piece) => {
                let (from, to) =
                    (self.posted(rank, piece, 1)?, self.cut(output, piece.at, piece.len)?);
                from.copy_out_of_slot(to, self.is_traded(rank, piece))
            }
            Step::Refill(old, new) => {
                let out = self.cut(output, old.at, old.len)?;
                self.posted(rank, old, 1)?.trade_within(
                    output.len(),
                    out,
                    self.input_of(rank, new)?,
                )
            }
            Step::Fold { piece, to } if call.signature.is_scan() => {
                let own = self.cut(output, to.ok_or(BadRange)?, piece.len)?;
                self.scan(piece, own, call, &mut scratch.scans)
            }
            Step::Fold { piece, to } => {
                let mut folding = scratch.folds.begin(self.input_of(rank, piece)?.len());
                if let Some(to) = to {
                    folding.dest(self.cut(output, to, piece.len)?)?;
                }
                for owner in 0..self.group.size() {
                    folding.source(self.input_of(owner, piece)?)?;
                    // A slot gets the result even if its owner doesn't: see `Span::trade`.
                    let is_handed_back = || self.is_traded(owner, piece) && hands_back();
                    if owner != rank && (self.plan.returns.include(owner) || is_handed_back()) {
                        folding.dest(self.posted(owner, piece, 1)?)?;
                    }
                }
                folding.run(call.fold.ok_or(BadRange)?)
            }
        }
    }

    /// Scans a piece of every rank, and gives each its result. If the call is not sharded, it stops at
    /// this rank, whose result goes to `own`.
    #[inline(never)]
    fn scan(
        &self,
        piece: Piece,
        own: Span<'a>,
        Checked { signature, .. }: &Checked,
        scratch: &mut ScanScratch,
    ) -> Result<(), BadRange> {
        let (rank, ranks) = (self.group.rank, self.group.size());
        let is_sharded = self.plan.returns.include(rank);
        let operand = |owner| {
            let dest = match owner == rank {
                true => Some(own),
                false => is_sharded.then(|| self.posted(owner, piece, 1)).transpose()?,
            };
            Ok((self.input_of(owner, piece)?, dest))
        };
        let call =
            Reduction { dtype: signature.dtype(), op: signature.op().ok_or(BadRange)?, ranks };
        let count = if is_sharded { ranks } else { rank + 1 };
        scratch.run((call, signature.is_exclusive_scan()), count, operand)
    }

    /// Runs one round of a plan in which the ranks swap blocks through each other's slots.
    fn run_round(
        &self,
        round: SwapRound<'_>,
        call: &Checked,
        scratch: &mut Scratch,
    ) -> Result<(), BadRange> {
        let Operands { input, output } = self.operands;
        let cut = |span: Span<'a>, block: Block| self.cut(span, block.at, block.len);
        let slot = |swap: Swap| {
            let slots = self.windows[swap.owner].span(self.group, swap.owner, self.seq, 0)?;
            self.cut(slots, swap.at, swap.take.len.max(swap.give.len))
        };
        let [from, to] = round.own();
        let (from, to) = (cut(input, from)?, cut(output, to)?);
        if call.collective == Collective::AllGather && output.len() >= NON_TEMPORAL_BYTES {
            // With non-temporal stores, this copy would be many times slower for NumPy's arrays.
            from.copy_to(to)?;
            // Two passes, the first of them non-temporal, take 7 to 19% less time than one trade.
            return round.swaps().try_for_each(|it| {
                slot(it)?.copy_slot_to_output(cut(output, it.take)?, output.len())?;
                slot(it)?.trade(Span::EMPTY, cut(input, it.give)?)
            });
        }
        let Some(fold) = call.fold else {
            from.copy_to(to)?;
            return round.swaps().try_for_each(|it| {
                slot(it)?.trade_within(output.len(), cut(output, it.take)?, cut(input, it.give)?)
            });
        };
        if to.len() > 0 {
            let mut folding = scratch.folds.begin(to.len());
            folding.dest(to)?;
            for rank in 0..self.group.size() {
                let is_own = rank == self.group.rank;
                folding.source(if is_own {
                    from
                } else {
                    slot(round.with(rank))?.part(0, to.len())?
                })?;
            }
            folding.run(fold)?;
        }
        round.swaps().try_for_each(|it| slot(it)?.trade(Span::EMPTY, cut(input, it.give)?))
    }
}
