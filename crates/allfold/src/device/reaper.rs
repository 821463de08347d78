//! Gives resources back on a thread of its own. Freeing memory waits for every stream of the
//! device, and whoever drops a buffer may hold a lock or have a deadline.

use std::sync::{LazyLock, Once, mpsc};
use std::time::Duration;

use super::context::Device;
use super::driver;
use super::stream::{Event, poll_until};
use crate::error::{Result, warn};
use crate::worker::Worker;

fn submit(job: impl FnOnce() + Send + 'static) {
    static REAPER: LazyLock<Worker> = LazyLock::new(Worker::default);
    match driver::is_inherited() {
        true => std::mem::forget(job),
        false => REAPER.submit(Box::new(job)),
    }
}

/// Makes driver calls that free something, and then drops what they hold.
pub(super) fn free(device: Device, calls: impl Fn() -> Result<()> + Send + 'static) {
    submit(move || report(device.with(&calls)));
}

/// Drops `kept` once the device is past `events`, or has failed. Nothing else is freed until then.
pub(crate) fn release_after(events: Vec<Event>, kept: impl Send + 'static) {
    if !events.iter().any(Event::is_pending) {
        return;
    }
    submit(move || {
        report(poll_until(|| Ok(!events.iter().any(Event::is_pending))));
        drop(kept);
    });
}

/// Waits at most `limit` for what has been handed over so far.
pub(super) fn catch_up(limit: Duration) {
    if driver::is_inherited() {
        return;
    }
    let (done, heard) = mpsc::channel::<()>();
    submit(move || drop(done));
    let _ = heard.recv_timeout(limit);
}

/// For a result that nobody is there to receive. A device that has failed fails every call, so
/// only the first is shown.
pub(super) fn report(outcome: Result<()>) {
    static SHOWN: Once = Once::new();
    if let Err(error) = outcome
        && !driver::is_inherited()
        && !driver::is_exiting()
    {
        SHOWN.call_once(|| warn(&format!("while giving back CUDA resources, {error}")));
    }
}
