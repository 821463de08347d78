//! The mailbox: the shared memory through which one rank of a group signals the others on its host.
//!
//! A mailbox holds its owner's flags and notifiers, two *cells*, and rings to each rank of the
//! host. The owner describes collective number n in cell n % 2. Two cells are enough: a call ends
//! only once every rank has entered it, so by the time a rank posts n + 2, all have entered n + 1
//! and are done with n.
//!
//! A cell's *head* is the one cache line that peers poll. It is stored apart from the rest.
//!
//! After the rings come the slots in which copies are timed, and in a large group the nodes of its
//! tree. Pages that are never used take no memory.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use allfold_proto::shm::tuning::{
    CELL_BYTES, INLINE_BYTES, LEAST_TREE_RANKS, MAX_HOST_RANKS, TREE_BYTES,
};

use super::flag::{AnyArmed, Flag, Notifier};
use crate::memory::Span;
use crate::sync::{AtomicU64, Ordering};
use crate::sys::memory::Segment;

/// Flags that different ranks poll are this far apart, since CPUs fetch cache lines in pairs.
const GAP: usize = 128;
const NOTIFIERS_AT: usize = 0;
const COUNTS_AT: usize = 2 * GAP;
const STOPPED_AT: usize = 3 * GAP;
const CORE_AT: usize = STOPPED_AT + 16;
const TRIAL_FLAGS_AT: usize = STOPPED_AT + 64;
const HEADS_AT: usize = 4 * GAP;
const CELLS_AT: usize = HEADS_AT + 2 * GAP;

/// A head holds the call's number, three words, and then the inline payload.
const WORDS_AT: usize = 8;
const INLINE_AT: usize = 64 - INLINE_BYTES;

/// The total size of one rank's rings of one kind, as long as it has at most 64 local peers.
const ALL_RINGS_BYTES: usize = 256 << 10;

/// The two slots in which a rank times its copies.
pub(crate) const TRIAL_BYTES: usize = 64 << 10;

/// A node holds a count, and then a head that runs on into a partial result. That of f16 is f32.
const NODE_RESULT_AT: usize = GAP + 48;
const NODE_BYTES: usize = 2 * GAP + 2 * TREE_BYTES;

/// A rank holds the nodes whose first rank it is. Their sizes round up to different powers of two.
const NODES: usize = MAX_HOST_RANKS.ilog2() as usize + 1;

/// The two kinds of traffic in a group, which never wait for each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TrafficClass {
    Collectives,
    Transfers,
}

/// The ordered channels of frames between two ranks of a group. Across hosts, collectives
/// alternate between the last two. On one host, only calls on a GPU need one, and use `EvenCalls`.
#[derive(Clone, Copy)]
pub(crate) enum ChannelKind {
    Transfers,
    EvenCalls,
    OddCalls,
}

impl ChannelKind {
    #[inline(always)]
    pub fn class(self) -> TrafficClass {
        match self {
            Self::Transfers => TrafficClass::Transfers,
            Self::EvenCalls | Self::OddCalls => TrafficClass::Collectives,
        }
    }
}

/// The words of a cell that only some calls use.
pub(crate) type Details = [AtomicU64; 8];

pub(crate) struct Mailbox {
    segment: Segment,
    layout: MailboxLayout,
}

#[derive(Clone, Copy)]
struct MailboxLayout {
    ranks: usize,
    channel_kinds: usize,
    payload_at: usize,
    cell_bytes: usize,
    ring_bytes: usize,
}

impl MailboxLayout {
    fn new(ranks: usize, spans_hosts: bool) -> Self {
        let payload_at = GAP + (2 * ranks * size_of::<u64>()).next_multiple_of(GAP);
        Self {
            ranks,
            channel_kinds: if spans_hosts { 3 } else { 2 },
            payload_at,
            cell_bytes: payload_at + CELL_BYTES,
            ring_bytes: (ALL_RINGS_BYTES / ranks.next_power_of_two()).clamp(4 << 10, 64 << 10),
        }
    }

    fn ring_at(&self, index: usize) -> usize {
        CELLS_AT + 2 * self.cell_bytes + index * (GAP + self.ring_bytes)
    }

    fn pair_at(&self, channel_kind: ChannelKind, peer: usize) -> usize {
        self.ring_at(channel_kind as usize * self.ranks + peer)
    }

    fn trial_at(&self) -> usize {
        self.ring_at(self.channel_kinds * self.ranks)
    }

    fn node_at(&self, index: usize) -> usize {
        self.trial_at() + TRIAL_BYTES + index * NODE_BYTES
    }

