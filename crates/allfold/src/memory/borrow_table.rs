//! Records who has borrowed which bytes of one storage, and refuses borrows that conflict.
//!
//! A queued call *books* its bytes, and *activates* the booking when it starts. Bookings may
//! overlap if streams and events order their holders. Active borrows never conflict, whatever the
//! order: memory safety rests on that rule alone.

use std::sync::Arc;

use super::access::{Access, BorrowState};
use super::bookings::{Booking, Bookings, Series};
use super::layout::Layout;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::{Node, Order, StreamPosition};

/// Who uses bytes from a thread of the program's.
#[derive(Clone)]
pub(crate) enum Holder {
    /// A guard. If a closure on a stream took it, this has the closure's position in the stream.
    Host(Option<StreamPosition>),
    /// A blocking call of this name, on its caller's thread.
    Caller(&'static str),
}

/// A borrow that is active from its start.
struct Hold {
    id: u64,
    layout: Layout,
    access: Access,
    holder: Holder,
}

#[derive(Default)]
pub(super) struct BorrowTable {
    holds: Vec<Hold>,
    last_id: u64,
    bookings: Bookings,
}

impl BorrowTable {
    /// Adds an active borrow, and returns its id.
    #[inline]
    pub fn hold(&mut self, layout: &Layout, access: Access, holder: &Holder) -> Result<u64> {
        refuse_repeated_writes(layout, access)?;
        if let Some(hold) = self.overlapping_holds(layout, access).next() {
            return Err(hold.conflict());
        }
        if !self.bookings.is_empty() {
            self.check_bookings_for(layout, access, holder)?;
        }
        self.last_id += 1;
        let (id, layout, holder) = (self.last_id, layout.clone(), holder.clone());
        self.holds.push(Hold { id, layout, access, holder });
        Ok(id)
    }

    /// Only a closure may use booked bytes, and only if all those calls come after it.
    #[inline(never)]
    fn check_bookings_for(&self, layout: &Layout, access: Access, holder: &Holder) -> Result<()> {
        for (theirs, series) in self.overlapping_series(layout, access) {
            let comes_after = |booking: &&Booking| matches!(holder, Holder::Host(Some(closure)) if closure.precedes(&booking.node.position));
            let unordered = || series.iter().next().filter(|oldest| !comes_after(oldest));
            if let Some(booking) = in_use(series, None).or_else(unordered) {
                return Err(booking.conflict(theirs));
            }
        }
        Ok(())
    }

    #[inline]
    pub fn release(&mut self, id: u64) {
        self.holds.retain(|hold| hold.id != id);
    }

    /// Checks that a new call is ordered after all other borrowers of these bytes, and notes in
    /// `after` the calls that it has to wait for, besides those that its stream orders.
    pub fn admit(
        &self,
        (layout, access): (&Layout, Access),
        (node, order): (&Node, Order),
        after: &mut Vec<Arc<Node>>,
    ) -> Result<()> {
        refuse_repeated_writes(layout, access)?;
        let comes_before = |hold: &&Hold| matches!(&hold.holder, Holder::Host(Some(closure)) if closure.precedes(&node.position));
        if let Some(hold) = self.overlapping_holds(layout, access).find(|it| !comes_before(it)) {
            return Err(hold.conflict());
        }
        for array in layout.arrays().iter().filter(|_| !self.bookings.is_empty()) {
            // The last call that wrote exactly these bytes has waited for all older borrowers.
            let last_write = self.bookings.newest(array, Access::Write, node);
            let is_recent = |it: &&Booking| last_write.is_none_or(|last| it.serial >= last.serial);
            for (theirs, series) in self.bookings.overlapping(array, access) {
                let unordered = || {
                    series
                        .iter()
                        .next_back()
                        .filter(|it| !it.node.position.precedes(&node.position))
                };
                if let Some(booking) =
                    series.find(BorrowState::Quarantined, None).or_else(unordered)
                {
                    return Err(booking.conflict(theirs));
                }
                // Each write of a series waits for the one before it, but reads run side by side.
                let count = if theirs == Access::Write { 1 } else { usize::MAX };
                let earlier = series.iter().rev().take_while(is_recent).take(count);
                let is_unordered = |it: &&Booking| [it.order, order].contains(&Order::Transfer);
                after.extend(earlier.filter(is_unordered).map(|it| Arc::clone(&it.node)));
            }
        }
        Ok(())
    }

