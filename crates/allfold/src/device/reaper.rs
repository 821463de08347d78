//! Frees CUDA resources on a background thread.
//!
//! Freeing memory waits for every stream of the device. The thread that drops a buffer must not,
//! since it may hold a lock or have a deadline.

use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use super::context::Device;
use super::driver;
use super::poll::poll_until;
use super::stream::CudaEvent;
use crate::error::Result;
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
    submit(move || driver::warn_if_failed(device.with(&calls)));
}

/// Drops `kept` once the device is past `events`, or has failed. Nothing else is freed until then.
pub(crate) fn release_after(events: Vec<CudaEvent>, kept: impl Send + 'static) {
    if !events.iter().any(CudaEvent::is_pending) {
        return;
    }
    submit(move || {
        driver::warn_if_failed(poll_until(|| Ok(!events.iter().any(CudaEvent::is_pending))));
        drop(kept);
    });
}

/// Waits at most `limit` until everything that was submitted so far has been freed.
pub(super) fn flush(limit: Duration) {
    if driver::is_inherited() {
        return;
    }
    let (done, heard) = mpsc::channel::<()>();
    submit(move || drop(done));
    let _ = heard.recv_timeout(limit);
}
