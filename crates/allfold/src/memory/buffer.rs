//! The public [`Buffer`]: a typed view of memory on the host or on a GPU.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::access::Access;
use super::borrow::Borrow;
use super::borrow_table::Holder;
use super::guard::{Ref, RefMut};
use super::layout::Layout;
use super::span::Span;
use super::storage::View;
use crate::device::{Device, Extent};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::stream::StreamPosition;
use crate::sys::memory::Segment;

/// A view of memory that async calls can use. Clones and sub-views alias it.
///
/// Each byte has many readers or one writer, across threads and calls. That is checked at run
/// time: a conflict is an error that names the holder, and disjoint views never conflict.
///
/// A buffer from a [`Device`] is in that GPU's memory.
///
/// Serde stores a buffer as the sequence of its elements, and reads it back into new heap memory.
///
/// ```
/// use allfold::Buffer;
///
/// let all = Buffer::from(vec![1, 2, 3, 4]);
/// let (even, odd) = (all.strided(0, &[(2, 2)])?, all.strided(1, &[(2, 2)])?);
/// let ([odd], [mut even]) = Buffer::try_borrow_many([&odd], [&even])?;
/// even.copy_from_slice(&odd);
/// assert!(all.try_borrow().is_err());
/// drop(even);
/// assert_eq!(*all.try_borrow()?, [2, 2, 4, 4]);
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone)]
pub struct Buffer<T: Element> {
    pub(super) view: View,
    pub(super) len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// The first `len` elements of a fresh segment.
    pub(crate) fn shared(segment: Segment, len: usize, export: impl Any + Send + Sync) -> Self {
        assert!(segment.start().cast::<T>().is_aligned());
        let view = View::from_segment(segment, len * size_of::<T>(), Box::new(export));
        Self::of(view, len)
    }

    /// `extent` holds exactly `len` elements.
    pub(crate) fn on_device(device: Device, extent: Extent, len: usize) -> Self {
        assert_eq!(extent.len(), len * size_of::<T>());
        Self::of(View::from_extent(device, extent), len)
    }

    pub(crate) fn zero_on(&self, device: Device) -> Result<()> {
        self.borrow_for_writing()?.zero(device).map(drop)
    }

    pub(crate) fn extent(&self) -> Option<&Extent> {
        self.view.extent()
    }

    fn borrow_for_writing(&self) -> Result<Borrow> {
        let holder = Holder::Host(StreamPosition::of_running_closure());
        Borrow::hold_all(&[(&self.view, Access::Write)], &holder).map(|mut all| all.remove(0))
    }

    fn of(view: View, len: usize) -> Self {
        let element = PhantomData;
        Self { view, len, element }
    }

    pub(crate) fn view(&self) -> &View {
        &self.view
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The GPU whose memory this is, or `None` on the host.
    pub fn device(&self) -> Option<Device> {
        self.view.device()
    }

    /// Where the first element is on its device, for kernels of your own. Borrows cannot see those.
    pub fn device_address(&self) -> Option<u64> {
        self.device().map(|_| self.view.address())
    }

    /// Overwrites the elements, on the host or on a device, unless a guard or a call has any of
    /// them.
    pub fn copy_from(&self, values: &[T]) -> Result<()> {
        if values.len() != self.len {
            let (given, len) = (values.len(), self.len);
            return Err(Error::invalid(format_args!(
                "{given} values cannot fill a buffer of {len} elements"
            )));
        }
        match self.device() {
            Some(device) => self.borrow_for_writing()?.upload(device, Span::of(values)).map(drop),
            None => self.try_borrow_mut().map(|mut guard| guard.copy_from_slice(values)),
        }
    }

    /// A view of some of the elements. On a view with several strided axes, the range must cover
    /// whole steps of the outermost one.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        let refuse = |why| Error::invalid(format_args!("the range {start}..{end} {why}"));
        if start > end || end > self.len {
            let len = self.len;
            return Err(refuse(format!("is not inside a buffer of {len} elements")));
        }
        let (size, len) = (size_of::<T>(), end - start);
        let view = self.view.slice(start * size, len * size);
        Ok(Self::of(
            view.ok_or_else(|| refuse("cuts through a row of a strided view".into()))?,
            len,
        ))
    }

