//! One rank's bytes in one call. It panics at any access that the engine could not allow.

use std::ops::Range;

use allfold_kernels::{DType, Op, Reduction, Stage};
use allfold_proto::call::{Checked, Collective};
use allfold_proto::program::{Area, Compute, Differs, Mix, Place};

use super::device::Site;
use crate::memory::{Span, StageFolder};
use crate::sim::case::Arguments;

/// What outputs and scratch hold before they are written. It is no type's zero, one or NaN.
pub(super) const POISON: u8 = 0x5b;

pub(super) struct Memory {
    pub call: Checked,
    pub tables: Vec<u64>,
    pub site: Site,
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
    pub reduction: Reduction,
    folder: StageFolder,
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
            site: Site::Host,
            is_in_place: from == to,
            buffers_bytes: bytes.len(),
            bytes,
            input: if checked.reads_input { from } else { 0..0 },
            output: if checked.writes_output { to } else { 0..0 },
            is_read_only: only_gives && arguments.is_in_place && rank == call.root,
            slots: Vec::new(),
            reduction: Reduction { dtype: call.dtype, op: call.op.unwrap_or(Op::Sum), ranks: size },
            folder: StageFolder::default(),
            call: checked,
        }
    }

    /// A call without operands is on no device.
    pub fn at(mut self, site: Site) -> Self {
        if site != Site::Host && (self.call.reads_input || self.call.writes_output) {
            (self.site, self.call.signature) = (site, self.call.signature.on_device());
        }
        self
    }

    /// Panics unless the host can reach the place.
    pub fn on_host(&self, place: Place) -> Place {
        assert!(self.site == Site::Host || place.area == Area::Scratch, "{place:?} is on a device");
        place
    }

    /// For places in the buffers.
    pub fn are_same(&self, one: Place, other: Place) -> bool {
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
    }

    fn range(&self, slot: usize, place: Place) -> Range<usize> {
        let area = match place.area {
            Area::Input => &self.input,
            Area::Output => &self.output,
            Area::Scratch => &self.slots[slot],
            Area::DevicePool | Area::Loan(_) => panic!("{place:?} is in a depot"),
        };
        assert!(place.at + place.len <= area.len(), "{place:?} is beyond {} bytes", area.len());
        area.start + place.at..area.start + place.at + place.len
    }

    fn range_to_write(&self, slot: usize, place: Place) -> Range<usize> {
        let is_writable = match place.area {
            Area::Input | Area::DevicePool | Area::Loan(_) => false,
            Area::Output => !self.is_read_only,
            Area::Scratch => true,
        };
        assert!(is_writable || place.len == 0, "{place:?} is read-only");
        self.range(slot, place)
    }

    pub fn read(&self, slot: usize, place: Place) -> &[u8] {
        &self.bytes[self.range(slot, place)]
    }

    pub fn write(&mut self, slot: usize, place: Place) -> &mut [u8] {
        let range = self.range_to_write(slot, place);
        &mut self.bytes[range]
    }

    pub fn compute(
        &mut self,
        slot: usize,
        compute: &Compute,
        places: &[Place],
        host_sizes: &[usize],
    ) -> Result<(), Differs> {
        match *compute {
            Compute::Copy { from, to } if self.range(slot, from) == self.range(slot, to) => {}
            Compute::Copy { from, to } => {
                let [from, to] = [from, to].map(|place| self.on_host(place));
                let (from, to) = (self.range(slot, from), self.range_to_write(slot, to));
                assert!(from.len() == to.len() && are_apart(&from, &to), "{compute:?}");
                self.bytes.copy_within(from, to.start);
            }
            Compute::Fill(place, word) => {
                let fill = word.to_ne_bytes().into_iter().chain(std::iter::repeat(0));
                self.write(slot, place).iter_mut().zip(fill).for_each(|(byte, new)| *byte = new);
            }
            Compute::Fold { ref sources, to, mix } => {
                self.fold(slot, &places[sources.clone()], to, mix, host_sizes)
            }
            Compute::Verify(place) if self.read(slot, place) == [0; 8] => {}
            Compute::Verify(_) => return Err(Differs),
        }
        Ok(())
    }

    fn fold(&mut self, slot: usize, sources: &[Place], to: Place, mix: Mix, host_sizes: &[usize]) {
        let (reduction, stage) = match mix {
            Mix::Call(stage) => (self.reduction, stage),
            Mix::LocalPeers { .. } => panic!("the host does a device's fold"),
            Mix::Xor => {
                (Reduction { dtype: DType::U8, op: Op::Xor, ..self.reduction }, Stage::default())
            }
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
        self.folder
            .run((reduction, stage), host_sizes, sources.iter().map(span), span(&to).unwrap())
            .unwrap();
    }
}

fn are_apart(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.end <= other.start || other.end <= one.start
}
