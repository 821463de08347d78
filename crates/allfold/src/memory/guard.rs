//! The guards through which a program reads and writes the elements of a buffer.

use std::fmt;
use std::ops::{Deref, DerefMut};

use allfold_kernels::DType;

use super::borrow::Borrow;
use super::span::Span;
use crate::element::Element;
use crate::error::Result;

/// The elements of a [`Buffer`](crate::Buffer), borrowed for reading.
///
/// The guard of a strided view, or of one on a device, holds a packed copy of its elements.
pub struct Ref<T: Element> {
    borrow: Borrow,
    len: usize,
    packed: Option<Vec<T>>,
}

/// The elements of a [`Buffer`](crate::Buffer), borrowed for writing.
///
/// The guard of a strided view holds a packed copy, and writes it back when it is dropped.
pub struct RefMut<T: Element>(Ref<T>);

impl<T: Element> Ref<T> {
    /// # Safety
    /// `borrow` must be an active borrow of a view of `len` valid, aligned values of `T`.
    pub(super) unsafe fn new(borrow: Borrow, len: usize) -> Result<Self> {
        let Some(device) = borrow.view().device() else {
            return Ok(Self::on_host(borrow, len));
        };
        let mut packed = vec![T::zeroed(); len];
        // SAFETY: `bool`s are made valid below, whether or not the copy succeeds.
        let span = unsafe { Span::of_mut_elements(&mut packed) };
        let downloaded = borrow.download(device, span);
        if T::dtype() == DType::Bool {
            span.make_bools_valid();
        }
        Ok(Self { borrow: downloaded?, len, packed: Some(packed) })
    }

    fn on_host(borrow: Borrow, len: usize) -> Self {
        let span = borrow.span();
        let packed = span.address().is_none().then(|| {
            let mut packed = vec![T::zeroed(); len];
            // SAFETY: what is written is a copy of valid values of `T`.
            let copied = span.copy_to(unsafe { Span::of_mut_elements(&mut packed) });
            debug_assert!(copied.is_ok());
            packed
        });
        Self { borrow, len, packed }
    }

    fn start(&self) -> *mut T {
        let address = self.borrow.span().address();
        address.map_or(std::ptr::dangling_mut(), <*mut u8>::cast)
    }
}

impl<T: Element> RefMut<T> {
    /// # Safety
    /// As for [`Ref::new`], with a borrow for writing of memory on the host.
    pub(super) unsafe fn new(borrow: Borrow, len: usize) -> Self {
        Self(Ref::on_host(borrow, len))
    }
}

impl<T: Element> Deref for Ref<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match &self.packed {
            Some(packed) => packed,
            // SAFETY: the view is `len` adjacent, aligned values of `T`. The borrow keeps writers
            // out, and that includes peers: they write only under a call's borrow.
            None => unsafe { std::slice::from_raw_parts(self.start(), self.len) },
        }
    }
}

impl<T: Element> Deref for RefMut<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Element> DerefMut for RefMut<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let (start, len) = (self.0.start(), self.0.len);
        match &mut self.0.packed {
            Some(packed) => packed,
            // SAFETY: as in `Ref::deref`, and a borrow for writing keeps readers out too.
            None => unsafe { std::slice::from_raw_parts_mut(start, len) },
        }
    }
}

impl<T: Element> Drop for RefMut<T> {
    fn drop(&mut self) {
        if let Some(packed) = &self.0.packed {
            let copied = Span::of(packed).copy_to(self.0.borrow.span());
            debug_assert!(copied.is_ok());
        }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Ref<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for RefMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