    fn bytes(&self) -> usize {
        self.node_at(if self.ranks >= LEAST_TREE_RANKS { 2 * NODES } else { 0 })
    }
}

impl Mailbox {
    /// `node` is the owner's NUMA node, if it has just one.
    pub fn create(
        ranks: usize,
        spans_hosts: bool,
        node: Option<usize>,
    ) -> io::Result<(Self, OwnedFd)> {
        let layout = MailboxLayout::new(ranks, spans_hosts);
        let (segment, fd) = Segment::create("allfold-group", layout.bytes())?;
        segment.prefer_node(node);
        Ok((Self { segment, layout }, fd))
    }

    pub fn open(fd: impl AsFd, ranks: usize, spans_hosts: bool) -> io::Result<Self> {
        let (segment, layout) =
            (Segment::open(fd)?, MailboxLayout::new(ranks.min(MAX_HOST_RANKS), spans_hosts));
        if segment.len() != layout.bytes() {
            return Err(io::Error::other("it has the wrong size"));
        }
        Ok(Self { segment, layout })
    }

    /// Whether the two mailboxes have the same layout.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.layout.ranks, self.layout.channel_kinds)
            == (other.layout.ranks, other.layout.channel_kinds)
    }

    #[inline(always)]
    fn span(&self, at: usize, len: usize) -> Span<'_> {
        let whole = Span::of_segment(&self.segment);
        whole.part(at, len).unwrap_or(Span::EMPTY)
    }

    #[inline(always)]
    pub fn notifier(&self, class: TrafficClass) -> &Notifier {
        self.segment.get(NOTIFIERS_AT + class as usize * GAP)
    }

    /// The ranks of a host all use the first one's.
    #[inline(always)]
    pub fn any_armed(&self) -> &AnyArmed {
        self.segment.get(NOTIFIERS_AT + 4)
    }

    /// Counts the slices that the owner has published, over all calls.
    #[inline(always)]
    pub fn published(&self) -> &Flag {
        self.segment.get(COUNTS_AT)
    }

    /// Counts the slices that the owner has served, over all calls.
    #[inline(always)]
    pub fn served(&self) -> &Flag {
        self.segment.get(COUNTS_AT + 8)
    }

    /// The number of the last external collective that the owner's device has reached.
    pub fn reached(&self) -> &Flag {
        self.segment.get(COUNTS_AT + 16)
    }

    /// The core on which the owner last had to wait, plus one.
    pub fn waiting_core(&self) -> &AtomicU64 {
        self.segment.get(CORE_AT)
    }

    /// How far the owner's calls of this class have got in stopping, once the group has failed. See
    /// `GroupState::stop`.
    pub fn stopped(&self, class: TrafficClass) -> &Flag {
        self.segment.get(STOPPED_AT + class as usize * 8)
    }

    #[inline(always)]
    pub fn cell(&self, seq: u64) -> MailboxCell<'_> {
        let at = CELLS_AT + (seq % 2) as usize * self.layout.cell_bytes;
        let head = HEADS_AT + (seq % 2) as usize * GAP;
        MailboxCell { mailbox: self, head, at, seq }
    }

    /// The number of the last collective that the owner entered. The first has the number 1.
    pub fn last_entered(&self) -> u64 {
        self.cell(0).number().get().max(self.cell(1).number().get())
    }

    /// The ring from the owner to `peer`, as bytes and as words.
    #[inline(always)]
    pub(crate) fn ring_to(&self, channel_kind: ChannelKind, peer: usize) -> (Span<'_>, &[Flag]) {
        let (at, len) = (self.layout.pair_at(channel_kind, peer) + GAP, self.layout.ring_bytes);
        (self.span(at, len), self.segment.get_many(at, len / size_of::<Flag>()))
    }

    /// Counts the bytes that the owner has read from the ring of `peer`.
    #[inline(always)]
    pub(crate) fn read_from(&self, channel_kind: ChannelKind, peer: usize) -> &Flag {
        self.segment.get(self.layout.pair_at(channel_kind, peer))
    }

    /// Counts the bytes of `peer`'s eager messages that have reached a receive of the owner.
    #[inline(always)]
    pub fn delivered_from(&self, peer: usize) -> &Flag {
        self.segment.get(self.layout.pair_at(ChannelKind::Transfers, peer) + 8)
    }

    pub fn ring_bytes(&self) -> usize {
        self.layout.ring_bytes
    }

    /// For timing copies: the slots, how many pieces the owner has moved, and its choice.
    pub fn trial(&self) -> (Span<'_>, &[Flag; 2]) {
        (self.span(self.layout.trial_at(), TRIAL_BYTES), self.segment.get(TRIAL_FLAGS_AT))
    }
}

