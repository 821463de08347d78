//! Chooses the algorithm for a call, cuts the call into slices, and writes each slice's program.

use std::ops::Range;
use std::sync::Arc;

use allfold_kernels::StagedReduction;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::direct::{Blocks, Direct};
use super::extent::{Area, Extent};
use super::host_map::HostMap;
use super::instructions::{Job, Program};
use super::tree::{Hosts, Tree};
use super::tuning::{
    LEAST_LENDING_BYTES, LEAST_PIECE, LEAST_SHARD, PAIR_SMALL_CALL_BYTES, SMALL_CALL_BYTES,
    Slicing, TOP_RADIX,
};
use super::writer::{Placement, Writer};
use crate::call::{Checked, Collective, Signature};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    /// The data travels with the signature exchange.
    Small,
    /// A slice is a stretch of the whole buffer, and goes up or down the tree.
    Tree,
    /// A slice is a piece of every block, which crosses to each host once.
    Rails,
    /// The same for blocks that one rank wants. Only the two ends know their lengths.
    Pairwise,
    /// A slice is a piece of every shard, which one rank scans for all.
    Scan,
}

/// All that determines the programs of a short call with even blocks, in which no rank lends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ReuseKey {
    signature: Signature,
    is_in_place: bool,
}

/// One rank's part in one call. It is reused, so that planning allocates nothing.
pub struct Schedule {
    plan: Plan,
    writer: Writer,
}

/// What the call and the membership decide.
struct Plan {
    map: Arc<HostMap>,
    rank: usize,
    slicing: Slicing,
    collective: Collective,
    method: Method,
    root: usize,
    /// For a scan, whether it is exclusive.
    scan: Option<bool>,
    staging: Option<StagedReduction>,
    is_in_place: bool,
    placement: Placement,
    may_lend: bool,
    /// Of the whole buffer, unless the call is pairwise.
    bytes: usize,
    /// Who holds which part of the whole buffer; if pairwise, what this rank gives, and takes.
    blocks: [Blocks; 2],
    /// The bytes of the buffer, or of each block, in one slice.
    stride: usize,
    slices: usize,
    digest: u64,
    reuse_key: Option<ReuseKey>,
}

impl Schedule {
    pub fn new(map: Arc<HostMap>, rank: usize, slicing: Slicing) -> Self {
        let writer = Writer::new(Arc::clone(&map), rank);
        let plan = Plan {
            map,
            rank,
            slicing,
            collective: Collective::Barrier,
            method: Method::Small,
            root: 0,
            scan: None,
            staging: None,
            is_in_place: false,
            placement: Placement::default(),
            may_lend: false,
            bytes: 0,
            blocks: Default::default(),
            stride: 1,
            slices: 1,
            digest: 0,
            reuse_key: None,
        };
        Self { plan, writer }
    }

    /// `tables` are those of [`Call::tables`](crate::call::Call::tables). `is_in_place` says
    /// whether the input and the output are the same bytes.
    pub fn prepare(&mut self, call: &Checked, tables: &[u64], is_in_place: bool) {
        self.plan.prepare(call, tables, is_in_place);
    }

    /// The number of slices, including the signature exchange.
    pub fn slices(&self) -> usize {
        self.plan.slices
    }

    /// How many slices may be under way.
    pub fn depth(&self) -> usize {
        self.plan.slicing.depth
    }

    /// A hash of the call, which is the same on ranks whose calls match. Every message carries it.
    pub fn digest(&self) -> u64 {
        self.plan.digest
    }

    /// Two calls with the same key have the same programs.
    pub fn reuse_key(&self) -> Option<ReuseKey> {
        self.plan.reuse_key
    }

    /// Whether the call would gain if the ranks of this host lent each other memory. It is the same
    /// on all of them.
    pub fn may_lend(&self) -> bool {
        self.plan.may_lend
    }

