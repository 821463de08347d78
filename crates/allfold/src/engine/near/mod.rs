//! A collective on one host, through the ranks' mailboxes.

mod carrier;
pub(super) mod cells;
pub(super) mod crane;
pub(super) mod export;
pub(super) mod mover;
pub(super) mod quick;
pub(super) mod route;
pub(super) mod run;
