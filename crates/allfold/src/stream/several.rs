//! Waiting for any or all of several [`Work`]s.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::limit::{Limit, WaitError};
use super::node::{Driver, Kind, Need, Waiter};
use super::work::Work;
use crate::error::{Error, Result};

impl Work {
    /// Waits until one of `works` has ended, and returns its index, or its error.
    ///
    /// If several have ended, it picks the one that was queued first, so that none is starved. It
    /// picks that one again until the caller replaces or removes it. The time-outs of the sends and
    /// receives among the others start afresh.
    ///
    /// A receive whose sender has left the group of its own accord is passed over, unless all of
    /// `works` are such. The group does not fail for it.
    pub fn wait_any(works: &[Self]) -> Result<usize> {
        let deadline = works.iter().map(|work| work.deadline).max();
        Self::wait_any_timeout(works, deadline.unwrap_or_default())
    }

    /// [`wait_any`](Self::wait_any), with a limit as in [`wait_timeout`](Self::wait_timeout).
    pub fn wait_any_timeout(works: &[Self], timeout: Duration) -> Result<usize> {
        let first = works.first().ok_or_else(|| Error::invalid("wait_any was given no work"))?;
        check_forks(works)?;
        let waited = || await_any(works, &mut Limit::after(timeout));
        let index = oldest_ended(works).map_or_else(waited, Ok).map_err(|cause| {
            let open = works.iter().find(|work| !work.node.is_done()).unwrap_or(first);
            let error = open.error_of_wait(cause, timeout);
            error.within(format_args!("none of {} calls has ended", works.len()))
        })?;
        works.iter().for_each(|work| work.node.restart_clock());
        works[index].node.report().map(|()| index)
    }

    /// Waits until all of `works` have ended, and returns the error of the first that has failed.
    pub fn wait_all(works: &[Self]) -> Result<()> {
        await_all(works, |work| work.deadline)
    }

    /// [`wait_all`](Self::wait_all), with one limit for all, as in
    /// [`wait_timeout`](Self::wait_timeout).
    pub fn wait_all_timeout(works: &[Self], timeout: Duration) -> Result<()> {
        await_all(works, |_| timeout)
    }
}

fn check_forks(works: &[Work]) -> Result<()> {
    works.iter().try_for_each(|work| work.node.fork_guard.check())
}

fn waiters_for(works: &[Work], need: Need) -> Vec<Waiter> {
    works.iter().map(|work| Waiter::with_need(&work.node, need)).collect()
}

/// The time-out of each work counts from the start of the whole wait.
fn await_all(works: &[Work], timeout_of: impl Fn(&Work) -> Duration) -> Result<()> {
    check_forks(works)?;
    let (_waiters, mut limit) = (waiters_for(works, Need::ThisNode), Limit::none());
    for work in works {
        let timeout = timeout_of(work);
        limit.set_timeout(timeout);
        work.node.wait(&mut limit).map_err(|cause| work.error_of_wait(cause, timeout))?;
    }
    // A stream recovers only once the program has seen its error, so all of them are reported.
    works.iter().map(|work| work.node.report()).fold(Ok(()), Result::and)
}

/// A cancelled call counts only once there is no other left.
fn oldest_ended(works: &[Work]) -> Option<usize> {
    let done = works.iter().enumerate().filter(|(_, work)| work.node.is_done());
    let (index, work) =
        done.min_by_key(|(_, work)| (work.node.is_cancelled(), work.node.serial))?;
    let is_cancelled = |work: &Work| work.node.is_done() && work.node.is_cancelled();
    (!is_cancelled(work) || works.iter().all(is_cancelled)).then_some(index)
}

fn await_any(works: &[Work], limit: &mut Limit) -> Result<usize, WaitError> {
    let (_waiters, ended) = (waiters_for(works, Need::AnyOfSeveral), || oldest_ended(works));
    if let Some(driver) = common_driver(works) {
        driver.notice_waiter();
        driver.drive(&|| ended().is_some(), limit)?;
    }
    if let Some(index) = ended() {
        return Ok(index);
    }
    // One thread cannot sleep on several queues, so the progress thread runs them.
    WAKE_UPS.with(|(waker, wake_ups)| {
        works.iter().for_each(|work| _ = work.node.wake_when_done(waker.clone()));
        loop {
            match ended() {
                Some(index) => return Ok(index),
                None => _ = wake_ups.recv_timeout(limit.look()?),
            }
        }
    })
}

/// The queue that runs all of these calls, if there is one.
fn common_driver(works: &[Work]) -> Option<Arc<dyn Driver>> {
    let Kind::Call(first) = &works.first()?.node.kind else { return None };
    let has_it = |work: &Work| matches!(&work.node.kind, Kind::Call(it) if Weak::ptr_eq(it, first));
    works.iter().all(has_it).then(|| first.upgrade())?
}

struct WakeUp(SyncSender<()>);

impl Wake for WakeUp {
    fn wake(self: Arc<Self>) {
        let _ = self.0.try_send(());
    }
}

thread_local! {
    /// A node keeps one copy of a waker, so work that a thread waits for again and again does not grow.
    static WAKE_UPS: (Waker, Receiver<()>) = {
        let (sender, receiver) = sync_channel(1);
        (Arc::new(WakeUp(sender)).into(), receiver)
    };
}
