//! The flight record: each group's last calls, and whom they waited for. `docs/observing.md` has
//! the format.
//!
//! An endpoint has a [`Recorder`], and each of its groups a [`Logbook`]. A call that ends at once
//! costs a few stores there. Only one that is long, or has to wait, starts its [`Stopwatch`].

mod backlog;
mod causes;
mod folder;
pub(crate) mod format;
mod logbook;
mod recorder;
pub(crate) mod report;
mod ring;
mod stopwatch;
mod subject;
mod waits;

pub(crate) use folder::Folder;
pub(crate) use logbook::Logbook;
pub(crate) use recorder::Recorder;
pub(crate) use stopwatch::Stopwatch;
pub(crate) use subject::Subject;
