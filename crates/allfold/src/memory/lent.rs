//! Lends the memory of a blocking call to whichever thread runs that call, while the caller waits.

use super::span::Span;

pub(crate) struct LentSpan(Span<'static>);

// SAFETY: the elements are `Send` and `Sync`, and the lock of the queue or table that holds this
// orders all uses of the span.
unsafe impl Send for LentSpan {}

impl LentSpan {
    /// # Safety
    /// The result must be dropped before the memory behind `span` is used otherwise.
    pub unsafe fn new(span: Span<'_>) -> Self {
        // SAFETY: only the lifetime changes, and the caller answers for that.
        Self(unsafe { std::mem::transmute::<Span<'_>, Span<'static>>(span) })
    }

    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.0
    }
}
