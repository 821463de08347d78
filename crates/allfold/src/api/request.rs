//! [`Request`], the untyped form of a collective. Blocking calls, queued calls and those of other
//! languages all become one, and are checked here.

use allfold_kernels::DType;
use allfold_proto::call::{Call, Checked, Collective};

use crate::device::{CudaStream, Device};
use crate::error::{Error, Result};
use crate::group::GroupState;
use crate::memory::foreign::Region;
use crate::memory::{Access, View};

/// A collective that has passed all the checks that need no other rank.
pub(super) struct Request<'a> {
    pub call: &'a Call<'a>,
    pub checked: Checked,
    /// The input and the output, if this rank uses them and has yet to borrow them.
    pub operands: [Option<Operand<'a>>; 2],
    /// Whether those two overlap, in the way that the collective allows.
    pub is_in_place: bool,
}

/// The memory of a buffer or a region, which has `len` elements.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub view: &'a View,
    pub len: usize,
    /// `None` for a buffer, which is always writable and has the call's element type.
    pub region: Option<&'a Region>,
}

impl<'a> Request<'a> {
    /// Checks a call on slices with these lengths. The compiler has checked their types and their
    /// overlap.
    #[inline(always)]
    pub fn on_slices(group: &GroupState, call: &'a Call<'a>, lens: [usize; 2]) -> Result<Self> {
        let checked = call.check(lens, group.rank, group.size())?;
        Ok(Self { call, checked, operands: [None; 2], is_in_place: false })
    }

    /// Checks all that `on_slices` does, and then the memory.
    #[inline]
    pub fn on_views(
        group: &GroupState,
        call: &'a Call<'a>,
        operands: [Option<Operand<'a>>; 2],
    ) -> Result<Self> {
        let lens = operands.map(|operand| operand.map_or(0, |it| it.len));
        let mut request = Self::on_slices(group, call, lens)?;
        let input = operands[0].filter(|_| request.checked.reads_input);
        let output = operands[1].filter(|_| request.checked.writes_output);
        request.operands = [input, output];
        let region = output.and_then(|it| it.region);
        if let Some(odd) = region.filter(|it| (it.dtype, it.unit) != (call.dtype, call.unit)) {
            let (input, output) = (call.dtype, odd.dtype);
            return Err(Error::invalid(format_args!(
                "the input holds {input}, but the output {output}"
            )));
        }
        if let [Some(input), Some(output)] = request.views() {
            request.is_in_place = is_in_place(call, &request.checked, group.size(), input, output)?;
        }
        if region.is_some_and(|it| !it.is_writable) && request.output_access() == Access::Write {
            return Err(Error::invalid("the output is read-only"));
        }
        if device_of(call.dtype, request.views())?.is_some() {
            if call.variant.is_scan() {
                return Err(Error::invalid("a scan takes only host memory"));
            }
            request.checked.signature = request.checked.signature.on_device();
        }
        Ok(request)
    }

    pub fn views(&self) -> [Option<&'a View>; 2] {
        self.operands.map(|operand| Some(operand?.view))
    }

    /// In place, the root of a broadcast or a scatter has its own block already, so it only reads.
    pub fn output_access(&self) -> Access {
        match self.call.collective {
            Collective::Broadcast | Collective::Scatter if self.is_in_place => Access::Read,
            _ => Access::Write,
        }
    }

    /// The CUDA streams that the regions bring. The call comes after the work that is on them.
    pub fn cuda_streams(&self) -> Vec<CudaStream> {
        let regions = self.operands.iter().flatten().filter_map(|it| it.region);
        let mut streams: Vec<_> = regions.filter_map(Region::stream).collect();
        streams.dedup_by_key(|stream| stream.handle());
        streams
    }
}

/// The GPU that has both operands, or `None` if the host has.
pub(super) fn device_of(dtype: DType, views: [Option<&View>; 2]) -> Result<Option<Device>> {
    let [input, output] = views.map(|view| view.map(View::device));
    if let Some(places) = input.zip(output).filter(|(input, output)| input != output) {
        let name = |place: Option<Device>| place.map_or("the host".to_owned(), |it| it.to_string());
        let (input, output) = (name(places.0), name(places.1));
        return Err(Error::invalid(format_args!(
            "the input is on {input}, but the output on {output}"
        )));
    }
    let device = input.or(output).flatten();
    if device.is_some() {
        views.into_iter().flatten().try_for_each(|view| view.check_for_kernels(dtype))?;
    }
    Ok(device)
}

/// Whether the operands have the call's in-place form. Any other overlap is an error.
fn is_in_place(
    call: &Call<'_>,
    checked: &Checked,
    size: usize,
    input: &View,
    output: &View,
) -> Result<bool> {
    let is_same = || input.is_same_as(output);
    let (is_in_place, form) = match call.collective {
        Collective::AllGather | Collective::Gather => (
            input.is_part_of(output, checked.own_block_at[1]),
            "the input must be this rank's block of the output",
        ),
        Collective::ReduceScatter | Collective::Scatter => (
            output.is_part_of(input, checked.own_block_at[0]),
            "the output must be this rank's block of the input",
        ),
        Collective::AllToAll => {
            let tables = || call.tables(checked, size);
            let has_one_split = tables().take(size).eq(tables().skip(size));
            (is_same() && has_one_split, "they must be the same view, with the same split")
        }
        _ => (is_same(), "they must be the same view"),
    };
    // Otherwise the block that is written could also be another rank's block of the input.
    let is_in_place =
        is_in_place && !(call.collective == Collective::ReduceScatter && input.may_repeat_bytes());
    if !is_in_place && input.aliases(output) {
        return Err(Error::invalid(format_args!(
            "the input and the output overlap; in place, {form}"
        )));
    }
    Ok(is_in_place)
}