    /// A strided view of a contiguous buffer. It starts at element `first`, and has a length and a
    /// stride in elements for each axis, outermost first. Its elements count in that order.
    pub fn strided(&self, first: usize, axes: &[(usize, isize)]) -> Result<Self> {
        let array = self.view.layout.array().filter(|it| it.is_contiguous() && size_of::<T>() > 0);
        let Some(array) = array else {
            return Err(Error::invalid(
                "a strided view needs a contiguous buffer of elements that have a size",
            ));
        };
        let Some(layout) = array.strided(size_of::<T>(), first, axes).map(Layout::Array) else {
            return Err(Error::invalid(format_args!(
                "the axes {axes:?} from element {first} are not inside a buffer of {} elements",
                self.len
            )));
        };
        let len = layout.bytes() / size_of::<T>();
        // SAFETY: the layout picks from this view's bytes, as was checked above.
        Ok(Self::of(unsafe { self.view.with_layout(layout) }, len))
    }

    /// Whether the two views have a byte in common.
    pub fn aliases(&self, other: &Self) -> bool {
        self.view.aliases(&other.view)
    }

    /// Borrows the elements for reading, unless a guard or a call may write any of them.
    ///
    /// From a device it copies them. That does not wait for kernels of your own.
    pub fn try_borrow(&self) -> Result<Ref<T>> {
        Self::try_borrow_many([self], []).map(|([guard], [])| guard)
    }

    /// Borrows the elements for writing, unless a guard or a call has any of them. On a device that
    /// is refused: use [`copy_from`](Self::copy_from).
    pub fn try_borrow_mut(&self) -> Result<RefMut<T>> {
        Self::try_borrow_many([], [self]).map(|([], [guard])| guard)
    }

    /// Borrows some views for reading and some for writing: all of them, or none.
    #[expect(clippy::type_complexity, reason = "an alias would hide what callers destructure")]
    pub fn try_borrow_many<const R: usize, const W: usize>(
        read: [&Self; R],
        write: [&Self; W],
    ) -> Result<([Ref<T>; R], [RefMut<T>; W])> {
        if let Some(device) = write.iter().find_map(|buffer| buffer.device()) {
            return Err(Error::invalid(format_args!(
                "a guard cannot write to a buffer on {device}: use copy_from"
            )));
        }
        let reads = read.iter().map(|buffer| (&buffer.view, Access::Read));
        let writes = write.iter().map(|buffer| (&buffer.view, Access::Write));
        let claims: Vec<_> = reads.chain(writes).collect();
        let holder = Holder::Host(StreamPosition::of_running_closure());
        let mut borrows = Borrow::hold_all(&claims, &holder)?;
        let guards = read.iter().map(|buffer| {
            // SAFETY: the borrows are the host's, and are in the order of `read` and then `write`.
            unsafe { Ref::new(borrows.remove(0), buffer.len) }
        });
        let mut guards = guards.collect::<Result<Vec<_>>>()?;
        Ok((
            read.map(|_| guards.remove(0)),
            // SAFETY: likewise, and those that remain are for writing on the host.
            write.map(|buffer| unsafe { RefMut::new(borrows.remove(0), buffer.len) }),
        ))
    }
}

impl<T: Element> From<Vec<T>> for Buffer<T> {
    fn from(values: Vec<T>) -> Self {
        let len = values.len();
        Self::of(View::from_vec(values), len)
    }
}

impl<T: Element> FromIterator<T> for Buffer<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Vec::from_iter(values).into()
    }
}

/// Shows the first few elements, or who is writing them. It never waits for a borrow to end.
impl<T: Element + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown = self.len.min(SHOWN);
        // Copied out first, so that a slow writer behind `f` holds no borrow.
        let head = self.slice(..shown).unwrap_or_else(|_| self.clone());
        let head = head.try_borrow().map(|values| values[..shown].to_vec());
        let mut fields = f.debug_struct("Buffer");
        fields.field("len", &self.len);
        match head {
            Ok(values) => fields.field("first", &values).finish(),
            Err(conflict) => fields.field("first", &format_args!("<{conflict}>")).finish(),
        }
    }
}

impl<T: Element + Serialize> Serialize for Buffer<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let values = self.try_borrow().map_err(serde::ser::Error::custom)?;
        (*values).serialize(serializer)
    }
}

impl<'de, T: Element + Deserialize<'de>> Deserialize<'de> for Buffer<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from)
    }
}
