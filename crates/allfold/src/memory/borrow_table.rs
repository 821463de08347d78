//! Who has borrowed which bytes of one storage, and who may join them.
//!
//! A queued call *books* its bytes, and *activates* the booking when it starts. Bookings may
//! overlap if streams and events order their holders. Active borrows never conflict, whatever the
//! order: memory safety rests on that rule alone.

use std::sync::Arc;

use super::layout::Layout;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::{Node, Order, Place};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

#[derive(Clone)]
pub(crate) enum Holder {
    /// A guard, with the place of the closure that took it, if one did.
    Host(Option<Place>),
    /// A blocking call of this name, on its caller's thread.
    Caller(&'static str),
    Call(Arc<Node>, Order),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Booked,
    Active,
    /// The call failed, and a peer may still touch the bytes.
    Quarantined,
}

struct Entry {
    id: u64,
    layout: Layout,
    access: Access,
    holder: Holder,
    phase: Phase,
}

#[derive(Default)]
pub(super) struct BorrowTable {
    entries: Vec<Entry>,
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
        for rival in self.rivals(layout, access, holder) {
            if !rival.is_ordered_with(holder) {
                return Err(rival.conflict());
            }
            // The stream orders collectives already.
            if let (Holder::Call(node, theirs), Holder::Call(_, ours)) = (&rival.holder, holder)
                && (*theirs == Order::Transfer || *ours == Order::Transfer)
            {
                after.push(Arc::clone(node));
            }
        }
        self.next_id += 1;
        self.entries.push(Entry {
            id: self.next_id,
            layout: layout.clone(),
            access,
            holder: holder.clone(),
            phase: match holder {
                Holder::Host(_) | Holder::Caller(_) => Phase::Active,
                Holder::Call(..) => Phase::Booked,
            },
        });
        Ok(self.next_id)
    }

    /// Fails only if a closure kept a guard past its end, or a failed call's bytes are detained.
    pub fn activate(&mut self, id: u64) -> Result<()> {
        if let Some(own) = self.entries.iter().find(|entry| entry.id == id) {
            let mut rivals = self.rivals(&own.layout, own.access, &own.holder);
            if let Some(rival) = rivals.find(|rival| rival.phase != Phase::Booked) {
                return Err(rival.conflict());
            }
        }
        self.set_phase(id, Phase::Active);
        Ok(())
    }

    pub fn set_phase(&mut self, id: u64, phase: Phase) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.id == id) {
            entry.phase = phase;
        }
    }

    pub fn remove(&mut self, id: u64) {
        self.entries.retain(|entry| entry.id != id);
    }

    fn rivals(
        &self,
        layout: &Layout,
        access: Access,
        holder: &Holder,
    ) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| {
            let is_same_call = matches!((&entry.holder, holder),
                (Holder::Call(a, _), Holder::Call(b, _)) if Arc::ptr_eq(a, b));
            (access == Access::Write || entry.access == Access::Write)
                && !is_same_call
                && entry.layout.overlaps(layout)
        })
    }
}

impl Entry {
    fn is_ordered_with(&self, newcomer: &Holder) -> bool {
        match (&self.holder, newcomer) {
            _ if self.phase == Phase::Quarantined => false,
            (Holder::Call(held, _), Holder::Call(call, _)) => held.place.precedes(&call.place),
            (Holder::Host(Some(closure)), Holder::Call(call, _)) => closure.precedes(&call.place),
            (Holder::Call(call, _), Holder::Host(Some(closure))) => {
                self.phase == Phase::Booked && closure.precedes(&call.place)
            }
            _ => false,
        }
    }

    fn conflict(&self) -> Error {
        let purpose = match self.access {
            Access::Read => "reading",
            Access::Write => "writing",
        };
        let holder = match (&self.holder, self.phase) {
            (Holder::Host(None), _) => "a guard on the host".to_owned(),
            (Holder::Host(Some(_)), _) => "a guard that a closure on a stream took".to_owned(),
            (Holder::Caller(name), _) => format!("a blocking {name} on another thread"),
            (Holder::Call(node, _), Phase::Quarantined) => format!(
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
