//! Runs the steps of a one-host collective on the calling thread, as copies and reductions.

use allfold_kernels::hands_back;
use allfold_proto::call::Checked;
use allfold_proto::shm::tuning::is_worth_trading;
use allfold_proto::shm::{Block, Piece, Plan, SliceStage, Step, Swap, SwapRound};

use super::route::{Route, Window};
use crate::group::GroupState;
use crate::memory::operands::Operands;
use crate::memory::{BadRange, FoldScratch, Span};

/// The memory that the steps of one call refer to.
pub(crate) struct StepRunner<'a> {
    pub group: &'a GroupState,
    pub seq: u64,
    pub windows: &'a [Window],
    pub plan: &'a Plan,
    pub operands: Operands<'a>,
}

impl<'a> StepRunner<'a> {
    /// Runs one stage of a slice.
    #[inline]
    pub fn run_stage(
        &self,
        (stage, slice): (SliceStage, usize),
        call: &Checked,
        fold_scratch: &mut FoldScratch,
    ) -> Result<(), BadRange> {
        let recorder = &self.group.flight_recorder;
        let began = recorder.begin_stage();
        match self.plan.swaps {
            true => self.run_round(self.plan.round(stage, slice), call, fold_scratch)?,
            false => self.plan.steps(stage, slice, |step| self.run(step, call, fold_scratch))?,
        }
        if let Some(began) = began {
            recorder.end_stage(began, (self.seq, stage.name()), Some(slice), None);
        }
        Ok(())
    }

    /// Where a piece of `owner` is posted (side 0), or where its result goes (side 1).
    #[inline]
    fn posted(&self, owner: usize, piece: Piece, side: usize) -> Result<Span<'a>, BadRange> {
        let window = &self.windows[owner];
        let at = match window.route.uses_slots() {
            true => self.plan.slot_offset(owner, piece),
            false => piece.at,
        };
        window.span(self.group, owner, self.seq, side)?.part(at, piece.len)
    }

    #[inline]
    fn input_of(&self, owner: usize, piece: Piece) -> Result<Span<'a>, BadRange> {
        match owner == self.group.rank {
            true => self.operands.input.part(piece.at, piece.len),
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
    fn run(
        &self,
        step: Step,
        call: &Checked,
        fold_scratch: &mut FoldScratch,
    ) -> Result<(), BadRange> {
        let (rank, output) = (self.group.rank, self.operands.output);
        match step {
            Step::Publish(piece) => {
                let (from, slot) = (self.input_of(rank, piece)?, self.posted(rank, piece, 0)?);
                from.copy_into_slot(slot, self.is_traded(rank, piece))
            }
            Step::Fetch { owner, piece, to } => {
                let (from, to) = (self.input_of(owner, piece)?, output.part(to, piece.len)?);
                match owner != rank && self.is_traded(owner, piece) {
                    true => from.copy_slot_to_output(to, output.len()),
                    false => from.copy_to(to),
                }
            }
            Step::Collect(piece) => {
                let (from, to) = (self.posted(rank, piece, 1)?, output.part(piece.at, piece.len)?);
                from.copy_out_of_slot(to, self.is_traded(rank, piece))
            }
            Step::Refill(old, new) => {
                let out = output.part(old.at, old.len)?;
                self.posted(rank, old, 1)?.trade(out, self.input_of(rank, new)?)
            }
            Step::Fold { piece, to } => {
                let mut folding = fold_scratch.begin(piece.len);
                if let Some(to) = to {
                    folding.dest(output.part(to, piece.len)?)?;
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

    /// Runs one round of a plan in which the ranks swap blocks through each other's slots.
    fn run_round(
        &self,
        round: SwapRound<'_>,
        call: &Checked,
        fold_scratch: &mut FoldScratch,
    ) -> Result<(), BadRange> {
        let Operands { input, output } = self.operands;
        let cut = |span: Span<'a>, block: Block| span.part(block.at, block.len);
        let slot = |swap: Swap| {
            let slots = self.windows[swap.owner].span(self.group, swap.owner, self.seq, 0)?;
            slots.part(swap.at, swap.take.len.max(swap.give.len))
        };
        let [from, to] = round.own();
        let (from, to) = (cut(input, from)?, cut(output, to)?);
        let Some(fold) = call.fold else {
            from.copy_to(to)?;
            return round
                .swaps()
                .try_for_each(|it| slot(it)?.trade(cut(output, it.take)?, cut(input, it.give)?));
        };
        if to.len() > 0 {
            let mut folding = fold_scratch.begin(to.len());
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
