//! Borrows, which are the only way to a buffer's bytes. Each holds an entry in its storage's borrow
//! table until it is dropped.

use std::sync::Arc;

use smallvec::SmallVec;

use super::access::{Access, BorrowState};
use super::borrow_table::{BorrowTable, Holder};
use super::device_span::DeviceSpan;
use super::span::Span;
use super::storage::View;
use crate::error::Result;
use crate::stream::{Node, Order};
use crate::sync::MutexGuard;

pub(crate) struct Borrow {
    view: View,
    access: Access,
    entry: Entry,
}

/// How the borrow table knows a borrow.
enum Entry {
    Hold { id: u64 },
    Booking { node: Arc<Node>, state: BorrowState },
}

/// Some bytes, and what a borrower wants to do with them.
pub(crate) type Claim<'a> = (&'a View, Access);

/// The borrow tables of some claims. While it lives, nobody sees half of their borrows.
struct Tables<'a>(SmallVec<[(&'a View, MutexGuard<'a, BorrowTable>); 2]>);

impl<'a> Tables<'a> {
    fn lock(claims: impl Iterator<Item = Claim<'a>>) -> Result<Self> {
        let mut views: SmallVec<[_; 2]> = claims.map(|(view, _)| view).collect();
        views.iter().try_for_each(|view| view.check_process())?;
        // Locking in address order cannot deadlock.
        views.sort_unstable_by_key(|view| Arc::as_ptr(&view.storage));
        views.dedup_by_key(|view| Arc::as_ptr(&view.storage));
        Ok(Self(views.into_iter().map(|view| (view, view.storage.borrow_table.lock())).collect()))
    }

    fn of(&mut self, view: &View) -> &mut BorrowTable {
        let storage = Arc::as_ptr(&view.storage);
        let index = self.0.partition_point(|(other, _)| Arc::as_ptr(&other.storage) < storage);
        &mut self.0[index].1
    }
}

impl Borrow {
    /// Takes active borrows: all of them, or none.
    pub fn hold_all(claims: &[Claim<'_>], holder: &Holder) -> Result<Vec<Self>> {
        let (mut tables, mut ids) =
            (Tables::lock(claims.iter().copied())?, Vec::with_capacity(claims.len()));
        for &(view, access) in claims {
            match tables.of(view).hold(&view.layout, access, holder) {
                Ok(id) => ids.push(id),
                Err(error) => {
                    claims.iter().zip(ids).for_each(|((view, _), id)| tables.of(view).release(id));
                    return Err(error);
                }
            }
        }
        drop(tables);
        Ok(claims
            .iter()
            .zip(ids)
            .map(|(&claim, id)| Self::new(claim, Entry::Hold { id }))
            .collect())
    }

    /// Borrows for the blocking call `name`, unless someone has or has booked the bytes.
    #[inline]
    pub fn for_caller(view: &View, access: Access, name: &'static str) -> Option<Self> {
        view.check_process().ok()?;
        let mut borrow_table = view.storage.borrow_table.lock();
        let id = borrow_table.hold(&view.layout, access, &Holder::Caller(name)).ok()?;
        Some(Self::new((view, access), Entry::Hold { id }))
    }

    /// Books a queued call's input and output, both or neither, and makes the call wait for the
    /// earlier ones that use its bytes. `kept` gets a second borrow of each, which stays booked and
    /// so can outlast the call.
    pub fn book_both(
        claims: [Option<Claim<'_>>; 2],
        node: &Arc<Node>,
        order: Order,
        kept: Option<&mut Vec<Self>>,
    ) -> Result<[Option<Self>; 2]> {
        let all = claims.into_iter().flatten();
        let (mut tables, mut after) = (Tables::lock(all.clone())?, Vec::new());
        for (view, access) in all.clone() {
            tables.of(view).admit((&view.layout, access), (node, order), &mut after)?;
        }
        let borrows = if kept.is_some() { 2 } else { 1 };
        for (view, access) in all.clone() {
            tables.of(view).book((&view.layout, access), (node, order), borrows);
        }
        drop(tables);
        after.iter().for_each(|earlier| node.come_after(earlier));
        let state = BorrowState::Booked;
        let booked = |claim| Self::new(claim, Entry::Booking { node: Arc::clone(node), state });
        kept.into_iter().for_each(|kept| kept.extend(all.clone().map(booked)));
        Ok(claims.map(|claim| claim.map(booked)))
    }

    #[inline]
    fn new((view, access): Claim<'_>, entry: Entry) -> Self {
        Self { view: view.clone(), access, entry }
    }

    /// Turns a call's booking into the right to touch the bytes.
    pub fn activate(&mut self) -> Result<()> {
        let Self { view, access, entry: Entry::Booking { node, state } } = self else {
            return Ok(());
        };
        let mut borrow_table = view.storage.borrow_table.lock();
        borrow_table.check_activation(&view.layout, *access, node)?;
        let earlier = std::mem::replace(state, BorrowState::Active);
        borrow_table.change((&view.layout, *access, node), earlier, Some(*state));
        Ok(())
    }

    /// Quarantines the bytes after a failure: later calls are refused too, however they are
    /// ordered.
    pub fn quarantine(&mut self) {
        if let Self { view, access, entry: Entry::Booking { node, state } } = self {
            let earlier = std::mem::replace(state, BorrowState::Quarantined);
            let mut borrow_table = view.storage.borrow_table.lock();
            borrow_table.change((&view.layout, *access, node), earlier, Some(*state));
        }
    }

    /// Whether this is a forked child's copy of a call's borrow.
    pub fn is_inherited(&self) -> bool {
        matches!(&self.entry, Entry::Booking { node, .. } if node.fork_guard.is_inherited())
    }

    fn is_active(&self) -> bool {
        matches!(self.entry, Entry::Hold { .. } | Entry::Booking { state: BorrowState::Active, .. })
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// The bytes, if they are on a device. Empty until the borrow is active.
    pub fn device_span(&self) -> DeviceSpan<'_> {
        if !self.is_active() || self.view.device().is_none() {
            return DeviceSpan::EMPTY;
        }
        let (storage, is_writable) =
            (self.view.storage_start().addr(), self.access == Access::Write);
        // SAFETY: as in `span`.
        unsafe { DeviceSpan::of_layout(storage as u64, &self.view.layout, is_writable) }
    }

    /// The bytes, if they are on the host. Empty until the borrow is active.
    pub fn span(&self) -> Span<'_> {
        if !self.is_active() || self.view.device().is_some() {
            return Span::EMPTY;
        }
        let is_writable = self.access == Access::Write;
        // SAFETY: the layout lies inside the storage, which `view` keeps alive, and the borrow
        // table admits no conflicting active borrow.
        unsafe { Span::of_layout(self.view.storage_start(), &self.view.layout, is_writable) }
    }
}

impl Drop for Borrow {
    fn drop(&mut self) {
        let mut borrow_table = self.view.storage.borrow_table.lock();
        match &self.entry {
            Entry::Hold { id } => borrow_table.release(*id),
            Entry::Booking { node, state } => {
                borrow_table.change((&self.view.layout, self.access, node), *state, None);
            }
        }
    }
}
