//! How the ranks of a new group learn each other's cards, and how newcomers find a running one.

mod admission;
mod client;
mod connection;
mod deadline;
mod entry;
mod join_listener;
mod joiner;
mod rendezvous;
mod server;
mod store;
#[cfg(all(test, not(loom)))]
mod tests;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use allfold_proto::membership::PeerInfo;

use crate::error::{Error, Result};
use crate::net::Reach;
pub(crate) use admission::{Invitation, Outline};
use client::Guest;
pub(crate) use deadline::BootstrapDeadline;
use entry::Entry;
pub(crate) use join_listener::JoinListener;
pub(crate) use joiner::{Joiner, count_joiners};
pub(crate) use rendezvous::{Address, Remote, Rendezvous};
use server::Host;
use store::Rounds;
pub use store::{Store, StoreError};

/// Once forming has failed, a rank stays this long for the slower ranks to learn why. If it were
/// gone by then, they would blame it.
pub(crate) const STRAGGLER_GRACE: Duration = Duration::from_millis(250);

/// How long a rank that cannot take part waits for the others, to tell them why.
const WITHDRAWAL_PATIENCE: Duration = Duration::from_secs(5);

/// Where the ranks meet, for one forming of one group. It holds their connections between
/// exchanges, so drop it after the last.
pub(crate) struct Venue<'a> {
    place: Place<'a>,
    /// Whether an exchange has shown that all ranks share a loopback interface.
    is_one_network: Cell<bool>,
}

enum Place<'a> {
    Shared(Rounds<'a>),
    Own(Box<Rendezvous>, RefCell<Option<LocalRank>>),
}

enum LocalRank {
    Host(Box<Host>),
    Guest(Guest),
}

impl<'a> Venue<'a> {
    /// In a launcher's store.
    pub fn shared(store: &'a dyn Store) -> Self {
        Self { place: Place::Shared(Rounds::new(store)), is_one_network: Cell::new(false) }
    }

    /// At rank 0.
    pub fn own(rendezvous: Rendezvous) -> Self {
        let place = Place::Own(Box::new(rendezvous), RefCell::new(None));
        Self { place, is_one_network: Cell::new(false) }
    }

    /// Where the other ranks are. It knows more after the first exchange.
    pub fn reach(&self) -> Reach {
        match &self.place {
            _ if self.is_one_network.get() => Reach::Loopback,
            Place::Shared(rounds) => rounds.host().map_or(Reach::Unknown, Reach::Toward),
            Place::Own(rendezvous, _) => rendezvous.reach(),
        }
    }
}

/// Returns every rank's card. All ranks may call it again, with the same rank and size.
pub(crate) fn exchange(
    venue: &Venue<'_>,
    info: &PeerInfo,
    rank: usize,
    size: usize,
    deadline: &mut BootstrapDeadline<'_>,
) -> Result<Vec<PeerInfo>> {
    let own = Entry::new(info.clone(), rank, size);
    let entries = own.read_whole_log(&exchange_entries(venue, &own, deadline)?)?;
    if let Some(verdict) = entries.iter().find_map(Entry::verdict) {
        return Err(verdict);
    }
    let is_here = |entry: &Entry| entry.network.is_some() && entry.network == own.network;
    venue.is_one_network.set(entries.iter().all(is_here));
    Ok(entries.into_iter().map(|entry| entry.info).collect())
}

/// In place of an exchange: tells the other ranks why this one cannot take part. Those that come
/// too late will only miss it.
pub(crate) fn withdraw(venue: &Venue<'_>, error: &Error, rank: usize, size: usize) {
    let mut deadline = BootstrapDeadline::new("", WITHDRAWAL_PATIENCE, Duration::MAX);
    // The caller has its own error to report, whatever happens here.
    let _ = exchange_entries(venue, &Entry::failed(error, rank, size), &mut deadline);
}

/// Returns the log.
fn exchange_entries(
    venue: &Venue<'_>,
    own: &Entry,
    deadline: &mut BootstrapDeadline<'_>,
) -> Result<Vec<u8>> {
    let (rendezvous, mut local_rank) = match &venue.place {
        Place::Shared(rounds) => return rounds.exchange(own, deadline),
        Place::Own(rendezvous, local_rank) => (rendezvous, local_rank.borrow_mut()),
    };
    let local_rank = match &mut *local_rank {
        Some(local_rank) => local_rank,
        none if own.rank == 0 => {
            none.insert(LocalRank::Host(Host::open(rendezvous, own.size, deadline)?.into()))
        }
        none => none.insert(LocalRank::Guest(Guest::arrive(rendezvous, deadline)?)),
    };
    match local_rank {
        LocalRank::Host(host) => host.exchange(own, &rendezvous.hint(), deadline),
        LocalRank::Guest(guest) => guest.exchange(own, &rendezvous.hint(), deadline),
    }
}
