//! The cells of one call, which note the cache lines that a rank reads of them.

use std::cell::RefCell;
use std::collections::HashSet;

use crate::plan::{Call, Checked, Collective, Posted, Side, Signature, Split, Summarised, Summary};
use crate::reduce::Op;

#[derive(PartialEq, Eq, Hash)]
enum Line {
    Head,
    Details,
    Table(usize),
}

pub(super) struct Cells {
    pub calls: Vec<Checked>,
    pub input_bytes: Vec<usize>,
    pub tables: Vec<Vec<u64>>,
    read: RefCell<HashSet<(usize, Line)>>,
}

impl Cells {
    /// `blocks` gives each rank's input and output in `f32`s, by the rank that each block is for or
    /// from. A call that has one block takes the first. The root is rank 0.
    pub fn new(
        collective: Collective,
        size: usize,
        blocks: impl Fn(usize) -> [Vec<usize>; 2],
    ) -> Self {
        use Collective::*;
        let mut cells =
            Self { calls: vec![], input_bytes: vec![], tables: vec![], read: RefCell::default() };
        for rank in 0..size {
            let [input, output] = blocks(rank);
            let len = |counts: &[usize], is_cut| match is_cut {
                true => counts.iter().sum(),
                false => counts[if collective.has_blocks() { rank } else { 0 }],
            };
            let gathers =
                matches!(collective, AllGather | AllToAll) || collective == Gather && rank == 0;
            let lens = [len(&input, collective.cuts_input()), len(&output, gathers)];
            let mut call =
                Call::new::<f32>(collective).splits(Split::Counts(&input), Split::Counts(&output));
            call.op = matches!(collective, AllReduce | Reduce | ReduceScatter).then_some(Op::Sum);
            let checked = call.check(lens, rank, size).unwrap();
            cells.tables.push(call.tables(&checked, size).collect());
            cells.input_bytes.push(4 * lens[0]);
            cells.calls.push(checked);
        }
        cells
    }

    /// The lines of other ranks that `reader` has read since this was last asked.
    pub fn take_lines_read(&self, reader: usize) -> usize {
        self.read.take().iter().filter(|line| line.0 != reader).count()
    }

    /// The table holds running totals, eight to a line.
    fn read_total_before(&self, rank: usize, entry: usize) {
        self.read
            .borrow_mut()
            .extend(entry.checked_sub(1).map(|last| (rank, Line::Table(last / 8))));
    }
}

impl Posted for Cells {
    fn size(&self) -> usize {
        self.calls.len()
    }

    fn signature(&self, rank: usize) -> Option<Signature> {
        self.read.borrow_mut().insert((rank, Line::Head));
        Some(self.calls[rank].signature)
    }

    fn table(&self, rank: usize, side: Side, peer: usize) -> u64 {
        let entry = side as usize * self.size() + peer;
        self.read_total_before(rank, entry);
        self.read_total_before(rank, entry + 1);
        self.tables[rank][entry]
    }
}

impl Summarised for Cells {
    fn summary(&self, rank: usize) -> Summary {
        self.read.borrow_mut().insert((rank, Line::Details));
        let block = |side: Side, peer| self.tables[rank][side as usize * self.size() + peer];
        Summary::of(self.calls[rank].signature, rank, self.size(), block)
    }

    fn input_before(&self, rank: usize, peer: usize) -> u64 {
        self.read_total_before(rank, peer);
        self.tables[rank][..peer].iter().sum()
    }
}
