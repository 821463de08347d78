//! One rank's arguments to a collective, and the checks that need no other rank.

use std::fmt;
use std::ops::Range;

use allfold_kernels::{DType, Fold, Op};

use super::name::{CallName, Collective, Variant};
use super::shape::PackedShape;
use super::shard::shard;
use super::signature::Signature;

/// The number of elements in each rank's block of a buffer, or `None` for blocks of equal length.
pub type Counts<'a> = Option<&'a [usize]>;

/// Why one rank's arguments are invalid.
#[derive(Debug)]
pub struct InvalidCall(Box<str>);

impl InvalidCall {
    #[cold]
    fn new(reason: impl fmt::Display) -> Self {
        Self(reason.to_string().into())
    }
}

impl fmt::Display for InvalidCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

type Result<T> = std::result::Result<T, InvalidCall>;

/// One rank's arguments to a collective, without the buffers.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub collective: Collective,
    /// With the step and the collective, it makes up the [`CallName`].
    pub variant: Variant,
    pub step: u8,
    pub dtype: DType,
    /// The size of an element, which for a type that moves as bytes is not that of `dtype`.
    pub unit: usize,
    pub op: Option<Op>,
    pub root: usize,
    /// For the input and the output. Only an all-to-all has two that differ.
    pub splits: [Counts<'a>; 2],
    pub shape: PackedShape,
}

/// A call that passed the local checks.
#[derive(Clone)]
pub struct Checked {
    pub collective: Collective,
    pub signature: Signature,
    pub fold: Option<Fold>,
    /// This rank's factor in a pre-multiplied sum.
    pub factor: Option<f64>,
    pub reads_input: bool,
    pub writes_output: bool,
    /// Where this rank's own block starts in the input and in the output, in bytes.
    pub own_block_at: [usize; 2],
    pub own_block_bytes: usize,
}

/// One buffer's blocks, in elements.
struct Blocks {
    own: Range<usize>,
    /// Their length, if they all have the same.
    each: Option<usize>,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(name: impl Into<CallName>, dtype: DType, unit: usize) -> Self {
        let CallName { collective, variant, step } = name.into();
        Self {
            collective,
            variant,
            step,
            dtype,
            unit,
            op: None,
            root: 0,
            splits: [None; 2],
            shape: PackedShape::NONE,
        }
    }

    #[inline(always)]
    pub fn name(&self) -> CallName {
        CallName { collective: self.collective, variant: self.variant, step: self.step }
    }

    #[inline]
    pub fn op(self, op: Op) -> Self {
        let op = Some(op);
        Self { op, ..self }
    }

    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    #[inline]
    pub fn split(self, split: Counts<'a>) -> Self {
        self.splits(split, split)
    }

    #[inline]
    pub fn splits(self, input: Counts<'a>, output: Counts<'a>) -> Self {
        let splits = [input, output];
        Self { splits, ..self }
    }

    /// Adds a shape that must be the same on all ranks.
    pub fn shape(self, axes: &[usize]) -> Self {
        Self { shape: PackedShape::of(axes), ..self }
    }

    /// For a call in place on a buffer of `len` elements: the range of its input, and of its
    /// output.
    #[inline(always)]
    pub fn in_place(&self, len: usize, rank: usize, size: usize) -> Result<[Range<usize>; 2]> {
        let own = || Blocks::of(self.splits[0], "buffer", len, rank, size).map(|all| all.own);
        Ok(match self.collective {
            Collective::AllGather => [own()?, 0..len],
            Collective::Gather if rank == self.root => [own()?, 0..len],
            Collective::ReduceScatter => [0..len, own()?],
            Collective::Scatter if rank == self.root => [0..len, own()?],
            _ => [0..len, 0..len],
        })
    }

    /// Validates the arguments. `lens` are the lengths of the input and the output, in elements.
    #[inline(always)]
    pub fn check(&self, lens: [usize; 2], rank: usize, size: usize) -> Result<Checked> {
        use Collective::*;
        if self.root >= size {
            return Err(no_such_root(self.root, size));
        }
        let fold = self.op.map(|op| Fold::new(self.dtype, op));
        let fold = fold.transpose().map_err(InvalidCall::new)?;
        if let Some(op @ (Op::Avg | Op::PremulSum(_))) = self.op
            && self.variant.is_scan()
        {
            return Err(InvalidCall::new(format_args!("{op} is not defined for a scan")));
        }
        let is_root = rank == self.root;
        let reads_input = is_root || !matches!(self.collective, Broadcast | Scatter);
        let writes_output = is_root || !matches!(self.collective, Reduce | Gather);

        // An operand that holds no blocks counts as this rank's own block.
        let input = match reads_input && self.collective.cuts_input() {
            true => Blocks::of(self.splits[0], "input", lens[0], rank, size)?,
            false => Blocks::one(lens[0]),
        };
        let output = match writes_output && matches!(self.collective, AllGather | Gather | AllToAll)
        {
            true => Blocks::of(self.splits[1], "output", lens[1], rank, size)?,
            false => Blocks::one(lens[1]),
        };
        let each = match (reads_input, writes_output) {
            (true, false) => input.each,
            (false, _) => output.each,
            _ if input.own.len() != output.own.len() => {
                return Err(unequal(self.collective, input.own.len(), output.own.len()));
            }
            _ => input.each.and(output.each),
        };
        let bytes = each.map_or(Signature::UNEVEN, |len| (len * self.unit) as u64);
        Ok(Checked {
            collective: self.collective,
            signature: Signature {
                shape: self.shape,
                ..Signature::new(self.name(), self.dtype, self.op, self.root, bytes)
            },
            fold,
            factor: match self.op {
                Some(Op::PremulSum(factor)) => Some(factor),
                _ => None,
            },
            reads_input,
            writes_output,
            own_block_at: [input.own.start * self.unit, output.own.start * self.unit],
            own_block_bytes: input.own.len() * self.unit,
        })
    }

