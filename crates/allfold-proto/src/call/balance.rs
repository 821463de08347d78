//! Checks that uneven blocks match, by reading only a few words from each rank.
//!
//! To compare all pairs, each of n ranks would read n² lengths. So each rank compares only the
//! blocks that it receives, and posts a *balance*: the sum of the hashes of the blocks that it
//! gives, minus the hashes of those that it expects. The balances of matching calls add up to zero.
//!
//! One wrong length always shows. Several cancel out with a chance of 2⁻⁶⁴, and even then the ranks
//! that receive those blocks notice.

use super::matching::{Pairs, Posted, Side};
use super::signature::Signature;

/// What a rank with uneven blocks posts beside their lengths.
#[derive(Clone, Copy)]
pub struct Summary {
    /// The longest block of its input.
    pub longest: u64,
    pub balance: u64,
}

/// Posted calls that include each rank's [`Summary`], so that nobody has to read all lengths.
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

/// Whether all ranks made the same call with matching blocks, as far as `rank` can see. All ranks
/// must have entered the call. If it returns false, [`compare`](super::compare) says why.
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
