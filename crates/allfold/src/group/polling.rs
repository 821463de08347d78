//! What the code that runs a call shares with the code that polls it.

/// How often a short blocking call looks at its peers' shared memory before it starts a full wait.
pub(crate) const SPINS: u32 = 256;

/// The result of polling a call once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Advance {
    /// The call has ended.
    Done,
    /// The call made progress, so poll it again at once.
    Moved,
    /// Nothing can happen until the call's notifier is signalled.
    Stuck,
}
