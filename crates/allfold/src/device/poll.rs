//! Waits by polling.

use std::time::{Duration, Instant};

use crate::error::Result;

/// Polls until `is_over` returns true or an error: without a pause at first, and in the end every
/// millisecond. The driver's own waits can be neither timed nor interrupted.
pub(crate) fn poll_until(mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
    const SPIN: Duration = Duration::from_micros(200);
    let start = Instant::now();
    while !is_over()? {
        match start.elapsed() {
            waited if waited < SPIN => std::thread::yield_now(),
            waited => std::thread::sleep((waited / 32).min(Duration::from_millis(1))),
        }
    }
    Ok(())
}
