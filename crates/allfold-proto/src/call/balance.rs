//! Shows that uneven blocks match, with a few words from each rank.
//!
//! Comparing all pairs would have each of n ranks read n² lengths. So each rank compares only the
//! blocks that it gets, and posts a *balance*: the hashes of the blocks that it gives, less the
//! hashes of those that it expects. The balances of matching calls add up to zero. One wrong length
//! always shows, and several hide each other with a chance of 2⁻⁶⁴, from third ranks alone.

use super::matching::{Pairs, Posted, Side};
use super::signature::Signature;

/// What a rank with uneven blocks posts beside their lengths.
#[derive(Clone, Copy)]
pub struct Summary {
    /// The longest block of its input.
    pub longest: u64,
    pub balance: u64,
}

/// Calls whose uneven blocks need not all be read.
pub trait Summarised: Posted {
    fn summary(&self, rank: usize) -> Summary;
    /// The bytes of `rank`'s input that come before its block for `peer`.
    fn input_before(&self, rank: usize, peer: usize) -> u64;
}

impl Summary {
    /// `block` gives the lengths in the rank's table.
    pub fn of(
        call: Signature,
        rank: usize,
        size: usize,
        block: impl Fn(Side, usize) -> u64,
    ) -> Self {
        let mut summary = Self { longest: 0, balance: 0 };
        let Some(pairs) = Pairs::of(call, size) else { return summary };
        for to in pairs.readers(rank) {
            let bytes = block(Side::Input, pairs.entries(rank, to)[0]);
            summary.longest = summary.longest.max(bytes);
            summary.balance = summary.balance.wrapping_add(hash(rank, to, bytes));
        }
        for from in pairs.givers(rank) {
            let bytes = block(Side::Output, pairs.entries(from, rank)[1]);
            summary.balance = summary.balance.wrapping_sub(hash(from, rank, bytes));
        }
        summary
    }
}

/// For one pair, no two lengths have the same hash.
fn hash(from: usize, to: usize, bytes: u64) -> u64 {
    let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(mix(bytes) ^ mix(mix((from as u64) << 32 | to as u64))))
}

/// Once all ranks have entered: whether they made the same call on blocks, as `rank` sees it. If
/// not, [`compare`](super::compare) tells why.
pub fn blocks_agree(posted: &impl Summarised, rank: usize, call: Signature) -> bool {
    let size = posted.size();
    let Some(pairs) = Pairs::of(call, size) else { return false };
    let balance = |peer: usize| {
        let theirs = posted.signature(peer)?;
        ((theirs.kind, theirs.shape) == (call.kind, call.shape)).then(|| match theirs.is_even() {
            true => Summary::of(theirs, peer, size, |_, _| theirs.bytes).balance,
            false => posted.summary(peer).balance,
        })
    };
    let is_as_expected = |from| {
        let [given, expected] = pairs.lengths(posted, from, rank);
        given == expected
    };
    (0..size).try_fold(0u64, |sum, peer| Some(sum.wrapping_add(balance(peer)?))) == Some(0)
        && pairs.givers(rank).all(is_as_expected)
}
