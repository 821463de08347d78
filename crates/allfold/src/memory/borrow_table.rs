//! Records who has borrowed which bytes of one storage, and refuses borrows that conflict.
//!
//! A queued call *books* its bytes, and *activates* the booking when it starts. Bookings may
//! overlap if streams and events order their holders. Active borrows never conflict, whatever the
//! order: memory safety rests on that rule alone.

use std::sync::Arc;

use super::layout::Layout;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::{Node, Order, StreamPosition};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

#[derive(Clone)]
pub(crate) enum Holder {
    /// A guard. If a closure on a stream took it, this has the closure's position in the stream.
    Host(Option<StreamPosition>),
    /// A blocking call of this name, on its caller's thread.
    Caller(&'static str),
    /// A queued call.
    Call(Arc<Node>, Order),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BorrowState {
    Booked,
    Active,
    /// The call failed, and a peer may still touch the bytes.
    Quarantined,
}

struct BorrowEntry {
    id: u64,
    layout: Layout,
    access: Access,
    holder: Holder,
    state: BorrowState,
}

#[derive(Default)]
pub(super) struct BorrowTable {
    entries: Vec<BorrowEntry>,
    next_id: u64,
}

impl BorrowTable {
    /// Adds a borrow, and notes in `after` the calls that the holder has to wait for.
    pub fn add(
        &mut self,
        layout: &Layout,
        access: Access,
        holder: &Holder,
        after: &mut Vec<Arc<Node>>,
    ) -> Result<u64> {
        if access == Access::Write && layout.may_repeat_bytes() {
            return Err(Error::invalid(
                "a view whose elements overlap each other cannot be written",
            ));
        }
        for other in self.overlapping(layout, access, holder) {
            if !other.is_ordered_with(holder) {
                return Err(other.conflict());
            }
            // The stream orders collectives already.
            if let (Holder::Call(node, theirs), Holder::Call(_, ours)) = (&other.holder, holder)
                && (*theirs == Order::Transfer || *ours == Order::Transfer)
            {
                after.push(Arc::clone(node));
            }
        }
        self.next_id += 1;
        self.entries.push(BorrowEntry {
            id: self.next_id,
            layout: layout.clone(),
            access,
            holder: holder.clone(),
            state: match holder {
                Holder::Host(_) | Holder::Caller(_) => BorrowState::Active,
                Holder::Call(..) => BorrowState::Booked,
            },
        });
        Ok(self.next_id)
    }

    /// Makes a booking active. It fails only if a closure kept a guard past its end, or if a failed
    /// call's bytes are quarantined.
    pub fn activate(&mut self, id: u64) -> Result<()> {
        if let Some(own) = self.entries.iter().find(|entry| entry.id == id) {
            let mut overlapping = self.overlapping(&own.layout, own.access, &own.holder);
            if let Some(other) = overlapping.find(|other| other.state != BorrowState::Booked) {
                return Err(other.conflict());
            }
        }
        self.set_state(id, BorrowState::Active);
        Ok(())
    }

    pub fn set_state(&mut self, id: u64, state: BorrowState) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.id == id) {
            entry.state = state;
        }
    }

    pub fn remove(&mut self, id: u64) {
        self.entries.retain(|entry| entry.id != id);
    }

    /// Other holders' borrows that share a byte with `layout`, where at least one side writes.
    fn overlapping(
        &self,
        layout: &Layout,
        access: Access,
        holder: &Holder,
    ) -> impl Iterator<Item = &BorrowEntry> {
        self.entries.iter().filter(move |entry| {
            let is_same_call = matches!((&entry.holder, holder),
                (Holder::Call(a, _), Holder::Call(b, _)) if Arc::ptr_eq(a, b));
            (access == Access::Write || entry.access == Access::Write)
                && !is_same_call
                && entry.layout.overlaps(layout)
        })
    }
}

impl BorrowEntry {
    fn is_ordered_with(&self, holder: &Holder) -> bool {
        match (&self.holder, holder) {
            _ if self.state == BorrowState::Quarantined => false,
            (Holder::Call(held, _), Holder::Call(call, _)) => {
                held.position.precedes(&call.position)
            }
            (Holder::Host(Some(closure)), Holder::Call(call, _)) => {
                closure.precedes(&call.position)
            }
            (Holder::Call(call, _), Holder::Host(Some(closure))) => {
                self.state == BorrowState::Booked && closure.precedes(&call.position)
            }
            _ => false,
        }
    }

    fn conflict(&self) -> Error {
        let purpose = match self.access {
            Access::Read => "reading",
            Access::Write => "writing",
        };
        let holder = match (&self.holder, self.state) {
            (Holder::Host(None), _) => "a guard on the host".to_owned(),
            (Holder::Host(Some(_)), _) => "a guard that a closure on a stream took".to_owned(),
            (Holder::Caller(name), _) => format!("a blocking {name} on another thread"),
            (Holder::Call(node, _), BorrowState::Quarantined) => format!(
                "{}, which failed while a peer could still touch it; it is free again once every \
                 peer has stopped or died, and any GPU has finished with it",
                node.label
            ),
            (Holder::Call(node, _), _) => node.label.to_string(),
        };
        let message = format!("the buffer is borrowed for {purpose} by {holder}");
        Error::new(ErrorKind::Conflict, message)
    }
}