    /// Books bytes for a call that was admitted to them, for so many `borrows`.
    pub fn book(
        &mut self,
        (layout, access): (&Layout, Access),
        call: (&Arc<Node>, Order),
        borrows: u32,
    ) {
        layout.arrays().iter().for_each(|array| self.bookings.add(array, access, call, borrows));
    }

    /// Checks that a call may make its booking active. That fails only if a closure kept a guard
    /// past its end, if a failed call's bytes are quarantined, or if the call starts ahead of its
    /// turn.
    pub fn check_activation(
        &self,
        layout: &Layout,
        access: Access,
        node: &Arc<Node>,
    ) -> Result<()> {
        if let Some(hold) = self.overlapping_holds(layout, access).next() {
            return Err(hold.conflict());
        }
        let conflict = |(theirs, series)| Some(in_use(series, Some(node))?.conflict(theirs));
        self.overlapping_series(layout, access).find_map(conflict).map_or(Ok(()), Err)
    }

    /// Moves a call's borrow to another state, or with `None` removes it.
    pub fn change(
        &mut self,
        (layout, access, node): (&Layout, Access, &Node),
        from: BorrowState,
        to: Option<BorrowState>,
    ) {
        layout.arrays().iter().for_each(|it| self.bookings.change((it, access, node), from, to));
    }

    pub fn is_borrowed(&self, layout: &Layout) -> bool {
        self.overlapping_holds(layout, Access::Write).next().is_some()
            || self.overlapping_series(layout, Access::Write).next().is_some()
    }

    /// Other threads' borrows that share a byte with `layout`, where at least one side writes.
    #[inline]
    fn overlapping_holds(&self, layout: &Layout, access: Access) -> impl Iterator<Item = &Hold> {
        let holds = self.holds.iter();
        holds.filter(move |hold| hold.access.conflicts_with(access) && hold.layout.overlaps(layout))
    }

    fn overlapping_series(
        &self,
        layout: &Layout,
        access: Access,
    ) -> impl Iterator<Item = (Access, &Series)> {
        layout.arrays().iter().flat_map(move |array| self.bookings.overlapping(array, access))
    }
}

#[inline]
fn refuse_repeated_writes(layout: &Layout, access: Access) -> Result<()> {
    match access == Access::Write && layout.may_repeat_bytes() {
        true => Err(Error::invalid("a view whose elements overlap each other cannot be written")),
        false => Ok(()),
    }
}

/// A booking whose bytes a call other than `except`, or a peer, may be touching.
fn in_use<'a>(series: &'a Series, except: Option<&Arc<Node>>) -> Option<&'a Booking> {
    let find = |state| series.find(state, except);
    find(BorrowState::Quarantined).or_else(|| find(BorrowState::Active))
}

impl Hold {
    #[cold]
    fn conflict(&self) -> Error {
        let holder = match &self.holder {
            Holder::Host(None) => "a guard on the host".to_owned(),
            Holder::Host(Some(_)) => "a guard that a closure on a stream took".to_owned(),
            Holder::Caller(name) => format!("a blocking {name} on another thread"),
        };
        conflict(self.access, &holder)
    }
}

impl Booking {
    #[cold]
    fn conflict(&self, access: Access) -> Error {
        let label = &self.node.label;
        let holder = match self.is(BorrowState::Quarantined) {
            true => format!(
                "{label}, which failed while a peer could still touch it; it is free again once \
                 every peer has stopped or died, and any GPU has finished with it"
            ),
            false => format!("{label}; wait for that first"),
        };
        conflict(access, &holder)
    }
}

fn conflict(access: Access, holder: &str) -> Error {
    let purpose = match access {
        Access::Read => "reading",
        Access::Write => "writing",
    };
    Error::new(ErrorKind::Conflict, format!("the buffer is borrowed for {purpose} by {holder}"))
}
