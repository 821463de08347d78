//! Turns the steps of a plan into copies and folds.

use super::route::Window;
use super::team::Team;
use crate::buffer::{BadRange, Folder, Span};
use crate::plan::{Checked, Piece, Plan, Step};

#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub input: Span<'a>,
    pub output: Span<'a>,
}

pub(crate) struct Mover<'a> {
    pub team: &'a Team,
    pub seq: u64,
    pub windows: &'a [Window],
    pub plan: &'a Plan,
    pub operands: Operands<'a>,
}

impl<'a> Mover<'a> {
    /// Where a piece of `owner` is posted (side 0), or where its result goes (side 1).
    #[inline]
    fn posted(&self, owner: usize, piece: Piece, side: usize) -> Result<Span<'a>, BadRange> {
        let window = &self.windows[owner];
        let at = match window.route.uses_slots() {
            true => self.plan.slot_offset(owner, piece),
            false => piece.at,
        };
        window.span(self.team, owner, self.seq, side)?.part(at, piece.len)
    }

    #[inline]
    fn input_of(&self, owner: usize, piece: Piece) -> Result<Span<'a>, BadRange> {
        match owner == self.team.rank {
            true => self.operands.input.part(piece.at, piece.len),
            false => self.posted(owner, piece, 0),
        }
    }

    #[inline]
    pub fn run(&self, step: Step, call: &Checked, folder: &mut Folder) -> Result<(), BadRange> {
        let (rank, output) = (self.team.rank, self.operands.output);
        match step {
            Step::Publish(piece) => {
                self.input_of(rank, piece)?.copy_to(self.posted(rank, piece, 0)?)
            }
            Step::Fetch { owner, piece, to } => {
                self.input_of(owner, piece)?.copy_to(output.part(to, piece.len)?)
            }
            Step::Collect(piece) => {
                self.posted(rank, piece, 1)?.copy_to(output.part(piece.at, piece.len)?)
            }
            Step::Refill(old, new) => {
                let out = output.part(old.at, old.len)?;
                self.posted(rank, old, 1)?.refill(out, self.input_of(rank, new)?)
            }
            Step::Fold { piece, to } => {
                let mut folding = folder.begin(piece.len);
                if let Some(to) = to {
                    folding.dest(output.part(to, piece.len)?)?;
                }
                for owner in 0..self.team.size() {
                    folding.source(self.input_of(owner, piece)?)?;
                    if owner != rank && self.plan.returns.include(owner) {
                        folding.dest(self.posted(owner, piece, 1)?)?;
                    }
                }
                folding.run(call.fold.ok_or(BadRange)?)
            }
        }
    }
}
