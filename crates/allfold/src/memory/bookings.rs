//! The bookings that queued calls have on one storage, indexed so that the cost of adding one does
//! not grow with the number of open calls.
//!
//! Calls on different bytes are kept apart by an index of addresses. Calls of one stream on the very
//! same bytes form a *series*, of which a new call usually has to look at the newest alone.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::access::{Access, BorrowState};
use super::strided::Strided;
use crate::stream::{Node, Order};

/// One call's booking of one array.
pub(super) struct Booking {
    pub node: Arc<Node>,
    pub order: Order,
    /// The node's, so that a search need not visit the nodes.
    pub serial: u64,
    /// How many borrows share it, in each [`BorrowState`].
    borrows: [u32; 3],
}

impl Booking {
    pub fn is(&self, state: BorrowState) -> bool {
        self.borrows[state as usize] > 0
    }

    fn is_live(&self) -> bool {
        self.borrows != [0; 3]
    }
}

/// What the bookings of a series have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    array: Strided,
    access: Access,
    stream: u64,
}

/// The size class of an array's extent, its lowest byte, and the claim, which is `None` only in the
/// bounds of a search. An extent in class `n` has at most 2ⁿ bytes, which limits how far below an
/// address the arrays that reach it can start.
type Key = (u32, usize, Option<Claim>);

/// Bookings in the order of their calls.
#[derive(Default)]
pub(super) struct Series {
    /// The first and the last are live. Others are removed only once half of all are not.
    bookings: VecDeque<Booking>,
    dead: usize,
    /// The sums of the bookings' counts.
    borrows: [u32; 3],
}

impl Series {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Booking> {
        self.bookings.iter().filter(|booking| booking.is_live())
    }

    /// A booking in this state, of another call than `except`.
    pub fn find(&self, state: BorrowState, except: Option<&Arc<Node>>) -> Option<&Booking> {
        let all = self.borrows[state as usize];
        let own = except.filter(|_| all > 0).and_then(|node| self.position(node).ok());
        if all == own.map_or(0, |index| self.bookings[index].borrows[state as usize]) {
            return None;
        }
        let is_other = |it: &Booking| except.is_none_or(|node| !Arc::ptr_eq(node, &it.node));
        // Many calls may have ended and yet be booked, so look at those last.
        let ended = self.bookings.partition_point(|booking| booking.node.is_done());
        let mut bookings = self.bookings.range(ended..).chain(self.bookings.range(..ended).rev());
        bookings.find(|booking| booking.is(state) && is_other(booking))
    }

    fn position(&self, node: &Node) -> Result<usize, usize> {
        self.bookings.binary_search_by_key(&node.serial, |booking| booking.serial)
    }

    fn drop_dead(&mut self) {
        while self.bookings.front().is_some_and(|booking| !booking.is_live()) {
            self.bookings.pop_front();
            self.dead -= 1;
        }
        while self.bookings.back().is_some_and(|booking| !booking.is_live()) {
            self.bookings.pop_back();
            self.dead -= 1;
        }
        if 2 * self.dead > self.bookings.len() {
            self.bookings.retain(Booking::is_live);
            self.dead = 0;
        }
    }
}

#[derive(Default)]
pub(super) struct Bookings(BTreeMap<Key, Series>);

impl Bookings {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The series that have a byte in common with `array`, where at least one side writes.
    pub fn overlapping(
        &self,
        array: &Strided,
        access: Access,
    ) -> impl Iterator<Item = (Access, &Series)> {
        let extent = array.extent();
        let (smallest, largest) = (self.0.first_key_value(), self.0.last_key_value());
        let class_after = move |&class: &u32| {
            largest.filter(|(key, _)| key.0 > class)?;
            Some(self.0.range((class + 1, 0, None)..).next()?.0.0)
        };
        let classes = std::iter::successors(smallest.map(|(key, _)| key.0), class_after);
        let nearby = classes.flat_map(move |class| {
            let lowest = extent.start.saturating_sub((1 << class) - 1);
            self.0.range((class, lowest, None)..(class, extent.end, None))
        });
        nearby.filter_map(move |((.., claim), series)| {
            let claim = claim.as_ref().filter(|it| it.access.conflicts_with(access))?;
            claim.array.overlaps(array).then_some((claim.access, series))
        })
    }

    /// The newest booking of exactly this array, with this access, on the stream of `node`.
    pub fn newest(&self, array: &Strided, access: Access, node: &Node) -> Option<&Booking> {
        self.0.get(&key(array, access, node))?.bookings.back()
    }

    /// Counts more `borrows` of a call, which start as booked.
    pub fn add(
        &mut self,
        array: &Strided,
        access: Access,
        (node, order): (&Arc<Node>, Order),
        borrows: u32,
    ) {
        let series = self.0.entry(key(array, access, node)).or_default();
        let index = series.position(node).unwrap_or_else(|index| {
            // Most series never have a second booking.
            series.bookings.reserve_exact(usize::from(series.bookings.is_empty()));
            let booking =
                Booking { node: Arc::clone(node), order, serial: node.serial, borrows: [0; 3] };
            series.bookings.insert(index, booking);
            series.dead += 1;
            index
        });
        let booking = &mut series.bookings[index];
        series.dead -= usize::from(!booking.is_live());
        booking.borrows[BorrowState::Booked as usize] += borrows;
        series.borrows[BorrowState::Booked as usize] += borrows;
    }

    /// Moves one borrow that was added to another state, or with `None` removes it.
    pub fn change(
        &mut self,
        (array, access, node): (&Strided, Access, &Node),
        from: BorrowState,
        to: Option<BorrowState>,
    ) {
        use std::collections::btree_map::Entry;
        let Entry::Occupied(mut entry) = self.0.entry(key(array, access, node)) else { return };
        let series = entry.get_mut();
        let Ok(index) = series.position(node) else { return };
        for counts in [&mut series.bookings[index].borrows, &mut series.borrows] {
            counts[from as usize] -= 1;
            to.into_iter().for_each(|to| counts[to as usize] += 1);
        }
        if series.borrows == [0; 3] {
            entry.remove();
        } else if !series.bookings[index].is_live() {
            series.dead += 1;
            series.drop_dead();
        }
    }
}

fn key(array: &Strided, access: Access, node: &Node) -> Key {
    let extent = array.extent();
    let claim = Claim { array: array.clone(), access, stream: node.position.stream() };
    (extent.len().next_power_of_two().trailing_zeros(), extent.start, Some(claim))
}
