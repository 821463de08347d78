//! Walks one rank's plan, and counts the cache lines that come to its core from others.

use std::convert::Infallible;

use super::cells::Cells;
use crate::plan::tuning::{self, CELL_BYTES, INLINE_BYTES};
use crate::plan::{Next, Peers, Pipeline, Plan, Posted, Slots, Stage, Step, blocks_agree};

const CACHE_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Traffic {
    /// Lines of input or of results. A slot that is filled again has to come back first.
    pub data_lines: usize,
    /// Lines of signatures, tables and counts.
    pub control_lines: usize,
    /// What its copies and folds read.
    pub bytes: usize,
}

/// Peers that are always ready. Each count that a rank needs of them is fetched once.
struct Ready {
    /// How many ranks post each of the two counts, and the last value that was needed.
    counts: [(usize, usize); 2],
    lines: usize,
}

impl Ready {
    fn fetch(&mut self, which: usize, slices: usize) -> bool {
        let (ranks, seen) = &mut self.counts[which];
        if std::mem::replace(seen, slices.max(*seen)) < slices {
            self.lines += *ranks;
        }
        true
    }
}

impl Peers for Ready {
    fn have_published(&mut self, slices: usize) -> bool {
        self.fetch(0, slices)
    }

    fn have_served(&mut self, slices: usize) -> bool {
        self.fetch(1, slices)
    }
}

/// For private memory, with a core for each rank.
pub(super) fn count(cells: &Cells, rank: usize) -> Traffic {
    let (call, size) = (&cells.calls[rank], cells.size());
    let whole = tuning::folds_whole(call.collective, cells.input_bytes[rank], size, false);
    let posted =
        |rank: usize| if cells.calls[rank].gives(whole) { cells.input_bytes[rank] } else { 0 };
    let has_slots = |rank| posted(rank) > CELL_BYTES;
    let with_slots = (0..size).filter(|&rank| has_slots(rank)).count();
    let piece = tuning::best_piece(Plan::columns(call.collective, whole, size), false, CACHE_BYTES);

    let is_unanimous = (0..size).all(|peer| cells.signature(peer) == Some(call.signature));
    assert!(is_unanimous && call.signature.is_even() || blocks_agree(cells, rank, call.signature));
    let mut plan = Plan::new(rank, size);
    let slots = Slots { piece, may_swap: with_slots == size, overlap: with_slots > 0 };
    plan.prepare(call, whole, slots, cells);

    let mut traffic = Traffic::default();
    let mut note = |crossing: usize, read: usize| {
        traffic.data_lines += crossing.div_ceil(64);
        traffic.bytes += read;
    };
    // An inline payload comes with the signature.
    let crossing =
        |owner, len| if owner == rank || posted(owner) <= INLINE_BYTES { 0 } else { len };
    if !has_slots(rank) && posted(rank) > INLINE_BYTES {
        let bytes = posted(rank) - call.unposted(whole, rank, size).len();
        note(bytes, bytes);
    }
    let collects = plan.returns.include(rank);
    let mut pipeline =
        Pipeline::new(plan.slices, has_slots(rank), collects, collects || has_slots(rank));
    let publishers = with_slots - usize::from(has_slots(rank));
    let mut peers = Ready { counts: [(publishers, 0), (size - 1, 0)], lines: 0 };
    while let Next::Run(stage, slice) = pipeline.next(&mut peers) {
        if plan.swaps {
            let round = plan.round(stage, slice);
            note(0, round.own()[0].len);
            for swap in round.swaps() {
                // At the start of a call, a rank has the slots that it collected last.
                let visited =
                    if stage == Stage::Publish { 0 } else { swap.take.len.max(swap.give.len) };
                note(visited, swap.take.len + swap.give.len);
            }
            continue;
        }
        let Ok(()) = plan.steps::<Infallible>(stage, slice, |step| {
            match step {
                Step::Publish(piece) => note(if collects { 0 } else { piece.len }, piece.len),
                Step::Fetch { owner, piece, .. } => note(crossing(owner, piece.len), piece.len),
                Step::Fold { piece, .. } => {
                    (0..size).for_each(|owner| note(crossing(owner, piece.len), piece.len))
                }
                Step::Collect(piece) => note(piece.len, piece.len),
                Step::Refill(old, new) => note(old.len, old.len + new.len),
            }
            Ok(())
        });
    }
    Traffic { control_lines: cells.take_lines_read(rank) + peers.lines, ..traffic }
}
