//! The time limits on waiting for other ranks while a group forms.

use std::time::Duration;

use allfold_proto::call::name_ranks;

use crate::error::{Error, ErrorKind, Result, warn};
use crate::stream::{Limit, WaitError};

/// Once forming has failed, a rank stays this long for the slower ranks to learn why. If it were
/// gone by then, they would blame it.
pub(crate) const STRAGGLER_GRACE: Duration = Duration::from_millis(250);

/// How long a rank that cannot take part waits for the others, to tell them why.
pub(super) const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The deadline of one rank's wait for the others. It warns once, and then fails with an error that
/// names the missing ranks.
pub(crate) struct BootstrapDeadline<'a> {
    group: &'a str,
    timeout: Duration,
    limit: Limit,
    warning: Option<(Limit, Duration)>,
}

impl<'a> BootstrapDeadline<'a> {
    pub fn new(group: &'a str, timeout: Duration, warn_after: Duration) -> Self {
        Self {
            group,
            timeout,
            limit: Limit::after(timeout),
            warning: Some((Limit::after(warn_after), warn_after)),
        }
    }

    /// How long to sleep before looking for the `missing` ranks again.
    pub fn next_sleep(&mut self, missing: &[usize]) -> Result<Duration> {
        self.next_sleep_with(|| Ok((missing.to_vec(), String::new())))
    }

    /// For a wait that is no other rank's fault. It gives no warning, and ends with `on_timeout`.
    pub fn next_sleep_quietly(&mut self, on_timeout: impl FnOnce() -> Error) -> Result<Duration> {
        self.limit.look().map_err(|cut| match cut {
            WaitError::Interrupted => interrupted(),
            WaitError::TimedOut => on_timeout(),
        })
    }

    /// Like [`next_sleep`](Self::next_sleep), for when it is costly to learn who is missing. `ask`
    /// is called only for the warning and at the deadline. It returns the ranks, and any text to
    /// add.
    pub fn next_sleep_with(
        &mut self,
        mut ask: impl FnMut() -> Result<(Vec<usize>, String)>,
    ) -> Result<Duration> {
        let mut absent = |time: Duration| -> Result<Error> {
            let (missing, more) = ask()?;
            let who = if missing.is_empty() { "a rank".to_owned() } else { name_ranks(&missing) };
            let how = format!("{who} did not join within {time:?}{more}");
            Ok(Error::blaming(ErrorKind::Late, missing, how))
        };
        match self.warning.as_mut().map(|(limit, time)| (limit.look(), *time)) {
            Some((Err(WaitError::Interrupted), _)) => return Err(interrupted()),
            Some((Err(WaitError::TimedOut), time)) => {
                warn(&format!("group {:?} is still forming: {}", self.group, absent(time)?));
                self.warning = None;
            }
            _ => {}
        }
        match self.limit.look() {
            Ok(sleep) => Ok(sleep),
            Err(WaitError::Interrupted) => Err(interrupted()),
            Err(WaitError::TimedOut) => Err(absent(self.timeout)?),
        }
    }
}

pub(super) fn interrupted() -> Error {
    Error::new(ErrorKind::Interrupted, "the wait was interrupted")
}
