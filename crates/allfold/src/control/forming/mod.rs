//! Forms a group from known members, and re-forms it when ranks are lost or added.
//!
//! Each membership of a group is an *epoch*. `form` builds one epoch. A `session` is the consensus
//! that ends an epoch and decides the members of the next, and `reform` is how a call waits for it.

mod failure;
pub(crate) mod form;
pub(crate) mod reform;
