//! The blocking calls that are made of other calls: min and max with their location, and `split`.

use allfold_proto::call::{Call, CallName, Collective, Variant};

use super::Group;
use crate::element::{Element, call_on};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::memory::operands::Operands;

impl Group {
    /// Replaces each of `values` with the least that any rank has there, and the same element of
    /// `locations` with the location that this rank gave. Of equal values, the lowest location wins.
    ///
    /// A location is any number, such as a rank or a global index. Values are ordered as for
    /// [`Op::Min`](super::op::Op::Min).
    pub fn min_loc<T: Element>(&self, values: &mut [T], locations: &mut [i64]) -> Result<()> {
        self.locate_typed(Variant::MinLoc, values, locations)
    }

    /// [`min_loc`](Self::min_loc) for the greatest value. The lowest location still wins a tie.
    pub fn max_loc<T: Element>(&self, values: &mut [T], locations: &mut [i64]) -> Result<()> {
        self.locate_typed(Variant::MaxLoc, values, locations)
    }

    fn locate_typed<T: Element>(
        &self,
        variant: Variant,
        values: &mut [T],
        locations: &mut [i64],
    ) -> Result<()> {
        // SAFETY: a collective makes the `bool`s of its output valid when it ends.
        let values = unsafe { Span::of_mut_elements(values) };
        self.locate(
            call_on::<T>(variant.of(Collective::AllReduce)),
            values,
            Span::of_mut(locations),
        )
    }

    /// Reduces the values, and then the locations of the ranks whose values have won. A min or a max
    /// has the very bits of one of its inputs, so some rank always has.
    pub(super) fn locate(
        &self,
        call: Call<'_>,
        values: Span<'_>,
        locations: Span<'_>,
    ) -> Result<()> {
        use allfold_kernels::{DType, Op};
        let lens = [values.len() / call.unit.max(1), locations.len() / size_of::<i64>()];
        if lens[0] != lens[1] {
            let cause = format!("there are {} values, but {} locations", lens[0], lens[1]);
            return Err(self.refuse(call.name(), Error::invalid(cause)));
        }
        let mut own = copy_of::<u8>(values);
        if call.dtype == DType::Bool {
            Span::of_mut(&mut own).make_bools_valid();
        }
        let op = if call.variant == Variant::MinLoc { Op::Min } else { Op::Max };
        self.run_any(&call.op(op), lens, &Operands { input: values, output: values }, false)?;

        let (best, mut offered) = (copy_of::<u8>(values), copy_of::<i64>(locations));
        let pairs = own.chunks_exact(call.unit).zip(best.chunks_exact(call.unit));
        for (location, (own, best)) in offered.iter_mut().zip(pairs) {
            *location = if own == best { *location } else { i64::MAX };
        }
        let call = call_on::<i64>(CallName { step: 1, ..call.name() }).op(Op::Min);
        self.run_any(&call, lens, &Operands { input: Span::of(&offered), output: locations }, false)
    }

    /// Forms a group of the ranks that give the same `color`, numbered in the order of their `key`s,
    /// and for equal keys in that of their ranks. A rank without a color gets no group.
    ///
    /// All ranks call this. Each new group is a [`subgroup`](Self::subgroup), whose name is this
    /// group's and the color, as in `world/1`.
    pub fn split(&self, color: Option<i64>, key: i64) -> Result<Option<Self>> {
        let own = [color.is_some().into(), color.unwrap_or(0), key];
        let mut all = vec![[0i64; 3]; self.size()];
        let call = call_on::<i64>(Variant::Split.of(Collective::AllGather));
        self.apart(call, &own, all.as_flattened_mut())?;
        let Some(color) = color else { return Ok(None) };
        let mut ranks: Vec<_> = (0..self.size()).filter(|&it| all[it][..2] == own[..2]).collect();
        ranks.sort_by_key(|&rank| all[rank][2]);
        self.subgroup(&format!("{}/{color}", self.name()), &ranks).map(Some)
    }
}

fn copy_of<T: Element + bytemuck::Pod>(span: Span<'_>) -> Vec<T> {
    let mut copy = vec![T::zeroed(); span.len() / size_of::<T>()];
    span.copy_to(Span::of_mut(&mut copy)).expect("the span holds whole elements");
    copy
}