    /// Plans for lending, and returns how many slots of the pool that takes, and the bytes of each.
    /// `is_shared` says whether this host's ranks can read the input, and the output, in place.
    ///
    /// Before the first slice, either all of those ranks lend, or all call `stop_lending`.
    pub fn start_lending(&mut self, is_shared: [bool; 2]) -> (usize, usize) {
        let Self { plan, writer } = self;
        plan.placement = Placement { lends: true, is_shared, ..plan.placement };
        let pool_bytes = |slice| {
            plan.write(slice, writer);
            writer.program.pool_bytes
        };
        let slot_bytes = (1..plan.slices).map(pool_bytes).max().unwrap_or(0);
        (plan.slicing.depth.min(plan.slices - 1), slot_bytes)
    }

    pub fn stop_lending(&mut self) {
        self.plan.placement.lends = false;
    }

    /// Which of each rank's slots in its pool belongs to this slice.
    pub fn pool_slot(&self, slice: usize) -> usize {
        slice.saturating_sub(1) % self.depth()
    }

    /// Replaces `program` with that of a slice.
    pub fn write(&mut self, slice: usize, program: &mut Program) {
        std::mem::swap(program, &mut self.writer.program);
        self.plan.write(slice, &mut self.writer);
        std::mem::swap(program, &mut self.writer.program);
    }
}

impl Plan {
    fn prepare(&mut self, call: &Checked, tables: &[u64], is_in_place: bool) {
        use Collective::*;
        let (signature, size) = (call.signature, self.map.size());
        let key = ReuseKey { signature, is_in_place: is_in_place && call.collective == AllToAll };
        if self.reuse_key == Some(key) {
            return;
        }
        (self.collective, self.root) = (call.collective, signature.root());
        self.is_in_place = key.is_in_place;
        if signature.is_external() {
            self.reuse_key = signature.is_even().then_some(key);
            return self.prepare_external(signature, tables);
        }
        let is_on_device = signature.is_on_device();
        self.placement = Placement { is_on_device, ..Placement::default() };
        self.scan = signature.is_scan().then(|| signature.is_exclusive_scan());
        let op = signature.op().filter(|_| self.scan.is_none());
        self.staging = op.map(|op| StagedReduction::new(signature.dtype(), op, self.map.widest()));
        self.bytes = signature.bytes as usize;
        if self.scan.is_some() {
            let each = self.bytes.div_ceil(size).max(LEAST_SHARD).next_multiple_of(64);
            let shard = |rank: usize| self.bytes.saturating_sub(rank * each).min(each);
            self.blocks[0].set((0..size).map(shard));
        } else if !matches!(call.collective, AllReduce | Barrier) {
            self.lay_out(signature.bytes, tables);
        }
        let growth = self.staging.map_or(1, StagedReduction::growth);
        let slicing = if is_on_device { self.slicing.on_device() } else { self.slicing };
        let slicing = slicing.narrowed(growth);
        self.method = match call.collective {
            Gather | Scatter | AllToAll => Method::Pairwise,
            _ if self.scan.is_some() && self.bytes > SMALL_CALL_BYTES / size => Method::Scan,
            _ if self.bytes <= SMALL_CALL_BYTES => Method::Small,
            AllReduce
                if (size, self.map.hosts()) == (2, 2)
                    && self.bytes <= PAIR_SMALL_CALL_BYTES.min(slicing.slice_bytes) =>
            {
                Method::Small
            }
            AllGather | ReduceScatter if self.map.hosts() <= TOP_RADIX => Method::Rails,
            _ => Method::Tree,
        };

        let least_piece = (LEAST_PIECE / growth).min(slicing.slice_bytes);
        let piece_among = |count: usize| (slicing.slice_bytes / count).max(least_piece) / 64 * 64;
        let longest = |side: usize| self.blocks[side].longest();
        let (length, stride) = match (self.method, call.collective) {
            (Method::Small, _) => (0, 1),
            (Method::Tree, _) => {
                (self.bytes, even_stride(self.bytes, slicing.slice_for(self.bytes, &self.map)))
            }
            // Every rank's piece may have to pass through pinned scratch.
            (Method::Rails, AllGather) if is_on_device => {
                (longest(0), piece_among(self.map.hosts().max(size / 2)))
            }
            (Method::Rails, AllGather) => (longest(0), piece_among(self.map.hosts())),
            (Method::Rails | Method::Scan, _) => (longest(0), piece_among(size)),
            (Method::Pairwise, AllToAll) => (longest(0).max(longest(1)), piece_among(size)),
            // A root that is late holds what all others have sent ahead.
            (Method::Pairwise, _) => (longest(0).max(longest(1)), piece_among((size / 2).max(1))),
        };
        (self.stride, self.slices) = (stride, 1 + length.div_ceil(stride));

        let has_local_peers = self.map.local_peers_of(self.rank).len() > 1;
        self.may_lend = match self.method {
            Method::Small => false,
            // Without lending, a GPU's bytes pass through the host.
            _ if is_on_device => has_local_peers || size == 1,
            // Only the two ends know a block's length, and a transport copies it no more often.
            Method::Pairwise => false,
            Method::Scan => false,
            Method::Tree | Method::Rails => has_local_peers && self.bytes >= LEAST_LENDING_BYTES,
        };
        self.reuse_key = (signature.is_even() && !self.may_lend && self.slices <= 2).then_some(key);
        self.set_digest(signature, tables);
    }

