//! Measures how long ago a member's heartbeat counter last changed.

use std::time::Duration;

/// A shorter silence may be no more than a busy machine.
pub const NOTABLE_SILENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct HeartbeatAge {
    beats: u64,
    silence: Duration,
}

impl HeartbeatAge {
    /// `awake` is how long the observer has run since it last looked. Time during which it was
    /// suspended itself does not count, so a job that is stopped and resumed has lost nobody.
    pub fn observe(&mut self, beats: u64, awake: Duration) {
        self.silence = match beats == self.beats {
            true => self.silence + awake,
            false => Duration::ZERO,
        };
        self.beats = beats;
    }

    pub fn silence(&self) -> Duration {
        self.silence
    }
}
