//! Chooses the algorithm for a call, cuts the call into slices, and writes each slice's program.

use std::ops::Range;
use std::sync::Arc;

use allfold_kernels::StagedReduction;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::direct::{Blocks, Direct};
use super::host_map::HostMap;
use super::instructions::{Area, Compute, Extent, Program};
use super::tree::{Hosts, Tree};
use super::tuning::{LEAST_PIECE, PAIR_SMALL_CALL_BYTES, SMALL_CALL_BYTES, Slicing, TOP_RADIX};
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
}

/// One rank's part in one call. It is reused, so that planning allocates nothing.
pub struct Schedule {
    map: Arc<HostMap>,
    rank: usize,
    slicing: Slicing,
    collective: Collective,
    method: Method,
    root: usize,
    staging: Option<StagedReduction>,
    is_in_place: bool,
    is_on_device: bool,
    /// Whether the ranks of this host read each other's device pools.
    has_peer_access: bool,
    /// Of the whole buffer, unless the call is pairwise.
    bytes: usize,
    /// Who holds which part of the whole buffer; if pairwise, what this rank gives, and takes.
    blocks: [Blocks; 2],
    /// The bytes of the buffer, or of each block, in one slice.
    stride: usize,
    slices: usize,
    digest: u64,
    reuse_key: Option<Signature>,
}

impl Schedule {
    /// The map has at least two hosts.
    pub fn new(map: Arc<HostMap>, rank: usize, slicing: Slicing) -> Self {
        Self {
            map,
            rank,
            slicing,
            collective: Collective::Barrier,
            method: Method::Small,
            root: 0,
            staging: None,
            is_in_place: false,
            is_on_device: false,
            has_peer_access: false,
            bytes: 0,
            blocks: Default::default(),
            stride: 1,
            slices: 1,
            digest: 0,
            reuse_key: None,
        }
    }

    /// The number of slices, including the signature exchange.
    pub fn slices(&self) -> usize {
        self.slices
    }

    /// A hash of the call, which is the same on ranks whose calls match. Every message carries it.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// The call's signature, if the call has only one program and the signature alone determines
    /// it.
    pub(super) fn reuse_key(&self) -> Option<Signature> {
        self.reuse_key
    }

