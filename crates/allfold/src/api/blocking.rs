//! The blocking collectives. They run on the caller's thread, and allocate nothing.

use allfold_proto::call::{Call, CallName, Collective, Variant};

use super::Group;
use super::op::Op;
use super::request::Request;
use super::split::Split;
use crate::element::{Element, call_on};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::memory::operands::Operands;

/// A scan of this kind on elements of type `T`.
pub(super) fn scan_on<T: Element>(variant: Variant, op: Op) -> Call<'static> {
    call_on::<T>(variant.of(Collective::AllReduce)).op(op.for_kernels())
}

impl Group {
    /// Folds all ranks' `data` element by element, and gives every rank the result.
    pub fn all_reduce<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.in_place(call_on::<T>(Collective::AllReduce).op(op.for_kernels()), data)
    }

    /// [`all_reduce`](Self::all_reduce), out of place.
    pub fn all_reduce_into<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.apart(call_on::<T>(Collective::AllReduce).op(op.for_kernels()), input, output)
    }

    /// Gives each rank the fold of the `data` of the ranks up to and including its own. The op cannot
    /// be [`Op::Avg`] or [`Op::PremulSum`].
    pub fn scan<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.in_place(scan_on::<T>(Variant::Scan, op), data)
    }

    /// [`scan`](Self::scan), out of place.
    pub fn scan_into<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.apart(scan_on::<T>(Variant::Scan, op), input, output)
    }

    /// Gives each rank the fold of the `data` of the ranks below its own. Rank 0 gets the op's
    /// identity, such as zero for a sum.
    pub fn exclusive_scan<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.in_place(scan_on::<T>(Variant::ExclusiveScan, op), data)
    }

    /// [`exclusive_scan`](Self::exclusive_scan), out of place.
    pub fn exclusive_scan_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<()> {
        self.apart(scan_on::<T>(Variant::ExclusiveScan, op), input, output)
    }

    /// Folds all ranks' `data` into the root's. The others' stays as it is.
    pub fn reduce<T: Element>(&self, data: &mut [T], op: Op, root: usize) -> Result<()> {
        self.in_place(call_on::<T>(Collective::Reduce).op(op.for_kernels()).root(root), data)
    }

    /// [`reduce`](Self::reduce), out of place. Only the root's `output` is used.
    pub fn reduce_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: Op,
        root: usize,
    ) -> Result<()> {
        self.apart(call_on::<T>(Collective::Reduce).op(op.for_kernels()).root(root), input, output)
    }

    /// Folds all ranks' `data`, and leaves each rank with its own block of the result, in that
    /// block's place. The other blocks stay as they are.
    pub fn reduce_scatter<T: Element>(
        &self,
        data: &mut [T],
        op: Op,
        split: Split<'_>,
    ) -> Result<()> {
        let call = call_on::<T>(Collective::ReduceScatter).op(op.for_kernels());
        self.in_place(call.split(split.counts()), data)
    }

    /// [`reduce_scatter`](Self::reduce_scatter), with this rank's block going to `output`.
    pub fn reduce_scatter_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: Op,
        split: Split<'_>,
    ) -> Result<()> {
        let call = call_on::<T>(Collective::ReduceScatter).op(op.for_kernels());
        self.apart(call.split(split.counts()), input, output)
    }

    /// Fills each block of `data` from the rank that it belongs to.
    pub fn all_gather<T: Element>(&self, data: &mut [T], split: Split<'_>) -> Result<()> {
        self.in_place(call_on::<T>(Collective::AllGather).split(split.counts()), data)
    }

    /// [`all_gather`](Self::all_gather), with this rank's block coming from `input`.
    pub fn all_gather_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        split: Split<'_>,
    ) -> Result<()> {
        self.apart(call_on::<T>(Collective::AllGather).split(split.counts()), input, output)
    }

    /// Copies the root's `data` to every rank.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.in_place(call_on::<T>(Collective::Broadcast).root(root), data)
    }

    /// [`broadcast`](Self::broadcast), out of place. Only the root's `input` is used.
    pub fn broadcast_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        self.apart(call_on::<T>(Collective::Broadcast).root(root), input, output)
    }

    /// Fills each block of the root's `data` from the rank that it belongs to. The other ranks
    /// pass only their own block, and their `split` is not used.
    pub fn gather<T: Element>(&self, data: &mut [T], split: Split<'_>, root: usize) -> Result<()> {
        self.in_place(call_on::<T>(Collective::Gather).split(split.counts()).root(root), data)
    }

    /// [`gather`](Self::gather), out of place. Only the root's `output` and `split` are used.
    pub fn gather_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        split: Split<'_>,
        root: usize,
    ) -> Result<()> {
        self.apart(call_on::<T>(Collective::Gather).split(split.counts()).root(root), input, output)
    }

    /// Copies each block of the root's `data` to the rank that it belongs to. The other ranks pass
    /// only room for their own block, and their `split` is not used.
    pub fn scatter<T: Element>(&self, data: &mut [T], split: Split<'_>, root: usize) -> Result<()> {
        self.in_place(call_on::<T>(Collective::Scatter).split(split.counts()).root(root), data)
    }

    /// [`scatter`](Self::scatter), out of place. Only the root's `input` and `split` are used.
    pub fn scatter_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        split: Split<'_>,
        root: usize,
    ) -> Result<()> {
        let call = call_on::<T>(Collective::Scatter).split(split.counts());
        self.apart(call.root(root), input, output)
    }

    /// Swaps block j of rank i with block i of rank j, for all i and j.
    pub fn all_to_all<T: Element>(&self, data: &mut [T], split: Split<'_>) -> Result<()> {
        self.in_place(call_on::<T>(Collective::AllToAll).split(split.counts()), data)
    }

    /// Copies block j of rank i's `input` to block i of rank j's `output`, for all i and j.
    pub fn all_to_all_into<T: Element>(
        &self,
        input: &[T],
        input_split: Split<'_>,
        output: &mut [T],
        output_split: Split<'_>,
    ) -> Result<()> {
        let call =
            call_on::<T>(Collective::AllToAll).splits(input_split.counts(), output_split.counts());
        self.apart(call, input, output)
    }

    /// Waits until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.apart::<u8>(call_on::<u8>(Collective::Barrier), &[], &mut [])
    }

    #[inline]
    pub(super) fn in_place<T: Element>(&self, call: Call<'_>, data: &mut [T]) -> Result<()> {
        // SAFETY: a collective makes the `bool`s of its output valid when it ends.
        let (len, data) = (data.len(), unsafe { Span::of_mut_elements(data) });
        self.run_any(&call, [len; 2], &Operands { input: data, output: data }, true)
    }

    #[inline]
    pub(super) fn apart<T: Element>(
        &self,
        call: Call<'_>,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let lens = [input.len(), output.len()];
        // SAFETY: a collective makes the `bool`s of its output valid when it ends.
        let output = unsafe { Span::of_mut_elements(output) };
        self.run_any(&call, lens, &Operands { input: Span::of(input), output }, false)
    }

    /// If the call `is_in_place`, both operands are its whole buffer.
    ///
    /// A small call is mostly overhead, so each collective gets a copy of the code with its cases
    /// decided. This is not generic, so that it is optimised here, once, and not in each user's
    /// crate.
    pub(super) fn run_any(
        &self,
        call: &Call<'_>,
        lens: [usize; 2],
        operands: &Operands<'_>,
        is_in_place: bool,
    ) -> Result<()> {
        macro_rules! each_apart {
            ($($name:ident)*) => {
                match call.collective {$(
                    Collective::$name => {
                        self.run_one(&Call { collective: Collective::$name, ..*call }, lens, *operands, is_in_place)
                    }
                )*}
            };
        }
        each_apart!(AllReduce Reduce ReduceScatter AllGather Broadcast Gather Scatter AllToAll Barrier)
    }

    #[inline(always)]
    fn run_one(
        &self,
        call: &Call<'_>,
        mut lens: [usize; 2],
        mut operands: Operands<'_>,
        is_in_place: bool,
    ) -> Result<()> {
        if is_in_place {
            let ranges = match call.in_place(lens[0], self.rank(), self.size()) {
                Ok(ranges) => ranges,
                Err(error) => return Err(self.refuse(call.name(), error.into())),
            };
            lens = [ranges[0].len(), ranges[1].len()];
            let data = operands.input;
            let part = |side: usize| {
                data.part(ranges[side].start * call.unit, lens[side] * call.unit)
                    .unwrap_or(Span::EMPTY)
            };
            operands = Operands { input: part(0), output: part(1) };
        }
        let runtime = &*self.0.runtime;
        self.wait_for_fence(call.name())?;
        match Request::on_slices(&runtime.group, call, lens) {
            Ok(request) => runtime.collectives.call(call, &request.checked, operands, true),
            Err(error) => Err(self.refuse(call.name(), error)),
        }
    }

    /// A blocking collective comes after the closures and events on the group's stream.
    #[inline(always)]
    pub(super) fn wait_for_fence(&self, name: CallName) -> Result<()> {
        let runtime = &*self.0.runtime;
        runtime.group.context.fork_guard.check()?;
        if self.0.stream.has_fence()
            && let Err(error) = runtime.collectives.wait_for_fence(&self.0.stream)
        {
            return Err(self.refuse(name, error));
        }
        Ok(())
    }

    #[cold]
    pub(super) fn refuse(&self, name: CallName, cause: Error) -> Error {
        let op_queue = &self.0.runtime.collectives;
        if let Err(forked) = op_queue.group.context.fork_guard.check() {
            return forked;
        }
        if cause.kind() == ErrorKind::Interrupted {
            op_queue.group.abort("was interrupted in a blocking call");
            return cause;
        }
        op_queue.refuse(op_queue.next_seq(), name, cause)
    }
}
