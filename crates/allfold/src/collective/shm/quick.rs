//! A short cut for small one-host collectives, whose time is one cache miss plus our overhead.
//!
//! It posts exactly what `ShmRun` would, and does nothing else until all ranks have posted. So it
//! can give up whenever it meets anything unusual, such as a slow peer or a signature that differs,
//! and `ShmRun` continues from the posted call.

use allfold_kernels::{DType, hands_back};
use allfold_proto::call::{Checked, Collective};
use allfold_proto::shm::tuning;
use allfold_proto::shm::tuning::{CELL_BYTES, CLAIMED_BYTES, INLINE_BYTES, LEAST_TREE_RANKS};

use super::route::Route;
use crate::group::GroupState;
use crate::group::polling::SPINS;
use crate::memory::operands::Operands;
use crate::memory::{BadRange, SmallFold, Span};

/// Runs the whole collective, or gives up and returns `None` with the output untouched. All earlier
/// collectives of the group must have ended on this rank.
#[inline(always)]
pub(crate) fn collective(
    group: &GroupState,
    seq: u64,
    call: &Checked,
    operands: Operands<'_>,
) -> Option<()> {
    let (size, block) = (group.size(), call.signature.bytes as usize);
    let posted_bytes = block.checked_mul(if call.collective.cuts_input() { size } else { 1 })?;
    let is_sharded = matches!(call.collective, Collective::AllReduce | Collective::Reduce)
        && !tuning::folds_whole(call.collective, block, size, false);
    let is_plain = posted_bytes <= CELL_BYTES
        && !is_sharded
        && call.factor.is_none()
        && !call.signature.is_scan()
        && !group.is_oversubscribed
        && !group.flight_recorder.is_detailed()
        && group.mailboxes.len() == size
        && (2..LEAST_TREE_RANKS).contains(&size);
    if !is_plain || group.must_fail(seq) {
        return None;
    }
    let trades = tuning::is_worth_trading(block) && call.collective.is_pairwise(size, true);
    let exchange = Exchange { group, seq, call, operands, posted_bytes, trades };
    // A copy takes any span, but a small fold only contiguous ones.
    let is_foldable = |span: Span<'_>| span.narrowed().is_contiguous();
    let is_flat = operands.input.is_contiguous() && operands.output.is_contiguous();
    if !is_flat
        && call.fold.is_some()
        && !(is_foldable(operands.output) && exchange.block_of(group.rank).is_ok_and(is_foldable))
    {
        return None;
    }
    let gives = call.gives(true);
    exchange.post(gives).ok()?;
    exchange.await_peers()?;
    group.mailbox().cell(seq + 1).claim_head();
    if call.writes_output {
        exchange.serve().ok()?;
    }
    if gives && !trades && (INLINE_BYTES + 1..=2 * CLAIMED_BYTES).contains(&posted_bytes) {
        // All ranks have entered this call, so nobody reads this rank's other cell any more.
        exchange.payload(group.rank, seq + 1).part(0, posted_bytes).ok()?.prefetch_for_writing();
    }
    Some(())
}

/// Ends an even broadcast or scatter whose root has its input in its cell. It reads no other cell.
pub(super) fn fetch_from_root(
    group: &GroupState,
    seq: u64,
    call: &Checked,
    operands: Operands<'_>,
) -> Result<(), BadRange> {
    let blocks = if call.collective.cuts_input() { group.size() } else { 1 };
    let posted_bytes = call.signature.bytes as usize * blocks;
    Exchange { group, seq, call, operands, posted_bytes, trades: false }.serve()
}

#[derive(Clone, Copy)]
struct Exchange<'a> {
    group: &'a GroupState,
    seq: u64,
    call: &'a Checked,
    operands: Operands<'a>,
    /// The length of each input that is posted.
    posted_bytes: usize,
    /// See [`Span::trade`].
    trades: bool,
}

impl<'a> Exchange<'a> {
    #[inline(always)]
    fn payload(self, rank: usize, seq: u64) -> Span<'a> {
        let cell = self.group.mailboxes[rank].cell(seq);
        if self.posted_bytes <= INLINE_BYTES { cell.inline() } else { cell.payload() }
    }

    #[inline(always)]
    fn post(self, gives: bool) -> Result<(), BadRange> {
        let Self { group, seq, call, operands: Operands { input, .. }, .. } = self;
        let is_inline = !gives || self.posted_bytes <= INLINE_BYTES;
        if gives {
            let own = if is_inline { 0..0 } else { call.unposted(true, group.rank, group.size()) };
            input.copy_around(own, self.payload(group.rank, seq), self.trades)?;
        }
        let route = if is_inline { Route::Inline } else { Route::Cell };
        route.post(group.mailbox().cell(seq), call.signature, None);
        Ok(())
    }

    /// Waits briefly for every peer to post the same call, with its input in the cell.
    #[inline(always)]
    fn await_peers(self) -> Option<()> {
        let mut spins = 0;
        for rank in self.group.others() {
            loop {
                match Route::unlent_signature_in(self.group.mailboxes[rank].cell(self.seq)) {
                    Some(signature) if signature == self.call.signature => break,
                    None if spins < SPINS => spins += 1,
                    _ => return None,
                }
                std::hint::spin_loop();
            }
        }
        Some(())
    }

    /// The block of the input of `rank` that this rank needs.
    #[inline(always)]
    fn block_of(self, rank: usize) -> Result<Span<'a>, BadRange> {
        let Self { group, seq, call, operands, .. } = self;
        let len = call.signature.bytes as usize;
        let at = if call.collective.cuts_input() { group.rank * len } else { 0 };
        if rank == group.rank { operands.input } else { self.payload(rank, seq) }.part(at, len)
    }

    #[inline(always)]
    fn fetch(self, rank: usize, to: Span<'_>) -> Result<(), BadRange> {
        self.block_of(rank)?.copy_out_of_slot(to, self.trades && rank != self.group.rank)
    }

    #[inline(always)]
    fn serve(self) -> Result<(), BadRange> {
        let Self { group, call, operands: Operands { output, .. }, .. } = self;
        let len = call.signature.bytes as usize;
        match call.collective {
            Collective::Barrier => {}
            Collective::AllReduce | Collective::Reduce | Collective::ReduceScatter => {
                let mut folding = SmallFold::new(len);
                folding.dest(output)?;
                for rank in 0..group.size() {
                    let block = self.block_of(rank)?;
                    folding.source(block)?;
                    if self.trades && rank != group.rank && hands_back() {
                        folding.dest(block)?;
                    }
                }
                folding.run(call.fold.ok_or(BadRange)?)?;
            }
            Collective::Broadcast | Collective::Scatter => {
                self.fetch(call.signature.root(), output)?
            }
            Collective::AllGather | Collective::Gather | Collective::AllToAll => {
                for rank in 0..group.size() {
                    self.fetch(rank, output.part(rank * len, len)?)?;
                }
            }
        }
        if call.signature.has_dtype(DType::Bool) {
            output.make_bools_valid();
        }
        Ok(())
    }
}
