//! Finds the memory that a step's collective reads and writes. A list of tensors is used where it
//! lies, if the core can do that.

use std::borrow::Cow;

use allfold::Split;
use allfold::bindings::{Arguments, Collective, Data, Region};

use super::options::Options;
use super::plan::{Operand, Plan, Step};

pub(super) enum Memory<'a> {
    Absent,
    Direct(Cow<'a, Region>),
    /// The operand has to be copied to a flat tensor, or back from one.
    NeedsCopy,
}

/// A step's input and output.
pub(super) struct StepMemory<'a> {
    pub step: &'a Step,
    pub sides: [Memory<'a>; 2],
}

impl<'a> Memory<'a> {
    #[inline]
    fn of(plan: &'a Plan<'_, '_>, operand: &Operand) -> Self {
        let region = match operand.tensors[..] {
            [] => return Self::Absent,
            [tensor] => plan.tensors[tensor].direct().map(Cow::Borrowed),
            _ => joined(plan, operand).map(Cow::Owned),
        };
        region.map_or(Self::NeedsCopy, Self::Direct)
    }

    #[inline]
    pub fn region(&self) -> Option<&Region> {
        if let Self::Direct(region) = self { Some(region) } else { None }
    }
}

fn joined(plan: &Plan<'_, '_>, &Operand { ref tensors, rows }: &Operand) -> Option<Region> {
    let regions = tensors.iter().map(|&tensor| plan.tensors[tensor].direct());
    let regions: Vec<_> = regions.collect::<Option<_>>()?;
    // If it is listed twice, a tensor gets the last of its blocks, which only a copy makes sure of.
    let is_written = plan.tensors[tensors[0]].is_written;
    Region::join(&regions, rows).filter(|list| !(is_written && list.may_repeat_bytes()))
}

impl<'a> StepMemory<'a> {
    #[inline]
    pub fn of(plan: &'a Plan<'_, '_>, collective: Collective, step: &'a Step) -> Self {
        let mut sides = [Memory::of(plan, &step.input), Memory::of(plan, &step.output)];
        if let (true, Some(input), Some(output)) =
            (step.has_list, sides[0].region(), sides[1].region())
            && input.aliases(output)
            && !is_in_place(collective, [input, output], step, plan.rank)
        {
            sides[0] = Memory::NeedsCopy;
        }
        Self { step, sides }
    }

    #[inline]
    pub fn needs_copy(&self) -> bool {
        self.sides.iter().any(|side| matches!(side, Memory::NeedsCopy))
    }

    /// For a step that needs no more copies.
    #[inline]
    pub fn arguments(&self, collective: Collective, options: Options) -> Arguments<'_> {
        let Step { counts, shape, .. } = self.step;
        let split = |side: usize| counts[side].as_deref().map_or(Split::Even, Split::Counts);
        Arguments {
            name: collective.into(),
            data: match (self.sides[0].region(), self.sides[1].region()) {
                (Some(data), None) => Data::InPlace(data),
                (input, output) => Data::Apart(input, output),
            },
            op: options.op,
            root: options.root,
            splits: [split(0), split(1)],
            shape: shape.as_deref(),
            timeout: options.timeout,
        }
    }
}

/// Whether one side is exactly this rank's block of the other, and meets no other block.
fn is_in_place(
    collective: Collective,
    [input, output]: [&Region; 2],
    step: &Step,
    rank: usize,
) -> bool {
    let (own, whole) = if collective.cuts_input() { (output, input) } else { (input, output) };
    let start = step.counts[0].as_ref().map_or(rank * own.count(), |it| it[..rank].iter().sum());
    collective != Collective::AllToAll && own.is_part_of(whole, start) && !whole.may_repeat_bytes()
}
