//! Leaving a group.

use std::time::{Duration, Instant};

use super::group::GroupRuntime;
use super::op_queue::Advance;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::{Cut, Driver, Limit, Place, Stream};
use crate::sync::Ordering;
use crate::transport::Channel;

/// How long leaving waits for the flight record to be written.
const RECORD_PATIENCE: Duration = Duration::from_secs(2);

fn is_cut(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Interrupted)
}

impl GroupRuntime {
    /// Leaves in good order, and spends the rest of the time-out waiting for eager messages to be
    /// received.
    /// Returns the group's verdict.
    pub fn shut_down(&self, stream: &Stream) -> Result<()> {
        let start = Instant::now();
        self.drain_and_leave(stream)?;
        self.await_receipts(
            self.group.context.settings.sync_timeout.saturating_sub(start.elapsed()),
        )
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
            self.group.abort("shut the group down with calls that had not ended");
        }
        self.leave();
        drained.map_err(|error| match is_cut(&error) {
            true => error.within(self.group.label("shutdown", None)),
            false => error,
        })
    }

    fn drain(&self, stream: &Stream) -> Result<()> {
        let interrupted = || Error::new(ErrorKind::Interrupted, "the wait was interrupted");
        // A peer that is busy for minutes is only late, and will need these calls when it comes.
        // But under a closure, they may be waiting for that closure.
        if !self.group.context.settings.is_sync_timeout_set && Place::of_running_closure().is_none()
        {
            let ended = self.collectives.drain(&mut Limit::none());
            ended.and_then(|()| self.transfers.finish_sends()).map_err(|_| interrupted())?;
        }
        let (timeout, start) = (self.group.context.settings.sync_timeout, Instant::now());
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
        let group = &*self.group;
        if self.collectives.has_suspended_call() {
            group.abort("shut the group down during a blocking call");
        }
        let finished = group.close();
        // Leaving promises to touch no peer's memory, and other threads may still be in calls.
        // None of them waits for a peer any more, so this takes moments.
        loop {
            while self.collectives.drain(&mut Limit::none()).is_err() {}
            while self.transfers.drain(&mut Limit::none()).is_err() {}
            self.op_queues().iter().for_each(|op_queue| op_queue.stop_if_idle());
            let channels = [Channel::Collectives, Channel::Transfers];
            if channels.iter().all(|&channel| group.has_stopped(group.rank, channel)) {
                break;
            }
            if group.has_stragglers() {
                group.abort("left the group while its GPU was stuck");
                break;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        if !self.has_left.swap(true, Ordering::AcqRel) {
            // A farewell counts as a death, and this rank may be going on in the next epoch.
            if !group.has_stragglers() && !self.has_moved_on.load(Ordering::Acquire) {
                group.announce_leave(finished);
            }
            self.leave_record();
        }
    }

    /// Of a group that has failed, or for which detail was asked for.
    fn leave_record(&self) {
        let (group, is_detailed) = (&*self.group, self.group.flight_recorder.is_detailed());
        if group.log_verdict() || is_detailed {
            group.context.record_writer.write(&group.flight_recorder);
        }
        // The next epoch must not wait for the disk, and the process is not about to exit.
        if (group.verdict().is_some() || is_detailed) && !self.has_moved_on.load(Ordering::Acquire)
        {
            group.context.record_writer.flush(RECORD_PATIENCE);
        }
    }

    fn await_receipts(&self, timeout: Duration) -> Result<()> {
        let group = &*self.group;
        let mut limit = Limit::after(timeout);
        // A receiver that takes longer is late, which is not the sender's error.
        let _ = self.transfers.wait(&mut limit, || {
            match group.verdict().is_some() || self.transfers.pending.is_all_delivered(group) {
                true => Advance::Done,
                false => Advance::Stuck,
            }
        });
        match group.verdict() {
            Some(_) => Err(group.error(&group.label("shutdown", None))),
            None => Ok(()),
        }
    }
}