    /// `tables` are those of [`Call::tables`](crate::call::Call::tables). `is_in_place` says
    /// whether the input and the output are the same bytes.
    pub fn prepare(&mut self, call: &Checked, tables: &[u64], is_in_place: bool) {
        use Collective::*;
        let (signature, size) = (call.signature, self.map.size());
        if self.reuse_key == Some(signature) {
            return;
        }
        (self.collective, self.root) = (call.collective, signature.root());
        self.is_in_place = is_in_place && call.collective == AllToAll;
        (self.is_on_device, self.has_peer_access) = (signature.is_on_device(), false);
        self.staging =
            signature.op().map(|op| StagedReduction::new(signature.dtype(), op, self.map.widest()));
        self.bytes = signature.bytes as usize;
        if !matches!(call.collective, AllReduce | Barrier) {
            self.lay_out(signature.bytes, tables);
        }
        let growth = self.staging.map_or(1, StagedReduction::growth);
        let slicing = if self.is_on_device { self.slicing.on_device() } else { self.slicing };
        let slicing = slicing.narrowed(growth);
        self.method = match call.collective {
            Gather | Scatter | AllToAll => Method::Pairwise,
            _ if self.bytes <= SMALL_CALL_BYTES => Method::Small,
            AllReduce
                if size == 2 && self.bytes <= PAIR_SMALL_CALL_BYTES.min(slicing.slice_bytes) =>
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
            (Method::Rails, AllGather) => (longest(0), piece_among(self.map.hosts())),
            (Method::Rails, _) => (longest(0), piece_among(size)),
            (Method::Pairwise, AllToAll) => (longest(0).max(longest(1)), piece_among(size)),
            // A root that is late holds what all others have sent ahead.
            (Method::Pairwise, _) => (longest(0).max(longest(1)), piece_among(size / 2)),
        };
        (self.stride, self.slices) = (stride, 1 + length.div_ceil(stride));

        self.reuse_key = (self.method == Method::Small && signature.is_even()).then_some(signature);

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

    /// Whether the call gains from peer access among the ranks of a host. A small call does not:
    /// each wait for the device costs more than passing so few bytes through host memory.
    pub fn wants_peer_access(&self) -> bool {
        self.method != Method::Small
    }

    /// Makes a call on a device use peer access. Call it before the first slice, on all ranks of
    /// this host or on none.
    pub fn enable_peer_access(&mut self) {
        self.has_peer_access = true;
    }

    /// How many slots the call needs in this rank's device pool if it uses peer access, and the
    /// bytes of each.
    pub fn room_in_device_pool(&self) -> (usize, usize) {
        let mut program = Program::default();
        let device_pool_bytes = |slice| {
            self.write_with_peer_access(true, slice, &mut program);
            program.device_pool_bytes
        };
        let slot_bytes = (1..self.slices).map(device_pool_bytes).max().unwrap_or(0);
        (self.slicing.depth.min(self.slices - 1), slot_bytes)
    }

    pub(super) fn device_pool_slot(&self, slice: usize) -> usize {
        slice.saturating_sub(1) % self.slicing.depth
    }

    pub(super) fn write(&self, slice: usize, program: &mut Program) {
        self.write_with_peer_access(self.has_peer_access && slice > 0, slice, program);
    }

    fn write_with_peer_access(&self, has_peer_access: bool, slice: usize, program: &mut Program) {
        program.clear();
        program.folds_on_device = has_peer_access;
        self.write_for_host(slice, program);
        if self.is_on_device {
            let host = self.map.host_of(self.rank);
            program.move_to_device(&|peer| has_peer_access && self.map.host_of(peer) == host);
        }
    }

    fn write_for_host(&self, slice: usize, program: &mut Program) {
        let Some(turn) = slice.checked_sub(1) else {
            self.exchange_signatures(program);
            return program.end_round();
        };
        let window = turn * self.stride..slice * self.stride;
        let direct = Direct { map: &self.map, rank: self.rank, window: window.clone() };
        match (self.method, self.staging) {
            (Method::Pairwise, _) => direct.pairwise(program, &self.blocks, self.is_in_place),
            (Method::Rails, None) => direct.all_gather(program, &self.blocks[0]),
            (Method::Rails, Some(staging)) => {
                direct.reduce_scatter(program, &self.blocks[0], staging)
            }
            _ => self.use_tree(program, window.start..window.end.min(self.bytes), turn),
        }
        program.end_round();
    }

    fn exchange_signatures(&self, program: &mut Program) {
        let bytes = match self.method {
            Method::Small => self.bytes,
            Method::Pairwise => size_of::<u64>(),
            Method::Tree | Method::Rails => 0,
        };
        let [input, output] = [Area::Input, Area::Output].map(|area| Extent::new(area, 0..bytes));
        let own = || self.blocks[0].of(self.rank);
        let (mut source, mut result) = (input, output);
        // What is left to do once this rank has the result.
        let mut last = None;
        match self.collective {
            _ if bytes == 0 => {}
            Collective::Reduce | Collective::ReduceScatter => {
                result = program.scratch(bytes);
                last = Some((result.part(own()), output.part(0..own().len())));
            }
            Collective::Broadcast if self.rank == self.root => {
                result = program.scratch(bytes);
                last = Some((input, output));
            }
            Collective::Broadcast | Collective::AllGather => {
                source = program.scratch(bytes);
                program.then(Compute::Fill(source, 0));
                program.copy(input.part(0..own().len()), source.part(own()));
            }
            Collective::Gather | Collective::Scatter | Collective::AllToAll => {
                (source, result) = (program.scratch(bytes), program.scratch(bytes));
                program.then(Compute::Fill(source, self.checksum()));
            }
            Collective::AllReduce | Collective::Barrier => {}
        }
        let tree = Tree::for_signature_exchange(&self.map, self.rank, bytes);
        tree.go_up(program, self.staging, source, Some(result));
        tree.go_down(program, result, None);
        last.into_iter().for_each(|(from, to)| program.copy(from, to));
        if self.method == Method::Pairwise {
            program.then(Compute::Verify(result));
        }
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

    fn use_tree(&self, program: &mut Program, range: Range<usize>, turn: usize) {
        let tree = |hosts| Tree::new(&self.map, self.rank, hosts, range.len(), turn);
        let [input, output] =
            [Area::Input, Area::Output].map(|area| Extent::new(area, range.clone()));
        match self.collective {
            Collective::AllReduce => {
                let tree = tree(Hosts::All).shortened(self.bytes);
                tree.go_up(program, self.staging, input, Some(output));
                tree.go_down(program, output, None);
            }
            Collective::Reduce => {
                let tree = tree(Hosts::All).towards(self.root);
                let result = Some(output).filter(|_| self.rank == self.root);
                tree.go_up(program, self.staging, input, result);
                self.deliver(program, &tree, range.start);
            }
            Collective::ReduceScatter => {
                let tree = tree(Hosts::All);
                tree.go_up(program, self.staging, input, None);
                self.deliver(program, &tree, range.start);
            }
            Collective::Broadcast => {
                // The other hosts share the slice among themselves, so that the root's host sends
                // it only once.
                let root_host = self.map.host_of(self.root);
                let (local, remote) =
                    (tree(Hosts::Only(root_host)), tree(Hosts::AllBut(root_host)).for_one_sender());
                let result = if self.rank == self.root { input } else { output };
                self.inject(program, &remote, result);
                self.inject(program, &local, result);
                program.copy(result, output);
                if self.rank != self.root {
                    program.end_round();
                }
                let own = if self.map.host_of(self.rank) == root_host { local } else { remote };
                own.go_down(program, result, Some(self.root));
            }
            _ => {
                let tree = tree(Hosts::All).for_one_sender();
                self.inject(program, &tree, output);
                program.end_round();
                tree.go_down(program, output, None);
            }
        }
    }

    /// Where a part of the whole buffer lies in this rank's own block.
    fn in_own_block(&self, area: Area, part: &Range<usize>) -> Extent {
        let start = self.blocks[0].of(self.rank).start;
        Extent::new(area, part.start - start..part.end - start)
    }

    /// The top level's owners send their sums to the ranks that get them.
    fn deliver(&self, program: &mut Program, tree: &Tree<'_>, at: usize) {
        let mut sums = 0;
        tree.walk_top(|segment, owner| {
            let start = at + segment.range.start;
            for (holder, part) in self.blocks[0].within(start..at + segment.range.end) {
                if owner == self.rank {
                    let sum = program.partials[sums].part(part.start - start..part.end - start);
                    match holder == self.rank {
                        true => program.copy(sum, self.in_own_block(Area::Output, &part)),
                        false => program.send(holder, sum),
                    }
                } else if holder == self.rank {
                    program.recv(owner, self.in_own_block(Area::Output, &part));
                }
            }
            sums += usize::from(owner == self.rank);
        });
    }

    /// The ranks that hold the slice send it to the top level's owners, into their `result`.
    fn inject(&self, program: &mut Program, tree: &Tree<'_>, result: Extent) {
        tree.walk_top(|segment, owner| {
            let range = result.at + segment.range.start..result.at + segment.range.end;
            for (holder, part) in self.blocks[0].within(range) {
                let to = Extent::new(result.area, part.clone());
                match (holder == self.rank, owner == self.rank) {
                    (true, true) => program.copy(self.in_own_block(Area::Input, &part), to),
                    (true, false) => program.send(owner, self.in_own_block(Area::Input, &part)),
                    (false, true) => program.recv(holder, to),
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
