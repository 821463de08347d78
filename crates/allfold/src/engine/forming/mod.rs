//! How a group comes to be, forms its next epoch, and is left.

mod failure;
pub(super) mod form;
pub(super) mod reform;
pub(super) mod reports;
pub(super) mod session;
pub(super) mod sessions;
mod shutdown;
pub(super) mod slate;
