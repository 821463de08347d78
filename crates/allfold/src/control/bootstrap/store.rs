//! Bootstrap through a key-value store that the launcher provides.
//!
//! Each rank appends its entry to one log, increments one counter (the *tally*), polls that until
//! all ranks have arrived, and reads the log once. Keys are never deleted, so each attempt to form
//! a group has a *round* with its own keys: a rank's n-th attempt at one size is round n.
//!
//! After a failed attempt, the ranks that never came are a round behind, in a round whose entries
//! are stale. Two rules repair that. Ranks confirm a round once it is full, which shows that they
//! are still in it. And a rank that starts a round marks the one before as over, which moves the
//! ranks in that one on to the next.

use std::time::Duration;

use super::deadline::{BootstrapDeadline, time_left};
use super::entry::{Entry, missing};
use crate::error::{Error, ErrorKind, Result};
use crate::stream::Limit;

/// Any error of a [`Store`].
pub type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// A key-value store that all ranks of one group share, such as a launcher's.
///
/// It is used only while the group forms, on the thread that forms it. All keys start with
/// `allfold/`, and each holds either bytes or a counter. Each method must be atomic. Groups of any
/// size may form through one store, one after another.
pub trait Store {
    /// Adds bytes to the end of a value, which starts empty.
    fn append(&self, key: &str, bytes: &[u8]) -> Result<(), StoreError>;
    /// Returns a value that this rank has appended to.
    fn get(&self, key: &str) -> Result<Vec<u8>, StoreError>;
    /// Adds to a counter that starts at zero, and returns the sum. That stays below 2⁶³.
    fn add(&self, key: &str, amount: u64) -> Result<u64, StoreError>;
    /// The name or address of the store's host. Ranks on different hosts use the network interface
    /// that leads there.
    fn host(&self) -> Option<String> {
        None
    }
}

/// A tally is three counts in one number. These are their units.
const ARRIVED: u64 = 1;
const CONFIRMED: u64 = 1 << 20;
const OVER: u64 = 1 << 40;

/// After this long, a rank that does not confirm has more likely died than been replaced. The
/// others go on, so that connecting to it fails and names it.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(5);

fn count(tally: u64, unit: u64) -> usize {
    (tally / unit % CONFIRMED) as usize
}

fn failed(cause: StoreError) -> Error {
    Error::new(ErrorKind::System, format!("the store failed: {cause}"))
}

pub(super) struct Rounds<'a> {
    pub store: &'a dyn Store,
    /// The round of this attempt, and how many exchanges it has had.
    pub position: Option<(u64, u32)>,
}

impl Rounds<'_> {
    /// Contributes this rank's entry, and returns the log of all ranks' entries.
    pub fn exchange(
        &mut self,
        own: &Entry,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Vec<u8>> {
        let exchange = |round, pass| Exchange::new(self.store, own, round, pass);
        if let Some((round, pass)) = self.position {
            self.position = Some((round, pass + 1));
            let exchange = exchange(round, pass);
            exchange.add_entry(deadline)?;
            return exchange.log();
        }
        loop {
            let rounds = format!("allfold/{}/rounds/{}", own.size, own.rank);
            let round = self.store.add(&rounds, 1).map_err(failed)?;
            if round > 1 {
                exchange(round - 1, 0).add(OVER)?;
            }
            let exchange = exchange(round, 0);
            if exchange.add_entry(deadline)? {
                // Before confirming: the store may end with a rank that has heard from all.
                let log = exchange.log()?;
                if exchange.confirm()? {
                    self.position = Some((round, 1));
                    return Ok(log);
                }
            }
            deadline.next_sleep_with(|| exchange.missing())?;
        }
    }
}

/// The log and the tally of one exchange.
struct Exchange<'a> {
    store: &'a dyn Store,
    own: &'a Entry,
    log_key: String,
    tally_key: String,
}

impl<'a> Exchange<'a> {
    fn new(store: &'a dyn Store, own: &'a Entry, round: u64, pass: u32) -> Self {
        let key = |name| format!("allfold/{}/{round}.{pass}/{name}", own.size);
        Self { store, own, log_key: key("log"), tally_key: key("tally") }
    }

    fn add(&self, amount: u64) -> Result<u64> {
        self.store.add(&self.tally_key, amount).map_err(failed)
    }

    fn log(&self) -> Result<Vec<u8>> {
        self.store.get(&self.log_key).map_err(failed)
    }

    fn missing(&self) -> Result<(Vec<usize>, String)> {
        Ok((missing(&self.own.read_log(&self.log()?)?), String::new()))
    }

    /// Appends this rank's entry, and waits until all ranks have. Returns false if the round is
    /// over.
    fn add_entry(&self, deadline: &mut BootstrapDeadline<'_>) -> Result<bool> {
        self.store.append(&self.log_key, &self.own.write()).map_err(failed)?;
        self.count_in(ARRIVED, || deadline.next_sleep_with(|| self.missing()).map(Some))
    }

    /// Returns false if the round is over.
    fn confirm(&self) -> Result<bool> {
        let mut limit = Limit::after(CONFIRM_TIMEOUT);
        self.count_in(CONFIRMED, || time_left(&mut limit))
    }

    /// Adds one to a count, and waits until all ranks have, or until `sleep` returns `None`.
    /// Returns false if the round is over.
    fn count_in(
        &self,
        unit: u64,
        mut sleep: impl FnMut() -> Result<Option<Duration>>,
    ) -> Result<bool> {
        // However many ranks wait, the store gets no more than 5,000 questions a second.
        let longest =
            (Duration::from_micros(200) * self.own.size as u32).max(Duration::from_millis(20));
        let mut pause = longest / 100;
        let mut tally = self.add(unit)?;
        loop {
            if tally >= OVER {
                return Ok(count(tally, CONFIRMED) >= self.own.size);
            }
            if count(tally, unit) >= self.own.size {
                return Ok(true);
            }
            let mut left = pause;
            while !left.is_zero() {
                let Some(sleep) = sleep()? else { return Ok(true) };
                std::thread::sleep(sleep.min(left));
                left = left.saturating_sub(sleep);
            }
            pause = longest.min(pause * 2);
            tally = self.add(0)?;
        }
    }
}
