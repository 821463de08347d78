//! A slice's way up the fold tree, and down again.
//!
//! The *nodes* of level 0 are hosts, and their children are ranks. A node of a higher level has up
//! to `RADIX` nodes of the level below, and the top node up to `TOP_RADIX`. Each level cuts the
//! slice's *cells* into smaller ones, and in each node one rank *owns* each cell. On the way up, it
//! collects that cell from its owners in the node's children, and folds it. On the way down, it
//! diffuses the result to the same ranks.
//!
//! With up to `TOP_RADIX` hosts, that makes five stages: reduce-scatter inside the host, collect
//! along the rail, add, diffuse, and all-gather inside the host.

use std::ops::Range;

use allfold_kernels::Staging;

use super::host_map::HostMap;
use super::program::{Mix, Place, Program};
use super::tuning;
use super::tuning::{FULL_MESSAGE, LEAST_RAIL, LEAST_SHARD, MAX_LEVELS, RADIX, TOP_RADIX};
use crate::shm::tuning::shard;

/// Part of a slice.
#[derive(Clone)]
pub(super) struct Cell {
    pub range: Range<usize>,
    /// Which of its parent's parts it was at each level.
    digits: [u16; MAX_LEVELS],
}

/// The hosts that take part.
#[derive(Clone, Copy)]
pub(super) enum Hosts {
    All,
    Only(usize),
    AllBut(usize),
}

pub(super) struct Tree<'a> {
    map: &'a HostMap,
    rank: usize,
    hosts: Hosts,
    count: usize,
    top: usize,
    bytes: usize,
    /// Into how many parts each level cuts a cell.
    parts: [usize; MAX_LEVELS],
    /// Moves the owners on from slice to slice, which evens out what does not divide evenly.
    turn: usize,
    /// Each child of the top node folds all cells, so the top level has no way down.
    is_top_whole: bool,
    /// The one child of the top node that owns cells, if not all do.
    top_owner: Option<usize>,
}

/// How many hosts a full node of this level has, below the top.
fn span(level: usize) -> usize {
    RADIX.pow(level as u32)
}

impl<'a> Tree<'a> {
    /// With one owner in each node, whatever the length.
    pub fn for_roll_call(map: &'a HostMap, rank: usize, bytes: usize) -> Self {
        Self {
            parts: [1; MAX_LEVELS],
            is_top_whole: true,
            ..Self::new(map, rank, Hosts::All, bytes, 0)
        }
    }

    pub fn new(map: &'a HostMap, rank: usize, hosts: Hosts, bytes: usize, turn: usize) -> Self {
        let (count, widest) = match hosts {
            Hosts::All => (map.hosts(), map.widest()),
            Hosts::Only(host) => (1, map.ranks_on(host).len()),
            Hosts::AllBut(_) => (map.hosts() - 1, map.widest()),
        };
        let is_enough =
            |&top: &usize| count <= if top == 0 { 1 } else { TOP_RADIX * span(top - 1) };
        let top = (0..MAX_LEVELS).find(is_enough).unwrap_or(MAX_LEVELS - 1);
        let mut parts = [1; MAX_LEVELS];
        parts[0] = (bytes / LEAST_RAIL).clamp(1, widest);
        // Above the first level, one host may have to send all the cells of a short child.
        let least = |level| LEAST_SHARD.max(if level > 1 { FULL_MESSAGE / widest } else { 0 });
        Self {
            map,
            rank,
            hosts,
            count,
            top,
            bytes,
            parts,
            turn,
            is_top_whole: false,
            top_owner: None,
        }
        .with_shards(least)
    }

    /// For a slice that one rank sends to all the owners, a message for each cell.
    pub fn for_one_sender(self) -> Self {
        self.with_shards(|_| FULL_MESSAGE)
    }

    /// Cuts the rails as finely as there are owners, but into no less than `least` for each level.
    fn with_shards(mut self, least: impl Fn(usize) -> usize) -> Self {
        let mut len = self.bytes / self.parts[0];
        for level in 1..=self.top {
            self.parts[level] = (len / least(level)).clamp(1, self.owning_children(level, 0));
            len /= self.parts[level];
        }
        self
    }

