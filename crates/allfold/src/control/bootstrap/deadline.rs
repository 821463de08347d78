//! The limits of a wait for other ranks.

use std::time::Duration;

use allfold_proto::call::name_ranks;

use crate::error::{Error, ErrorKind, Result, warn};
use crate::stream::{Cut, Limit};

/// One rank's wait for the others while a group forms.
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
    pub fn nap(&mut self, missing: &[usize]) -> Result<Duration> {
        self.nap_asking(|| Ok((missing.to_vec(), String::new())))
    }

    /// For a wait that is no other rank's fault. It gives no warning, and ends with `on_timeout`.
    pub fn nap_quietly(&mut self, on_timeout: impl FnOnce() -> Error) -> Result<Duration> {
        self.limit.look().map_err(|cut| match cut {
            Cut::Interrupted => interrupted(),
            Cut::TimedOut => on_timeout(),
        })
    }

    /// Like [`nap`](Self::nap), for when it costs something to learn who is missing: `ask` is called only for the
    /// warning and the deadline. It returns the ranks, and any words to add.
    pub fn nap_asking(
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
            Some((Err(Cut::Interrupted), _)) => return Err(interrupted()),
            Some((Err(Cut::TimedOut), time)) => {
                warn(&format!("group {:?} is still forming: {}", self.group, absent(time)?));
                self.warning = None;
            }
            _ => {}
        }
        match self.limit.look() {
            Ok(nap) => Ok(nap),
            Err(Cut::Interrupted) => Err(interrupted()),
            Err(Cut::TimedOut) => Err(absent(self.timeout)?),
        }
    }
}

pub(super) fn interrupted() -> Error {
    Error::new(ErrorKind::Interrupted, "the wait was interrupted")
}
