//! Compares the ranks' calls, and lists who called what if they differ.

use std::fmt::Write;
use std::ops::Range;

use super::name::Collective;
use super::signature::{Signature, describe_payload, name_ranks};

#[derive(Clone, Copy)]
pub enum Side {
    Input,
    Output,
}

/// What the ranks have posted for one call.
pub trait Posted {
    fn size(&self) -> usize;
    /// `None` until the rank has entered the call.
    fn signature(&self, rank: usize) -> Option<Signature>;
    fn table(&self, rank: usize, side: Side, peer: usize) -> u64;

    /// The bytes in the block that `rank` has for `peer`, or expects from it.
    fn block(&self, rank: usize, side: Side, peer: usize) -> u64 {
        match self.signature(rank).map_or(0, |signature| signature.bytes) {
            Signature::UNEVEN => self.table(rank, side, peer),
            each => each,
        }
    }
}

/// How the ranks' calls differ.
pub struct Difference {
    /// The ranks whose call is not the most common one, or the two ranks whose blocks differ.
    pub ranks: Vec<usize>,
    /// Indented lines that show each rank's call.
    pub listing: String,
}

/// Compares the calls of the ranks that have entered. Every rank finds the same difference.
pub fn compare(posted: &impl Posted) -> Result<(), Difference> {
    let mut signatures = (0..posted.size()).filter_map(|rank| posted.signature(rank));
    let Some(first) = signatures.next() else {
        return Ok(());
    };
    let mut is_uneven = first.bytes == Signature::UNEVEN;
    let mut has_equal_lengths = true;
    for other in signatures {
        let is_alike = (other.kind, other.shape) == (first.kind, first.shape);
        if !(is_alike || other.is_refusal() && first.is_refusal()) {
            return Err(list_calls(posted));
        }
        is_uneven |= other.bytes == Signature::UNEVEN;
        has_equal_lengths &= other.bytes == first.bytes;
    }
    // In a gather or scatter, only the root knows the lengths of all blocks. So nothing can be
    // compared until it has entered.
    let awaits_root = first.root() < posted.size() && posted.signature(first.root()).is_none();
    match (Pairs::of(first, posted.size()), first.collective()) {
        (Some(pairs), _) if is_uneven => compare_blocks(posted, pairs, first),
        (_, Some(Collective::Gather | Collective::Scatter)) if awaits_root => Ok(()),
        _ if has_equal_lengths => Ok(()),
        _ => Err(list_calls(posted)),
    }
}

/// Which ranks give a block to which, in a call that has blocks.
#[derive(Clone, Copy)]
pub struct Pairs {
    collective: Collective,
    root: usize,
    size: usize,
}

impl Pairs {
    pub fn of(call: Signature, size: usize) -> Option<Self> {
        let collective = call.collective().filter(|it| it.has_blocks() && call.root() < size)?;
        Some(Self { collective, root: call.root(), size })
    }

    pub fn readers(self, from: usize) -> Range<usize> {
        self.partners(from, Collective::Gather, Collective::Scatter)
    }

    pub fn givers(self, to: usize) -> Range<usize> {
        self.partners(to, Collective::Scatter, Collective::Gather)
    }

    fn partners(
        self,
        rank: usize,
        only_root: Collective,
        only_of_root: Collective,
    ) -> Range<usize> {
        match self.collective {
            it if it == only_root => self.root..self.root + 1,
            it if it == only_of_root && rank != self.root => 0..0,
            _ => 0..self.size,
        }
    }

    /// Where the block's length is in the giver's table of inputs, and in the reader's of outputs.
    pub fn entries(self, from: usize, to: usize) -> [usize; 2] {
        match self.collective {
            // These have one split, which says what every rank gives or gets.
            Collective::AllGather => [from, from],
            Collective::ReduceScatter => [to, to],
            _ => [to, from],
        }
    }

    /// The length of the block that `from` gives to `to`, and the length that `to` expects.
    pub fn lengths(self, posted: &impl Posted, from: usize, to: usize) -> [u64; 2] {
        let [given, expected] = self.entries(from, to);
        [posted.block(from, Side::Input, given), posted.block(to, Side::Output, expected)]
    }
}

fn compare_blocks(posted: &impl Posted, pairs: Pairs, call: Signature) -> Result<(), Difference> {
    let has_entered = |&rank: &usize| posted.signature(rank).is_some();
    for from in (0..posted.size()).filter(has_entered) {
        for to in pairs.readers(from).filter(has_entered) {
            let [given, expected] = pairs.lengths(posted, from, to);
            if given != expected {
                let mut listing = list_calls(posted).listing;
                let _ = write!(
                    listing,
                    "\n  rank {from} has {} for rank {to}, which expects {}",
                    describe_payload(call.dtype(), given),
                    describe_payload(call.dtype(), expected),
                );
                let ranks = vec![from.min(to), from.max(to)];
                return Err(Difference { ranks, listing });
            }
        }
    }
    Ok(())
}

#[cold]
fn list_calls(posted: &impl Posted) -> Difference {
    let mut classes: Vec<(Option<Signature>, Vec<usize>)> = Vec::new();
    for rank in 0..posted.size() {
        let signature = posted.signature(rank);
        match classes.iter_mut().find(|class| class.0 == signature) {
            Some(class) => class.1.push(rank),
            None => classes.push((signature, vec![rank])),
        }
    }
    let names: Vec<_> = classes.iter().map(|class| name_ranks(&class.1)).collect();
    let width = names.iter().map(String::len).max().unwrap_or(0);
    let mut listing = String::new();
    for ((signature, _), name) in classes.iter().zip(&names) {
        let call = signature.map_or("not called yet".to_owned(), |call| call.to_string());
        let _ = write!(listing, "\n  {name:width$}  {call}");
    }

    classes.retain(|class| class.0.is_some());
    classes.sort_by_key(|class| class.1.len());
    if matches!(&classes[..], [.., second, largest] if second.1.len() < largest.1.len()) {
        classes.pop();
    }
    let mut ranks: Vec<usize> = classes.into_iter().flat_map(|class| class.1).collect();
    ranks.sort_unstable();
    Difference { ranks, listing }
}