    /// Plans the signature exchange alone, for a call whose data another library moves.
    fn prepare_external(&mut self, signature: Signature, tables: &[u64]) {
        use Collective::*;
        self.method = Method::Small;
        if let Some(collective @ (Gather | Scatter | AllToAll)) = signature.collective() {
            (self.collective, self.method) = (collective, Method::Pairwise);
            self.lay_out(signature.bytes, tables);
        }
        (self.staging, self.placement, self.may_lend) = (None, Placement::default(), false);
        (self.bytes, self.slices) = (0, 1);
        self.set_digest(signature, tables);
    }

    fn set_digest(&mut self, signature: Signature, tables: &[u64]) {
        let (bytes, tables) = match self.method {
            Method::Pairwise => (0, &[][..]),
            _ => (signature.bytes, tables),
        };
        let words = [signature.kind, bytes, signature.shape.0];
        self.digest = match signature.is_refusal() {
            true => 0,
            false => {
                xxh3_64_with_seed(bytemuck::cast_slice(tables), xxh3_64(bytemuck::bytes_of(&words)))
            }
        };
    }

    fn lay_out(&mut self, each: u64, tables: &[u64]) {
        let (collective, rank, root, size) =
            (self.collective, self.rank, self.root, self.map.size());
        for (side, blocks) in self.blocks.iter_mut().enumerate() {
            let has_block = |peer: usize| match (collective, side) {
                (Collective::Gather, 0) | (Collective::Scatter, 1) => peer == root,
                (Collective::Gather | Collective::Scatter, _) => rank == root,
                (Collective::Reduce | Collective::Broadcast, _) => peer == root,
                _ => true,
            };
            let len = |peer: usize| *tables.get(side * size + peer).unwrap_or(&each) as usize;
            blocks.set((0..size).map(|peer| if has_block(peer) { len(peer) } else { 0 }));
        }
        self.bytes = self.blocks[0].total();
    }

    fn write(&self, slice: usize, writer: &mut Writer) {
        writer.begin(Placement { lends: self.placement.lends && slice > 0, ..self.placement });
        match slice.checked_sub(1) {
            None if self.method == Method::Small && self.scan.is_some() && self.bytes > 0 => {
                self.scan_with_signatures(writer)
            }
            None => self.exchange_signatures(writer),
            Some(turn) => self.move_data(writer, turn),
        }
        writer.finish();
    }

