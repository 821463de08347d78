//! Compares the signatures of many ranks through a tree, so that each rank reads a logarithmic number
//! of cache lines. A small all-reduce is folded on the way.
//!
//! No rank waits for another on the way up. After posting in its cell, a rank counts itself in at its
//! leaf. The last child to reach a node fills it in and goes on to the parent, and all ranks watch the
//! root.
//!
//! The cells remain the record of who has called what. A rank reads them if the root says that the
//! calls differ, and also if the root is long in coming, since a rank may have died or frozen on its
//! way up. So verdicts are the same as in a small group.

use std::ops::Range;
use std::time::{Duration, Instant};

use allfold_kernels::{FoldStage, Reduction};
use allfold_proto::call::{Checked, Collective, Signature};
use allfold_proto::shm::Node;
use allfold_proto::shm::tuning::{INLINE_BYTES, TREE_BYTES, TREE_RADIX};

use super::route::Route;
use crate::group::GroupState;
use crate::memory::{BadRange, Span, StageScratch};
use crate::transport::TreeNode;

/// After waiting this long for the root, a rank reads the cells too.
const PATIENCE: Duration = Duration::from_millis(10);

/// What a node holds if its ranks' calls differ, or some lend memory. It is no call's signature.
const UNLIKE: [u64; 3] = [u64::MAX; 3];

/// What the tree says of a call that this rank has entered.
pub(super) enum Root {
    /// Not all ranks have reached it.
    Pending,
    /// Likewise, and the cells may say more.
    Overdue,
    /// All have entered. If they `are_alike`, they have this rank's signature, and their inputs are
    /// in their cells.
    Complete { are_alike: bool, last_rank: usize },
}

pub(super) struct Tree {
    /// From this rank's leaf to the root.
    path: Vec<Node>,
    scratch: StageScratch,
    waiting_since: Option<Instant>,
}

/// The reduction of a call that the tree folds.
pub(super) fn folded_by_tree(group: &GroupState, call: &Checked) -> Option<Reduction> {
    let (signature, ranks) = (call.signature, group.size());
    let is_small = signature.bytes <= TREE_BYTES as u64 && !signature.is_on_device();
    if call.collective != Collective::AllReduce
        || signature.is_scan()
        || !is_small
        || !group.has_tree()
    {
        return None;
    }
    let (dtype, op) = (signature.dtype(), signature.op()?);
    FoldStage::unrounded(dtype, op, true, true).map(|_| Reduction { dtype, op, ranks })
}

impl Tree {
    /// `None` for a group that has no tree.
    pub fn of(group: &GroupState) -> Option<Self> {
        group.has_tree().then(|| {
            let places: Vec<_> = group.peers.iter().map(|peer| peer.info.cores.place).collect();
            let path = Node::path_of(group.rank, &places);
            Self { path, scratch: StageScratch::with_capacity(TREE_RADIX), waiting_since: None }
        })
    }

    /// Counts this rank in, once for each collective, after it has posted. Returns whether it has
    /// completed the root.
    pub fn climb(&mut self, group: &GroupState, seq: u64, call: &Checked) -> bool {
        self.waiting_since = None;
        let shared = |ranks: &Range<usize>| TreeNode::over(&group.mailboxes, ranks, seq);
        for node in &self.path {
            if !shared(&node.ranks).arrive(node.children().len()) {
                return false;
            }
            let signature_of = |child: Range<usize>| match node.is_leaf() {
                true => Route::unlent_signature_in(group.mailboxes[child.start].cell(seq)),
                false => shared(&child).posted().map(|(words, _)| Signature::from_words(words)),
            };
            // Without an early exit, the cache misses overlap.
            let is_own = |child| signature_of(child) == Some(call.signature);
            let are_alike = node.children().fold(true, |all, child| all & is_own(child))
                && fold(&mut self.scratch, (group, seq), call, node).is_ok();
            let words = if are_alike { call.signature.words() } else { UNLIKE };
            shared(&node.ranks).post(words, group.rank);
        }
        true
    }

    pub fn poll(&mut self, group: &GroupState, seq: u64, signature: Signature) -> Root {
        if let Some((words, last_rank)) = root(group, seq).posted() {
            return Root::Complete { are_alike: words == signature.words(), last_rank };
        }
        let waited = self.waiting_since.get_or_insert_with(Instant::now).elapsed();
        match waited >= PATIENCE || group.has_absent_member() || group.is_over() {
            true => Root::Overdue,
            false => Root::Pending,
        }
    }
}

fn root(group: &GroupState, seq: u64) -> TreeNode<'_> {
    TreeNode::over(&group.mailboxes, &(0..group.size()), seq)
}

/// Copies the result of a call that the tree has folded.
pub(super) fn fetch_result(group: &GroupState, seq: u64, to: Span<'_>) -> Result<(), BadRange> {
    root(group, seq).result().part(0, to.len())?.copy_to(to)
}

/// Folds a node's children into it, if the tree folds this call.
fn fold(
    scratch: &mut StageScratch,
    (group, seq): (&GroupState, u64),
    call: &Checked,
    node: &Node,
) -> Result<(), BadRange> {
    let Some(reduction @ Reduction { dtype, op, ranks }) = folded_by_tree(group, call) else {
        return Ok(());
    };
    let (is_root, bytes) = (node.ranks.len() == ranks, call.signature.bytes as usize);
    let stage = FoldStage::unrounded(dtype, op, node.is_leaf(), is_root).ok_or(BadRange)?;
    let result_of = |ranks: &Range<usize>| TreeNode::over(&group.mailboxes, ranks, seq).result();
    let source = |child: Range<usize>| {
        let whole = match group.mailboxes[child.start].cell(seq) {
            _ if !node.is_leaf() => result_of(&child),
            cell if bytes <= INLINE_BYTES => cell.inline(),
            cell => cell.payload(),
        };
        whole.part(0, stage.from.bytes_for(bytes))
    };
    let dest = result_of(&node.ranks).part(0, stage.to.bytes_for(bytes))?;
    scratch.run((reduction, stage), &[], node.children().map(source), dest)
}
