//! Borrows, which are the only way to a buffer's bytes. Each holds an entry in its storage's borrow
//! table until it is dropped.

use std::sync::Arc;

use super::borrow_table::{Access, BorrowState, Holder};
use super::device_span::DeviceSpan;
use super::span::Span;
use super::storage::View;
use crate::error::Result;

pub(crate) struct Borrow {
    view: View,
    access: Access,
    id: u64,
    is_active: bool,
}

impl Borrow {
    /// Takes all the borrows, or none. A queued call is made to wait for the earlier calls that use
    /// its bytes.
    pub fn take_all(claims: &[(&View, Access)], holder: &Holder) -> Result<Vec<Self>> {
        claims.iter().try_for_each(|(view, _)| view.check_process())?;
        // Locking in address order cannot deadlock, and nobody sees half of the borrows.
        let mut storages: Vec<_> = claims.iter().map(|(view, _)| &view.storage).collect();
        storages.sort_unstable_by_key(|storage| Arc::as_ptr(storage));
        storages.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let mut borrow_tables: Vec<_> = storages.iter().map(|s| s.borrow_table.lock()).collect();
        let index = |view: &View| {
            storages.partition_point(|storage| Arc::as_ptr(storage) < Arc::as_ptr(&view.storage))
        };

        let mut ids = Vec::with_capacity(claims.len());
        let mut after = Vec::new();
        for &(view, access) in claims {
            match borrow_tables[index(view)].add(&view.layout, access, holder, &mut after) {
                Ok(id) => ids.push(id),
                Err(error) => {
                    for (&(view, _), id) in claims.iter().zip(ids) {
                        borrow_tables[index(view)].remove(id);
                    }
                    return Err(error);
                }
            }
        }
        drop(borrow_tables);
        if let Holder::Call(node, _) = holder {
            after.iter().for_each(|earlier| node.come_after(earlier));
        }
        let borrow = |(&(view, access), id): (&(&View, Access), u64)| Self {
            view: view.clone(),
            access,
            id,
            is_active: !matches!(holder, Holder::Call(..)),
        };
        Ok(claims.iter().zip(ids).map(borrow).collect())
    }

    /// Borrows for the blocking call `name`, unless someone has or has booked the bytes.
    #[inline]
    pub fn for_caller(view: &View, access: Access, name: &'static str) -> Option<Self> {
        view.check_process().ok()?;
        let mut borrow_table = view.storage.borrow_table.lock();
        let id =
            borrow_table.add(&view.layout, access, &Holder::Caller(name), &mut Vec::new()).ok()?;
        Some(Self { view: view.clone(), access, id, is_active: true })
    }

    /// Turns a call's booking into the right to touch the bytes.
    pub fn activate(&mut self) -> Result<()> {
        self.view.storage.borrow_table.lock().activate(self.id)?;
        self.is_active = true;
        Ok(())
    }

    /// Quarantines the bytes after a failure: later calls are refused too, however they are
    /// ordered.
    pub fn quarantine(&self) {
        let mut borrow_table = self.view.storage.borrow_table.lock();
        borrow_table.set_state(self.id, BorrowState::Quarantined);
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// The bytes, if they are on a device. Empty until the borrow is active.
    pub fn device_span(&self) -> DeviceSpan<'_> {
        if !self.is_active || self.view.device().is_none() {
            return DeviceSpan::EMPTY;
        }
        let (storage, is_writable) =
            (self.view.storage_start().addr(), self.access == Access::Write);
        // SAFETY: as in `span`.
        unsafe { DeviceSpan::of_layout(storage as u64, &self.view.layout, is_writable) }
    }

    /// The bytes, if they are on the host. Empty until the borrow is active.
    pub fn span(&self) -> Span<'_> {
        if !self.is_active || self.view.device().is_some() {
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
        self.view.storage.borrow_table.lock().remove(self.id);
    }
}
