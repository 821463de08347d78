//! Leaving a group.

use std::time::{Duration, Instant};

use crate::engine::group::Engine;
use crate::engine::lane::Advance;
use crate::error::{Error, ErrorKind, Result};
use crate::link::Channel;
use crate::stream::{Cut, Driver, Limit, Place, Stream};
use crate::sync::Ordering;

/// How long leaving waits for the flight record to be written.
const RECORD_PATIENCE: Duration = Duration::from_secs(2);

fn is_cut(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Interrupted)
}

impl Engine {
    /// Leaves in good order, and spends the rest of the time-out waiting for eager messages to be
    /// received.
    /// Returns the group's verdict.
    pub fn shut_down(&self, stream: &Stream) -> Result<()> {
        let start = Instant::now();
        self.drain_and_leave(stream)?;
        self.await_receipts(self.team.home.settings.sync_timeout.saturating_sub(start.elapsed()))
    }

    /// Drains the group's stream and lanes within the time-out, and leaves.
    pub fn drain_and_leave(&self, stream: &Stream) -> Result<()> {
        if self.has_left.load(Ordering::Acquire) {
            return Ok(());
        }
        if self.collectives.has_suspended_call() {
            self.leave();
            return Ok(());
        }
        let drained = self.drain(stream);
        if drained.as_ref().is_err_and(is_cut) {
            self.team.abort("shut the group down with calls that had not ended");
        }
        self.leave();
        drained.map_err(|error| match is_cut(&error) {
            true => error.within(self.team.label("shutdown", None)),
            false => error,
        })
    }

    fn drain(&self, stream: &Stream) -> Result<()> {
        let interrupted = || Error::new(ErrorKind::Interrupted, "the wait was interrupted");
        // A peer that is busy for minutes is only late, and will need these calls when it comes.
        // But under a closure, they may be waiting for that closure.
        if !self.team.home.settings.is_sync_timeout_set && Place::of_running_closure().is_none() {
            let ended = self.collectives.drain(&mut Limit::none());
            ended.and_then(|()| self.transfers.finish_sends()).map_err(|_| interrupted())?;
        }
        let (timeout, start) = (self.team.home.settings.sync_timeout, Instant::now());
        let outcome = stream.synchronize_timeout(timeout);
        if outcome.as_ref().is_err_and(is_cut) {
            return outcome;
        }
        // Calls on other streams, and refusals.
        let mut limit = Limit::after(timeout.saturating_sub(start.elapsed()));
        match self.collectives.drain(&mut limit).and_then(|()| self.transfers.drain(&mut limit)) {
            Ok(()) => outcome,
            Err(Cut::Interrupted) => Err(interrupted()),
            Err(Cut::TimedOut) => {
                let stall =
                    self.collectives.describe_stall().or_else(|| self.transfers.describe_stall());
                let message =
                    format!("calls did not end within {timeout:?}: {}", stall.unwrap_or_default());
                Err(Error::new(ErrorKind::TimedOut, message))
            }
        }
    }

    /// Fails whatever has not ended, and tells the members.
    pub fn leave(&self) {
        let team = &*self.team;
        if self.collectives.has_suspended_call() {
            team.abort("shut the group down during a blocking call");
        }
        let finished = team.close();
        // Leaving promises to touch no peer's memory, and other threads may still be in calls.
        // None of them waits for a peer any more, so this takes moments.
        loop {
            while self.collectives.drain(&mut Limit::none()).is_err() {}
            while self.transfers.drain(&mut Limit::none()).is_err() {}
            self.lanes().iter().for_each(|lane| lane.stop_if_idle());
            let channels = [Channel::Collectives, Channel::Transfers];
            if channels.iter().all(|&channel| team.has_stopped(team.rank, channel)) {
                break;
            }
            if team.has_stragglers() {
                team.abort("left the group while its GPU was stuck");
                break;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        if !self.has_left.swap(true, Ordering::AcqRel) {
            // A farewell counts as a death, and this rank may be going on in the next epoch.
            if !team.has_stragglers() && !self.has_moved_on.load(Ordering::Acquire) {
                team.say_farewell(finished);
            }
            self.leave_record();
        }
    }

    /// Of a group that has failed, or for which detail was asked for.
    fn leave_record(&self) {
        let (team, is_detailed) = (&*self.team, self.team.logbook.is_detailed());
        if team.log_verdict() || is_detailed {
            team.home.recorder.write(&team.logbook);
        }
        // The next epoch must not wait for the disk, and the process is not about to exit.
        if (team.verdict().is_some() || is_detailed) && !self.has_moved_on.load(Ordering::Acquire) {
            team.home.recorder.flush(RECORD_PATIENCE);
        }
    }

    fn await_receipts(&self, timeout: Duration) -> Result<()> {
        let team = &*self.team;
        let mut limit = Limit::after(timeout);
        // A receiver that takes longer is late, which is not the sender's error.
        let _ = self.transfers.wait(&mut limit, || {
            match team.verdict().is_some() || self.transfers.backlog.is_all_delivered(team) {
                true => Advance::Done,
                false => Advance::Stuck,
            }
        });
        match team.verdict() {
            Some(_) => Err(team.error(&team.label("shutdown", None))),
            None => Ok(()),
        }
    }
}
