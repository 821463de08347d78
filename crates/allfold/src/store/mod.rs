//! How the ranks of a new group learn each other's cards.

pub(crate) mod local;
pub(crate) mod shared;

use std::time::Duration;

use crate::error::{Error, ErrorKind, Result, warn};
use crate::link::PROTOCOL;
use crate::member::Card;
use crate::plan::name_ranks;
use crate::stream::{Cut, Limit};

pub use shared::{Store, StoreError};

/// Once forming has failed, a rank stays this long for the slower ranks to learn why. If it were
/// gone by then, they would blame it.
pub(crate) const STRAGGLER_GRACE: Duration = Duration::from_millis(250);

/// One rank's wait for the others while a group forms.
pub(crate) struct Vigil<'a> {
    group: &'a str,
    timeout: Duration,
    limit: Limit,
    warning: Option<(Limit, Duration)>,
}

impl<'a> Vigil<'a> {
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
        let absent =
            |time: Duration| format!("{} did not join within {time:?}", name_ranks(missing));
        let interrupted = || Error::new(ErrorKind::Interrupted, "the wait was interrupted");
        match self.warning.as_mut().map(|(limit, time)| (limit.look(), *time)) {
            Some((Err(Cut::Interrupted), _)) => return Err(interrupted()),
            Some((Err(Cut::TimedOut), time)) => {
                warn(&format!("group {:?} is still forming: {}", self.group, absent(time)));
                self.warning = None;
            }
            _ => {}
        }
        self.limit.look().map_err(|cut| match cut {
            Cut::Interrupted => interrupted(),
            Cut::TimedOut => {
                Error::blaming(ErrorKind::Late, missing.to_vec(), absent(self.timeout))
            }
        })
    }
}

/// How a rank introduces itself. The protocol and the rank come first in every version.
fn write_entry(card: &Card, rank: usize, size: usize) -> Vec<u8> {
    postcard::to_stdvec(&(PROTOCOL, rank, size, card)).unwrap_or_default()
}

/// Returns the rank and card in an entry, if it fits the group that `own_rank` expects.
fn read_entry(entry: &[u8], own_rank: usize, own_size: usize) -> Result<(usize, Card)> {
    let differs = |rank, how| Err(Error::blaming(ErrorKind::Mismatch, vec![rank], how));
    let garbled = |_| Error::invalid("a rank's introduction is garbled");
    let ((protocol, rank), rest) =
        postcard::take_from_bytes::<(u32, usize)>(entry).map_err(garbled)?;
    if protocol != PROTOCOL {
        let how = format!(
            "rank {rank} speaks version {protocol} of allfold's protocol, and rank {own_rank} \
             version {PROTOCOL}"
        );
        return differs(rank, how);
    }
    let (size, card) = postcard::from_bytes::<(usize, Card)>(rest).map_err(garbled)?;
    if size != own_size || rank >= size {
        let who = card.as_rank(rank);
        return differs(
            rank,
            format!("{who} expects {size} ranks, and rank {own_rank} expects {own_size}"),
        );
    }
    Ok((rank, card))
}
