//! One rank's buffers in one call.

use std::ops::Range;

use allfold::simulation::Span;
use allfold_kernels::Reduction;
use allfold_proto::call::{Checked, Collective};
use allfold_proto::program::Schedule;

use super::case::Arguments;

/// What outputs, scratch and slots hold before they are written. It is no type's zero, one or NaN.
pub(super) const POISON: u8 = 0x5b;

/// Where the buffers of a host's ranks are, and whether those ranks can lend each other memory.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Placement {
    pub is_on_device: bool,
    pub can_lend: bool,
}

pub(super) struct Memory {
    call: Checked,
    tables: Vec<u64>,
    can_lend: bool,
    /// Whether the host's other ranks can read the input, and the output.
    pub is_shared: [bool; 2],
    pub buffers: Vec<u8>,
    input: Range<usize>,
    pub output: Range<usize>,
    /// A root that only gives, in place, may have been lent read-only memory.
    is_read_only: bool,
    reduction: Option<Reduction>,
    /// The slots that the rank lends.
    pool: Vec<u8>,
}

/// A call whose memory any rank may reach, as a real one's is.
pub(super) struct LiveCall<'a> {
    pub call: &'a Checked,
    pub reduction: Option<Reduction>,
    pub input: Span<'a>,
    pub output: Span<'a>,
    pub is_shared: [bool; 2],
    pub slots: Vec<Span<'a>>,
    tables: &'a [u64],
    can_lend: bool,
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
            can_lend: false,
            is_shared: [false; 2],
            buffers: bytes,
            input: if checked.reads_input { from } else { 0..0 },
            output: if checked.writes_output { to } else { 0..0 },
            is_read_only: only_gives && arguments.is_in_place && rank == call.root,
            reduction: call.op.map(|op| Reduction { dtype: call.dtype, op, ranks: size }),
            pool: Vec::new(),
            call: checked,
        }
    }

    pub fn at(mut self, placement: Placement) -> Self {
        // A call without operands is on no device.
        if placement.is_on_device && (self.call.reads_input || self.call.writes_output) {
            self.call.signature = self.call.signature.on_device();
        }
        Self { can_lend: placement.can_lend, ..self }
    }

    /// `schedule` is this rank's, and says how many slots it needs.
    pub fn make_live(&mut self, schedule: &mut Schedule) -> LiveCall<'_> {
        let buffers = match self.is_read_only {
            true => Span::of(&self.buffers),
            false => Span::of_mut(&mut self.buffers),
        };
        let [input, output] =
            [&self.input, &self.output].map(|it| buffers.part(it.start, it.len()).unwrap());
        let Self { ref call, ref tables, reduction, is_shared, can_lend, .. } = *self;
        let slots = Vec::new();
        let mut live =
            LiveCall { call, reduction, input, output, is_shared, slots, tables, can_lend };
        let (count, bytes) = live.prepare(schedule);
        self.pool = vec![POISON; count * bytes];
        live.slots = self.pool.chunks_mut(bytes.max(1)).map(Span::of_mut).collect();
        live
    }
}

impl LiveCall<'_> {
    /// Returns how many slots the rank lends, and the bytes of each.
    pub fn prepare(&self, schedule: &mut Schedule) -> (usize, usize) {
        schedule.prepare(self.call, self.tables, self.input.is_same_as(self.output));
        match self.can_lend && schedule.may_lend() {
            true => schedule.start_lending(self.is_shared),
            false => (0, 0),
        }
    }
}