    /// `turn` counts the slices after the signature exchange.
    fn move_data(&self, writer: &mut Writer, turn: usize) {
        let window = turn * self.stride..(turn + 1) * self.stride;
        let direct = Direct { map: &self.map, rank: self.rank, window: window.clone() };
        match (self.method, self.staging) {
            (Method::Pairwise, _) => direct.pairwise(writer, &self.blocks, self.is_in_place),
            (Method::Scan, _) => direct.scan(writer, &self.blocks[0], self.scan == Some(true)),
            (Method::Rails, None) => direct.all_gather(writer, &self.blocks[0]),
            (Method::Rails, Some(staging)) => {
                direct.reduce_scatter(writer, &self.blocks[0], staging)
            }
            _ => self.use_tree(writer, window.start..window.end.min(self.bytes), turn),
        }
    }

    fn exchange_signatures(&self, writer: &mut Writer) {
        let bytes = match self.method {
            Method::Small => self.bytes,
            Method::Pairwise => size_of::<u64>(),
            Method::Tree | Method::Rails | Method::Scan => 0,
        };
        let [input, output] = [Area::Input, Area::Output].map(|area| Extent::new(area, 0..bytes));
        let own = || self.blocks[0].of(self.rank);
        let (mut source, mut result) = (input, output);
        // What is left to do once this rank has the result.
        let mut last = None;
        match self.collective {
            _ if bytes == 0 => {}
            Collective::Reduce | Collective::ReduceScatter => {
                result = writer.allocate(Area::Scratch, bytes);
                last = Some((result.part(own()), output.part(0..own().len())));
            }
            Collective::Broadcast if self.rank == self.root => {
                result = writer.allocate(Area::Scratch, bytes);
                last = Some((input, output));
            }
            Collective::Broadcast | Collective::AllGather => {
                source = writer.allocate(Area::Scratch, bytes);
                writer.then(Job::Fill(source, 0));
                writer.copy(input.part(0..own().len()), source.part(own()));
            }
            Collective::Gather | Collective::Scatter | Collective::AllToAll => {
                (source, result) =
                    (writer.allocate(Area::Scratch, bytes), writer.allocate(Area::Scratch, bytes));
                writer.then(Job::Fill(source, self.checksum()));
            }
            Collective::AllReduce | Collective::Barrier => {}
        }
        let tree = Tree::for_signature_exchange(&self.map, self.rank, bytes);
        tree.go_up(writer, self.staging, source, Some(result));
        tree.go_down(writer, result, None);
        last.into_iter().for_each(|(from, to)| writer.copy(from, to));
        if self.method == Method::Pairwise {
            writer.then(Job::Verify(result));
        }
    }

    /// Gathers all inputs in the signature exchange, and scans those up to this rank's.
    fn scan_with_signatures(&self, writer: &mut Writer) {
        let (each, bytes) = (self.bytes, self.bytes * self.map.size());
        let [source, all] = [(); 2].map(|()| writer.allocate(Area::Scratch, bytes));
        let block = |rank: usize| rank * each..(rank + 1) * each;
        writer.then(Job::Fill(source, 0));
        writer.copy(Extent::new(Area::Input, 0..each), source.part(block(self.rank)));
        let tree = Tree::for_signature_exchange(&self.map, self.rank, bytes);
        tree.go_up(writer, None, source, Some(all));
        tree.go_down(writer, all, None);
        writer.partials.clear();
        writer.partials.extend((0..=self.rank).map(|rank| all.part(block(rank))));
        writer.scan(Extent::new(Area::Output, 0..each), false, self.scan == Some(true));
    }

    /// The XOR of a hash of each block that this rank gives or takes. Both ends of a block hash it,
    /// so the checksums of all ranks cancel out if the lengths agree.
    fn checksum(&self) -> u64 {
        let mark = |from: usize, to: usize, block: Range<usize>| match block.len() {
            0 => 0,
            len => xxh3_64(bytemuck::bytes_of(&[from as u64, to as u64, len as u64])),
        };
        let [gives, takes] = &self.blocks;
        let marks = (0..self.map.size()).map(|peer| {
            mark(self.rank, peer, gives.of(peer)) ^ mark(peer, self.rank, takes.of(peer))
        });
        marks.fold(0, |checksum, mark| checksum ^ mark)
    }

