//! [`Work`], the handle of a queued call or closure.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::limit::{Limit, WaitError};
use super::node::{Node, Waiter};
use crate::error::{Error, ErrorKind, Result};

/// A queued call or closure. It runs to its end whether or not this handle is kept.
///
/// `Work` is also a [`Future`], for any executor.
pub struct Work {
    pub(super) node: Arc<Node>,
    pub(super) deadline: Duration,
    /// From when this handle is first polled as a future.
    waiter: Option<Waiter>,
}

impl Clone for Work {
    fn clone(&self) -> Self {
        Self::new(Arc::clone(&self.node), self.deadline)
    }
}

impl Work {
    /// `deadline` is how long [`wait`](Self::wait) waits.
    pub(super) fn new(node: Arc<Node>, deadline: Duration) -> Self {
        Self { node, deadline, waiter: None }
    }

    /// The wait has no limit: a call has its own deadline, whose verdict says more than a wait that
    /// ran out.
    pub(crate) fn of_call(node: Arc<Node>) -> Self {
        Self::new(node, Duration::MAX)
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// Waits for the end. The calling thread helps with the work meanwhile.
    ///
    /// A call ends by its deadline, also behind a closure that never returns. The wait for such a
    /// closure itself gives up after 30 minutes.
    ///
    /// The time-out of a send or a receive counts only while something waits for it: a thread, a
    /// future, or a closure or call that is queued behind it. So a receive can be posted long in
    /// advance.
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(self.deadline)
    }

    /// Waits at most `timeout`. If that runs out, the error is [`ErrorKind::TimedOut`] and says
    /// which call is stuck on whom; the call goes on, and keeps its buffers borrowed.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.node.fork_guard.check()?;
        let waited = self.node.wait(&mut Limit::after(timeout));
        waited.map_err(|cause| self.error_of_wait(cause, timeout))?;
        self.node.report()
    }

    #[cold]
    pub(super) fn error_of_wait(&self, cause: WaitError, timeout: Duration) -> Error {
        match cause {
            WaitError::Interrupted => Error::new(
                ErrorKind::Interrupted,
                format_args!("the wait for {} was interrupted", self.node.label),
            ),
            WaitError::TimedOut => {
                let blocker = self.node.blocker();
                let stall = blocker.driver().and_then(|driver| driver.describe_stall());
                let stall = stall.unwrap_or_else(|| format!("{} is still running", blocker.label));
                let label = &self.node.label;
                let message = format!("{label} did not end within {timeout:?}: {stall}");
                Error::new(ErrorKind::TimedOut, message)
            }
        }
    }

    /// Whether it has ended, with or without an error. [`wait`](Self::wait) then returns at once.
    pub fn is_done(&self) -> bool {
        if !self.node.is_done()
            && !self.node.fork_guard.is_inherited()
            && let Some(driver) = self.node.driver()
        {
            driver.poll();
        }
        self.node.is_done()
    }

    /// Calls `callback` with the outcome, once the buffers are free again.
    ///
    /// The callbacks of one stream run one at a time on a thread of their own, in the order in
    /// which their work ended. A callback may make calls and wait for them.
    pub fn on_done(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        match self.node.fork_guard.check() {
            Ok(()) => self.node.on_done(Box::new(callback)),
            forked => callback(forked),
        }
    }

    /// The rank that a receive got its message from, once the receive has succeeded.
    pub fn source(&self) -> Option<usize> {
        self.node.received.get().map(|&(source, _)| source)
    }

    /// The tag of the message that a receive got, once the receive has succeeded.
    pub fn tag(&self) -> Option<u64> {
        self.node.received.get().map(|&(_, tag)| tag)
    }
}

impl Future for Work {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.node.fork_guard.check()?;
        if self.node.wake_when_done(context.waker().clone()) {
            self.waiter = Some(Waiter::new(&self.node));
            return Poll::Pending;
        }
        Poll::Ready(self.node.report())
    }
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.node.is_done() { "done" } else { "pending" };
        write!(f, "Work({}, {state})", self.node.label)
    }
}