/// Where a rank describes one collective to its peers. The owner fills it in, and calls `post`
/// last.
#[derive(Clone, Copy)]
pub(crate) struct MailboxCell<'a> {
    mailbox: &'a Mailbox,
    head: usize,
    at: usize,
    seq: u64,
}

impl<'a> MailboxCell<'a> {
    #[inline(always)]
    fn number(self) -> &'a Flag {
        self.mailbox.segment.get(self.head)
    }

    #[inline(always)]
    fn words(self) -> &'a [AtomicU64; 3] {
        self.mailbox.segment.get(self.head + WORDS_AT)
    }

    #[inline(always)]
    pub fn post(self, words: [u64; 3]) {
        for (place, word) in self.words().iter().zip(words) {
            place.store(word, Ordering::Relaxed);
        }
        self.number().raise(self.seq);
    }

    /// Prefetches the head for writing, which takes it out of the peers' caches. Call it once all
    /// ranks have entered the call before this one. In a tight loop the prefetch overlaps with the
    /// rest of that call, and saves a third of the time.
    #[inline(always)]
    pub fn claim_head(self) {
        self.inline().prefetch_for_writing();
    }

    /// The words that were posted, or `None` if the cell does not hold this call.
    #[inline(always)]
    pub fn posted(self) -> Option<[u64; 3]> {
        let load = |word: &AtomicU64| word.load(Ordering::Relaxed);
        (self.number().get() == self.seq).then(|| self.words().each_ref().map(load))
    }

    /// Words that say where the input is. They share their space with the inline payload.
    #[inline(always)]
    pub fn input_location(self) -> &'a [AtomicU64; INLINE_BYTES / 8] {
        self.mailbox.segment.get(self.head + INLINE_AT)
    }

    #[inline(always)]
    pub fn details(self) -> &'a Details {
        self.mailbox.segment.get(self.at)
    }

    /// An entry of the cell's table, which has two entries for each rank.
    #[inline(always)]
    pub fn table(self, entry: usize) -> &'a AtomicU64 {
        self.mailbox.segment.get(self.at + GAP + entry * 8)
    }

    #[inline(always)]
    pub fn inline(self) -> Span<'a> {
        self.mailbox.span(self.head + INLINE_AT, INLINE_BYTES)
    }

    #[inline(always)]
    pub fn payload(self) -> Span<'a> {
        self.mailbox.span(self.at + self.mailbox.layout.payload_at, CELL_BYTES)
    }
}

/// One node of a group's tree, for one collective. Like the cells, two take turns.
///
/// Unlike a cell, it has several writers. Each child counts itself in, and the one that completes
/// the count fills in the node.
#[derive(Clone, Copy)]
pub(crate) struct TreeNode<'a> {
    /// It has the same head as a cell, and no more.
    head: MailboxCell<'a>,
}

impl<'a> TreeNode<'a> {
    #[inline]
    pub fn over(mailboxes: &'a [Mailbox], ranks: &Range<usize>, seq: u64) -> Self {
        let (mailbox, height) = (&mailboxes[ranks.start], ranks.len().next_power_of_two().ilog2());
        let at = mailbox.layout.node_at(2 * height as usize + (seq % 2) as usize);
        Self { head: MailboxCell { mailbox, head: at + GAP, at, seq } }
    }

    /// Counts a child in. The last of the `children` gets true, and sees all that the others wrote.
    #[inline]
    pub fn arrive(self, children: usize) -> bool {
        let count: &AtomicU64 = self.head.mailbox.segment.get(self.head.at);
        let is_last = count.fetch_add(1, Ordering::AcqRel) == children as u64 - 1;
        if is_last {
            count.store(0, Ordering::Relaxed);
        }
        is_last
    }

    /// Call it once the result is in place. `rank` is the caller.
    #[inline]
    pub fn post(self, words: [u64; 3], rank: usize) {
        self.head.input_location()[0].store(rank as u64, Ordering::Relaxed);
        self.head.post(words);
    }

    /// The words and the rank that were posted, or `None` if the node does not hold this call.
    #[inline]
    pub fn posted(self) -> Option<([u64; 3], usize)> {
        let words = self.head.posted()?;
        Some((words, self.head.input_location()[0].load(Ordering::Relaxed) as usize))
    }

    #[inline]
    pub fn result(self) -> Span<'a> {
        self.head.mailbox.span(self.head.at + NODE_RESULT_AT, 2 * TREE_BYTES)
    }
}