    /// For an all-reduce: leaves out the top level's way down, where that is faster.
    pub fn shortened(mut self, call_bytes: usize) -> Self {
        let children = self.children(self.top, 0);
        let fewest_hosts = self.count - (children - 1) * span(self.top - 1);
        // Beyond two hosts it adds traffic, which every slice of a long call would pay for.
        let bytes = if self.count == 2 { self.bytes } else { call_bytes };
        if tuning::folds_whole(bytes / fewest_hosts, children) {
            (self.is_top_whole, self.parts[self.top]) = (true, 1);
        }
        self
    }

    /// For a reduce. Of two hosts the root's folds all, which takes in no more and saves a hop.
    pub fn towards(mut self, root: usize) -> Self {
        if self.count == 2 {
            (self.top_owner, self.parts[self.top]) = (Some(self.map.host_of(root)), 1);
        }
        self
    }

    fn ranks_on(&self, host: usize) -> &'a [usize] {
        self.map.ranks_on(match self.hosts {
            Hosts::All => host,
            Hosts::Only(only) => only,
            Hosts::AllBut(skipped) => host + usize::from(host >= skipped),
        })
    }

    /// The first host of this rank's node. It must be on one of the hosts.
    fn own_node(&self, level: usize) -> usize {
        let host = match (self.hosts, self.map.host_of(self.rank)) {
            (Hosts::All, host) => host,
            (Hosts::Only(_), _) => 0,
            (Hosts::AllBut(skipped), host) => host - usize::from(host > skipped),
        };
        if level == self.top { 0 } else { host - host % span(level) }
    }

    fn children(&self, level: usize, node: usize) -> usize {
        match level {
            0 => self.ranks_on(node).len(),
            _ if level == self.top => self.count.div_ceil(span(level - 1)),
            _ => span(level).min(self.count - node).div_ceil(span(level - 1)),
        }
    }

    /// A last child that is short of hosts owns no cells if another can, since its few uplinks
    /// already carry as much as all those of a full child.
    fn owning_children(&self, level: usize, node: usize) -> usize {
        match level {
            0 => self.children(level, node),
            _ => ((self.count - node) / span(level - 1)).clamp(1, self.children(level, node)),
        }
    }

    /// The owner of `cell` in one child of a node.
    fn owner_in_child(&self, level: usize, node: usize, child: usize, cell: &Cell) -> usize {
        match level {
            0 => self.ranks_on(node)[child],
            _ => self.owner(level - 1, node + child * span(level - 1), cell),
        }
    }

    fn owner(&self, level: usize, node: usize, cell: &Cell) -> usize {
        let children = self.owning_children(level, node);
        // Where a level has fewer parts than children, each rail uses other children.
        let turn = self.turn + if level == 0 { 0 } else { usize::from(cell.digits[0]) };
        let child =
            (usize::from(cell.digits[level]) * children / self.parts[level] + turn) % children;
        let child = self.top_owner.filter(|_| level == self.top).unwrap_or(child);
        self.owner_in_child(level, node, child, cell)
    }

    /// The owners of `cell` in the children of this rank's node, in order.
    fn owners_below(&self, level: usize, cell: &Cell) -> impl Iterator<Item = usize> + Clone {
        let node = self.own_node(level);
        (0..self.children(level, node))
            .map(move |child| self.owner_in_child(level, node, child, cell))
    }

    /// The same without this rank, starting after it, so that not all ranks send to one at once.
    fn others_below(&self, level: usize, cell: &Cell) -> impl Iterator<Item = usize> {
        let owners = self.owners_below(level, cell);
        let is_other = |owner: &usize| *owner != self.rank;
        owners.clone().skip_while(is_other).skip(1).chain(owners.take_while(is_other))
    }

    fn own_owner(&self, level: usize, cell: &Cell) -> usize {
        self.owner(level, self.own_node(level), cell)
    }

    fn cut(&self, level: usize, cell: &Cell) -> impl Iterator<Item = Cell> + use<> {
        let (parts, cell) = (self.parts[level], cell.clone());
        (0..parts).filter_map(move |digit| {
            let (shard, at) = (shard(cell.range.len(), digit, parts), cell.range.start);
            let mut part = cell.clone();
            part.range = at + shard.start..at + shard.end;
            part.digits[level] = digit as u16;
            (parts == 1 || !shard.is_empty()).then_some(part)
        })
    }

    /// Visits, in order, the cells that `level` is handed, keeping those that `keep` wants at each
    /// level below.
    fn walk(
        &self,
        level: usize,
        keep: &dyn Fn(usize, &Cell) -> bool,
        visit: &mut dyn FnMut(&Cell),
    ) {
        let Some(below) = level.checked_sub(1) else {
            return visit(&Cell { range: 0..self.bytes, digits: [0; MAX_LEVELS] });
        };
        self.walk(below, keep, &mut |cell| {
            self.cut(below, cell).filter(|part| keep(below, part)).for_each(|part| visit(&part));
        });
    }

    /// Visits the cells that this rank owns below `level`.
    fn walk_own(&self, level: usize, visit: &mut dyn FnMut(&Cell)) {
        self.walk(level, &|below, cell| self.own_owner(below, cell) == self.rank, visit);
    }

    /// Visits every cell of the top level, with its owner.
    pub fn walk_top(&self, mut visit: impl FnMut(&Cell, usize)) {
        self.walk(self.top + 1, &|_, _| true, &mut |cell| {
            visit(cell, self.owner(self.top, 0, cell))
        });
    }

    /// Folds every rank's `source`. The top level's owners get their cells of `result`; without
    /// one, the program's last partials say where those are. Without `staging` the fold is `Xor`.
    pub fn go_up(
        &self,
        program: &mut Program,
        staging: Option<Staging>,
        source: Place,
        result: Option<Place>,
    ) {
        let entered = enter(program, self.rank, staging, source);
        program.end_round();
        program.partials.push(entered);
        for level in 0..=self.top {
            let mix = staging
                .map_or(Mix::Xor, |it| program.mix(it, level, self.top, self.own_node(level)));
            let is_whole = level == self.top && self.is_top_whole;
            let mut taken = 0;
            self.walk_own(level, &mut |cell| {
                let partial = program.partials[taken];
                taken += 1;
                for part in self.cut(level, cell) {
                    let at = part.range.start - cell.range.start;
                    let own = partial.part(mix.source_range(at..at + part.range.len()));
                    let owner = if is_whole { self.rank } else { self.own_owner(level, &part) };
                    if owner != self.rank {
                        program.send(owner, own);
                        continue;
                    }
                    if is_whole {
                        self.others_below(level, &part).for_each(|other| program.send(other, own));
                    }
                    let to =
                        result.filter(|_| level == self.top).map(|it| it.part(part.range.clone()));
                    let folded =
                        program.fold(self.rank, self.owners_below(level, &part), own, mix, to);
                    program.partials.push(folded);
                }
            });
            program.partials.drain(..taken);
            if let (0, Some(staging)) = (level, staging) {
                for index in 0..program.partials.len() {
                    program.round_device_result(self.rank, staging, index);
                }
            }
            program.end_round();
        }
    }

    /// Spreads the top level's cells over every rank's `result`, but for a rank that `has_it`.
    pub fn go_down(&self, program: &mut Program, result: Place, has_it: Option<usize>) {
        for level in (0..self.top + usize::from(!self.is_top_whole)).rev() {
            self.walk_own(level, &mut |cell| {
                for part in self.cut(level, cell) {
                    let (owner, place) =
                        (self.own_owner(level, &part), result.part(part.range.clone()));
                    if owner == self.rank {
                        let others = self.others_below(level, &part);
                        others
                            .filter(|&other| Some(other) != has_it)
                            .for_each(|other| program.send(other, place));
                    } else if has_it != Some(self.rank) {
                        program.recv(owner, place);
                    }
                }
            });
            program.end_round();
        }
    }
}

/// Applies this rank's own factor, if the call has one. Returns what the first level folds.
pub(super) fn enter(
    program: &mut Program,
    rank: usize,
    staging: Option<Staging>,
    source: Place,
) -> Place {
    // A device's fold takes every rank's factor.
    match staging.and_then(Staging::alone).filter(|_| !program.folds_on_device) {
        Some(stage) => program.fold(rank, [rank].into_iter(), source, Mix::Call(stage), None),
        None => source,
    }
}