    fn use_tree(&self, writer: &mut Writer, range: Range<usize>, turn: usize) {
        let tree = |hosts| Tree::new(&self.map, self.rank, hosts, range.len(), turn);
        let [input, output] =
            [Area::Input, Area::Output].map(|area| Extent::new(area, range.clone()));
        match self.collective {
            Collective::AllReduce => {
                let tree = tree(Hosts::All).shortened(self.bytes);
                tree.go_up(writer, self.staging, input, Some(output));
                tree.go_down(writer, output, None);
            }
            Collective::Reduce => {
                let tree = tree(Hosts::All).towards(self.root);
                let result = Some(output).filter(|_| self.rank == self.root);
                tree.go_up(writer, self.staging, input, result);
                self.deliver(writer, &tree, range.start);
            }
            Collective::ReduceScatter => {
                let tree = tree(Hosts::All);
                tree.go_up(writer, self.staging, input, None);
                self.deliver(writer, &tree, range.start);
            }
            Collective::Broadcast => {
                // The other hosts share the slice among themselves, so that the root's host sends
                // it only once.
                let root_host = self.map.host_of(self.root);
                let (local, remote) =
                    (tree(Hosts::Only(root_host)), tree(Hosts::AllBut(root_host)).for_one_sender());
                let result = if self.rank == self.root { input } else { output };
                if self.map.hosts() > 1 {
                    self.inject(writer, &remote, result);
                }
                self.inject(writer, &local, result);
                writer.copy(result, output);
                if self.rank != self.root {
                    writer.end_round();
                }
                let own = if self.map.host_of(self.rank) == root_host { local } else { remote };
                own.go_down(writer, result, Some(self.root));
            }
            _ => {
                let tree = tree(Hosts::All).for_one_sender();
                self.inject(writer, &tree, output);
                writer.end_round();
                tree.go_down(writer, output, None);
            }
        }
    }

    /// Where a part of the whole buffer lies in this rank's own block.
    fn in_own_block(&self, area: Area, part: &Range<usize>) -> Extent {
        let start = self.blocks[0].of(self.rank).start;
        Extent::new(area, part.start - start..part.end - start)
    }

    /// The top level's owners send their sums to the ranks that get them.
    fn deliver(&self, writer: &mut Writer, tree: &Tree<'_>, at: usize) {
        let mut sums = 0;
        tree.walk_top(|segment, owner| {
            let start = at + segment.range.start;
            for (holder, part) in self.blocks[0].within(start..at + segment.range.end) {
                if owner == self.rank {
                    let sum = writer.partials[sums].part(part.start - start..part.end - start);
                    match holder == self.rank {
                        true => writer.copy(sum, self.in_own_block(Area::Output, &part)),
                        false => writer.send(holder, sum),
                    }
                } else if holder == self.rank {
                    writer.recv(owner, self.in_own_block(Area::Output, &part));
                }
            }
            sums += usize::from(owner == self.rank);
        });
    }

    /// The ranks that hold the slice send it to the top level's owners, into their `result`.
    fn inject(&self, writer: &mut Writer, tree: &Tree<'_>, result: Extent) {
        tree.walk_top(|segment, owner| {
            let range = result.at + segment.range.start..result.at + segment.range.end;
            for (holder, part) in self.blocks[0].within(range) {
                let to = Extent::new(result.area, part.clone());
                match (holder == self.rank, owner == self.rank) {
                    (true, true) => writer.copy(self.in_own_block(Area::Input, &part), to),
                    (true, false) => writer.send(owner, self.in_own_block(Area::Input, &part)),
                    (false, true) => writer.recv(holder, to),
                    (false, false) => {}
                }
            }
        });
    }
}

/// A slice length of about `most` or less, with which the last slice is about as long as the
/// others.
fn even_stride(bytes: usize, most: usize) -> usize {
    bytes.div_ceil(bytes.div_ceil(most)).next_multiple_of(64)
}
