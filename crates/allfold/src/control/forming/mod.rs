//! How a group comes to be, forms its next epoch, and is left.

mod failure;
pub(crate) mod form;
pub(crate) mod reform;
pub(crate) mod reports;
pub(crate) mod session;
pub(crate) mod sessions;
