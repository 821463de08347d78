//! The memory that calls work on, and the checks that keep every access to it safe.
//!
//! - A `Storage` is an allocation, a [`View`] picks some of its bytes, and a [`Buffer`] is a view
//!   with an element type. `foreign` makes views of NumPy's and PyTorch's arrays.
//! - A [`Borrow`] is the right to read or write a view. Each storage has a table of its borrows,
//!   which refuses those that conflict.
//! - A [`Span`] or a [`DeviceSpan`] is a checked range of bytes. The layers above copy and fold
//!   only through these, and so need no pointers.
//! - [`StagingPool`] and [`PinnedBuffer`] provide the memory that data passes through on its way.

mod access;
mod blocking_copy;
mod bookings;
mod borrow;
mod borrow_table;
mod buffer;
mod device_span;
mod fold;
pub(crate) mod foreign;
mod guard;
mod layout;
mod lent;
pub(crate) mod operands;
mod pinned_buffer;
#[allow(missing_docs, reason = "it is public only for the simulator")]
pub(crate) mod pool;
mod scan;
mod socket;
#[allow(missing_docs, reason = "it is public only for the simulator")]
pub(crate) mod span;
mod storage;
mod strided;
pub(crate) mod task;

pub(crate) use access::Access;
pub(crate) use borrow::Borrow;
pub use buffer::Buffer;
pub(crate) use device_span::DeviceSpan;
pub(crate) use fold::{FoldScratch, SmallFold, StageScratch};
pub use guard::{Ref, RefMut};
pub(crate) use lent::LentSpan;
pub(crate) use pinned_buffer::PinnedBuffer;
pub(crate) use pool::{StagingLease, StagingPool};
pub(crate) use scan::ScanScratch;
pub(crate) use span::{BadRange, Span};
pub(crate) use storage::View;
pub(crate) use task::Task;
