//! What a borrow allows, and how far it has got.

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Access {
    #[inline]
    pub fn conflicts_with(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BorrowState {
    /// A queued call has reserved the bytes, and does not touch them.
    Booked,
    Active,
    /// The call failed, and a peer may still touch the bytes.
    Quarantined,
}