    /// [`check`](Self::check) for a call whose data another library moves, and which may so have any
    /// op. It runs as a barrier that compares this call's signature.
    pub fn check_external(&self, lens: [usize; 2], rank: usize, size: usize) -> Result<Checked> {
        let Checked { signature, own_block_bytes, .. } =
            Self { op: None, ..*self }.check(lens, rank, size)?;
        let signature = signature.external(self.op);
        Ok(Checked { signature, own_block_bytes, ..Checked::refusal(self.collective) })
    }

    /// What a rank with uneven blocks posts: the bytes in each block of its input, then in each
    /// block of its output. Empty for even blocks.
    #[inline]
    pub fn tables(&self, checked: &Checked, size: usize) -> impl Iterator<Item = u64> {
        let is_uneven = checked.signature.bytes == Signature::UNEVEN;
        let entries = if is_uneven { 2 * size } else { 0 };
        (0..entries).map(move |entry| match self.splits[entry / size] {
            Some(counts) => (counts[entry % size] * self.unit) as u64,
            None => checked.own_block_bytes as u64,
        })
    }
}

impl Checked {
    /// Whether other ranks, if there are any, need some of this rank's input.
    #[inline(always)]
    pub fn gives(&self, folds_whole: bool) -> bool {
        let only_takes = match self.collective {
            Collective::Gather => self.writes_output,
            Collective::Reduce => self.writes_output && folds_whole,
            _ => false,
        };
        self.reads_input && !only_takes
    }

    /// The bytes of this rank's input that no other rank needs.
    #[inline(always)]
    pub fn unposted(&self, folds_whole: bool, rank: usize, size: usize) -> Range<usize> {
        match self.collective {
            it if it.cuts_input() => {
                self.own_block_at[0]..self.own_block_at[0] + self.own_block_bytes
            }
            Collective::AllReduce | Collective::Reduce if !folds_whole => {
                shard(self.own_block_bytes, rank, size)
            }
            _ => 0..0,
        }
    }

    /// The stand-in for a call that this rank has refused. It runs as a barrier, so that the other
    /// ranks learn of the refusal and do not wait.
    pub fn refusal(name: impl Into<CallName>) -> Self {
        Self {
            collective: Collective::Barrier,
            signature: Signature::refusal(name.into()),
            fold: None,
            factor: None,
            reads_input: false,
            writes_output: false,
            own_block_at: [0; 2],
            own_block_bytes: 0,
        }
    }
}

impl Blocks {
    #[inline]
    fn one(len: usize) -> Self {
        Self { own: 0..len, each: Some(len) }
    }

    #[inline(always)]
    fn of(split: Counts<'_>, operand: &str, len: usize, rank: usize, size: usize) -> Result<Self> {
        match (split, len / size) {
            (Some(counts), _) => Self::counted(counts, operand, len, rank, size),
            (None, each) if each * size == len => {
                Ok(Self { own: rank * each..(rank + 1) * each, each: Some(each) })
            }
            (None, _) => Err(indivisible(operand, len, size)),
        }
    }

    fn counted(
        counts: &[usize],
        operand: &str,
        len: usize,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        if counts.len() != size {
            return Err(InvalidCall::new(format_args!(
                "the {operand} is split into {} blocks, but the group has {size} ranks",
                counts.len()
            )));
        }
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        if total != len as u128 {
            return Err(InvalidCall::new(format_args!(
                "the {operand} has {len} elements, but its blocks add up to {total}"
            )));
        }
        let start = counts[..rank].iter().sum();
        Ok(Self {
            own: start..start + counts[rank],
            each: counts.iter().all(|&c| c == counts[0]).then_some(counts[0]),
        })
    }
}

#[cold]
fn indivisible(operand: &str, len: usize, size: usize) -> InvalidCall {
    InvalidCall::new(format_args!(
        "the {operand} has {len} elements, which do not split evenly over {size} ranks"
    ))
}

#[cold]
fn unequal(collective: Collective, input: usize, output: usize) -> InvalidCall {
    let part = match collective.has_blocks() {
        true => "this rank's own block has length",
        false => "the length is",
    };
    InvalidCall::new(format_args!("{part} {input} in the input, but {output} in the output"))
}

#[cold]
fn no_such_root(root: usize, size: usize) -> InvalidCall {
    InvalidCall::new(format_args!("the root is {root}, but the ranks are 0 to {}", size - 1))
}
