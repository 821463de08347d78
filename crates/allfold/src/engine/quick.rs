//! A short cut for the small blocking all-reduce, whose time is one cache miss plus our overhead.
//!
//! It posts exactly what `Run` would, and keeps no state. So whenever it meets anything unusual,
//! such as a slow peer or a signature that differs, it gives up, and `Run` starts from the top.

use super::mover::Operands;
use super::route::Route;
use super::team::Team;
use crate::buffer::{BadRange, FEW_SOURCES, Span, fold_few};
use crate::plan::tuning::{self, INLINE_BYTES};
use crate::plan::{Checked, Collective};

/// Looks at the peers' cells before a blocking call settles into a proper wait.
pub(super) const SPINS: u32 = 128;

/// Returns `None` if it gave up, with the output untouched. It must be the call's turn.
#[inline(always)]
pub(super) fn all_reduce(
    team: &Team,
    seq: u64,
    call: &Checked,
    operands: Operands<'_>,
) -> Option<()> {
    let (bytes, size) = (operands.input.len(), team.size());
    let is_plain = call.collective == Collective::AllReduce
        && call.factor.is_none()
        && !team.is_crowded
        && team.mailboxes.len() == size
        && (2..=FEW_SOURCES).contains(&size)
        && tuning::folds_whole(call.collective, bytes, size, false)
        && operands.input.is_contiguous()
        && operands.output.is_contiguous();
    if !is_plain || team.dooms(seq) {
        return None;
    }
    let is_inline = bytes <= INLINE_BYTES;
    operands.input.copy_to(payload(team, team.rank, bytes, seq).ok()?).ok()?;
    let route = if is_inline { Route::Inline } else { Route::Cell };
    route.post(team.mailbox().cell(seq), call.signature, None);

    let mut spins = 0;
    for (_, mailbox) in team.mailboxes.iter().enumerate().filter(|&(rank, _)| rank != team.rank) {
        loop {
            match Route::signature_in(mailbox.cell(seq)) {
                Some(signature) if signature == call.signature => break,
                None if spins < SPINS => spins += 1,
                _ => return None,
            }
            std::hint::spin_loop();
        }
    }
    team.mailbox().cell(seq + 1).claim_head();
    let source =
        |rank| if rank == team.rank { Ok(operands.input) } else { payload(team, rank, bytes, seq) };
    fold_few(call.fold?, size, source, operands.output).ok()?;
    if !is_inline {
        // All have entered this call, so nobody reads the other cell any more.
        payload(team, team.rank, bytes, seq + 1).ok()?.claim();
    }
    Some(())
}

#[inline(always)]
fn payload(team: &Team, rank: usize, bytes: usize, seq: u64) -> Result<Span<'_>, BadRange> {
    let cell = team.mailboxes[rank].cell(seq);
    if bytes <= INLINE_BYTES { cell.inline() } else { cell.payload() }.part(0, bytes)
}
