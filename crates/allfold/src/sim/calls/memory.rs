//! One rank's buffers and scratch in one call. It panics at any access that would be unsound on
//! real buffers.

use std::ops::Range;

use allfold_kernels::{DType, FoldStage, Op, Reduction};
use allfold_proto::call::{Checked, Collective};
use allfold_proto::program::{Area, CallsDiffer, Compute, Extent, FoldMode};

use super::case::Arguments;
use crate::memory::{Span, StageScratch};

/// What outputs and scratch hold before they are written. It is no type's zero, one or NaN.
pub(super) const POISON: u8 = 0x5b;

/// Where a rank's buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BufferLocation {
    Host,
    /// The same on all ranks of a host.
    Device {
        has_peer_access: bool,
    },
}

pub(super) struct Memory {
    pub call: Checked,
    pub tables: Vec<u64>,
    pub location: BufferLocation,
    /// Whether the input and the output are the same bytes.
    pub is_in_place: bool,
    /// The caller's buffers, and after them the scratch.
    bytes: Vec<u8>,
    buffers_bytes: usize,
    input: Range<usize>,
    pub output: Range<usize>,
    /// A root that only gives, in place, may have been lent read-only memory.
    is_read_only: bool,
    slots: Vec<Range<usize>>,
    /// The most scratch that the slots have had at one time.
    pub peak_scratch_bytes: usize,
    pub reduction: Reduction,
    fold_scratch: StageScratch,
}

impl Memory {
    /// Lays out and checks the operands as `Group` does.
    pub fn new(arguments: &Arguments, input: &[u8], rank: usize, size: usize) -> Self {
        let (call, lens) = (arguments.call(), arguments.lens());
        let ranges = match arguments.is_in_place {
            true => call.in_place(lens[0].max(lens[1]), rank, size).unwrap(),
            false => [0..lens[0], lens[0]..lens[0] + lens[1]],
        };
        let checked = match arguments.is_refused {
            true => Checked::refusal(call.collective),
            false => call.check(ranges.each_ref().map(Range::len), rank, size).unwrap(),
        };
        let [from, to] = ranges.map(|range| range.start * call.unit..range.end * call.unit);
        let mut bytes = vec![POISON; from.end.max(to.end)];
        bytes[from.start..][..input.len()].copy_from_slice(input);
        let only_gives = matches!(call.collective, Collective::Broadcast | Collective::Scatter);
        Self {
            tables: call.tables(&checked, size).collect(),
            location: BufferLocation::Host,
            is_in_place: from == to,
            buffers_bytes: bytes.len(),
            bytes,
            input: if checked.reads_input { from } else { 0..0 },
            output: if checked.writes_output { to } else { 0..0 },
            is_read_only: only_gives && arguments.is_in_place && rank == call.root,
            slots: Vec::new(),
            peak_scratch_bytes: 0,
            reduction: Reduction { dtype: call.dtype, op: call.op.unwrap_or(Op::Sum), ranks: size },
            fold_scratch: StageScratch::default(),
            call: checked,
        }
    }

    /// A call without operands is on no device.
    pub fn at(mut self, location: BufferLocation) -> Self {
        if location != BufferLocation::Host && (self.call.reads_input || self.call.writes_output) {
            (self.location, self.call.signature) = (location, self.call.signature.on_device());
        }
        self
    }

    /// Panics unless the host can reach the extent.
    pub fn on_host(&self, extent: Extent) -> Extent {
        assert!(
            self.location == BufferLocation::Host || extent.area == Area::Scratch,
            "{extent:?} is on a device"
        );
        extent
    }

    /// For extents in the buffers.
    pub fn are_same(&self, one: Extent, other: Extent) -> bool {
        self.range(0, one) == self.range(0, other)
    }

    pub fn buffers(&self) -> &[u8] {
        &self.bytes[..self.buffers_bytes]
    }

    pub fn open(&mut self, slot: usize, scratch_bytes: usize) {
        self.slots.resize(self.slots.len().max(slot + 1), 0..0);
        let range = &mut self.slots[slot];
        if range.len() < scratch_bytes {
            range.start = self.bytes.len();
            self.bytes.resize(range.start + scratch_bytes, 0);
        }
        range.end = range.start + scratch_bytes;
        self.bytes[range.clone()].fill(POISON);
        let in_use = self.slots.iter().map(Range::len).sum();
        self.peak_scratch_bytes = self.peak_scratch_bytes.max(in_use);
    }

    fn range(&self, slot: usize, extent: Extent) -> Range<usize> {
        let area = match extent.area {
            Area::Input => &self.input,
            Area::Output => &self.output,
            Area::Scratch => &self.slots[slot],
            Area::DevicePool | Area::Loan(_) => panic!("{extent:?} is in a device pool"),
        };
        assert!(extent.at + extent.len <= area.len(), "{extent:?} is beyond {} bytes", area.len());
        area.start + extent.at..area.start + extent.at + extent.len
    }

    fn range_to_write(&self, slot: usize, extent: Extent) -> Range<usize> {
        let is_writable = match extent.area {
            Area::Input | Area::DevicePool | Area::Loan(_) => false,
            Area::Output => !self.is_read_only,
            Area::Scratch => true,
        };
        assert!(is_writable || extent.len == 0, "{extent:?} is read-only");
        self.range(slot, extent)
    }

    pub fn read(&self, slot: usize, extent: Extent) -> &[u8] {
        &self.bytes[self.range(slot, extent)]
    }

    pub fn write(&mut self, slot: usize, extent: Extent) -> &mut [u8] {
        let range = self.range_to_write(slot, extent);
        &mut self.bytes[range]
    }

    pub fn compute(
        &mut self,
        slot: usize,
        compute: &Compute,
        extents: &[Extent],
        host_sizes: &[usize],
    ) -> Result<(), CallsDiffer> {
        match *compute {
            Compute::Copy { from, to } if self.range(slot, from) == self.range(slot, to) => {}
            Compute::Copy { from, to } => {
                let [from, to] = [from, to].map(|extent| self.on_host(extent));
                let (from, to) = (self.range(slot, from), self.range_to_write(slot, to));
                assert!(from.len() == to.len() && are_apart(&from, &to), "{compute:?}");
                self.bytes.copy_within(from, to.start);
            }
            Compute::Fill(extent, word) => {
                let fill = word.to_ne_bytes().into_iter().chain(std::iter::repeat(0));
                self.write(slot, extent).iter_mut().zip(fill).for_each(|(byte, new)| *byte = new);
            }
            Compute::Fold { ref sources, to, mode } => {
                self.fold(slot, &extents[sources.clone()], to, mode, host_sizes)
            }
            Compute::Verify(extent) if self.read(slot, extent) == [0; 8] => {}
            Compute::Verify(_) => return Err(CallsDiffer),
        }
        Ok(())
    }

    fn fold(
        &mut self,
        slot: usize,
        sources: &[Extent],
        to: Extent,
        mode: FoldMode,
        host_sizes: &[usize],
    ) {
        let (reduction, stage) = match mode {
            FoldMode::Call(stage) => (self.reduction, stage),
            FoldMode::LocalPeers { .. } => panic!("the host does a device's fold"),
            FoldMode::Xor => (
                Reduction { dtype: DType::U8, op: Op::Xor, ..self.reduction },
                FoldStage::default(),
            ),
        };
        let to = self.range_to_write(slot, self.on_host(to));
        let sources: Vec<_> =
            sources.iter().map(|&it| self.range(slot, self.on_host(it))).collect();
        for source in &sources {
            assert!(*source == to || are_apart(source, &to), "{source:?} overlaps {to:?}");
            assert!(source.len().is_multiple_of(reduction.dtype.size()), "an element is cut");
        }
        let all = Span::of_mut(&mut self.bytes);
        let span = |range: &Range<usize>| all.part(range.start, range.len());
        self.fold_scratch
            .run((reduction, stage), host_sizes, sources.iter().map(span), span(&to).unwrap())
            .unwrap();
    }
}

fn are_apart(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.end <= other.start || other.end <= one.start
}
