//! How the ranks of a new group learn each other's cards, and how newcomers find a running one.

mod admission;
mod applicant;
mod channel;
mod door;
mod entry;
mod guest;
mod host;
mod meeting;
mod shared;
#[cfg(all(test, not(loom)))]
mod tests;
mod vigil;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::member::Card;
use crate::net::Reach;

pub(crate) use admission::{Invitation, Outline};
pub(crate) use applicant::{Applicant, count_applicants};
pub(crate) use door::Door;
use entry::Entry;
use guest::Guest;
use host::Host;
pub(crate) use meeting::{Address, Meeting, Remote};
use shared::Rounds;
pub use shared::{Store, StoreError};
pub(crate) use vigil::Vigil;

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
    Own(Box<Meeting>, RefCell<Option<Seat>>),
}

enum Seat {
    Host(Box<Host>),
    Guest(Guest),
}

impl<'a> Venue<'a> {
    /// In a launcher's store.
    pub fn shared(store: &'a dyn Store) -> Self {
        Self { place: Place::Shared(Rounds::new(store)), is_one_network: Cell::new(false) }
    }

    /// At rank 0.
    pub fn own(meeting: Meeting) -> Self {
        let place = Place::Own(Box::new(meeting), RefCell::new(None));
        Self { place, is_one_network: Cell::new(false) }
    }

    /// Where the other ranks are. It knows more after the first exchange.
    pub fn reach(&self) -> Reach {
        match &self.place {
            _ if self.is_one_network.get() => Reach::Loopback,
            Place::Shared(rounds) => rounds.host().map_or(Reach::Unknown, Reach::Toward),
            Place::Own(meeting, _) => meeting.reach(),
        }
    }
}

/// Returns every rank's card. All ranks may call it again, with the same rank and size.
pub(crate) fn exchange(
    venue: &Venue<'_>,
    card: &Card,
    rank: usize,
    size: usize,
    vigil: &mut Vigil<'_>,
) -> Result<Vec<Card>> {
    let own = Entry::new(card.clone(), rank, size);
    let entries = own.read_whole_log(&exchange_entries(venue, &own, vigil)?)?;
    if let Some(verdict) = entries.iter().find_map(Entry::verdict) {
        return Err(verdict);
    }
    let is_here = |entry: &Entry| entry.network.is_some() && entry.network == own.network;
    venue.is_one_network.set(entries.iter().all(is_here));
    Ok(entries.into_iter().map(|entry| entry.card).collect())
}

/// In place of an exchange: tells the other ranks why this one cannot take part. Those that come
/// too late will only miss it.
pub(crate) fn withdraw(venue: &Venue<'_>, error: &Error, rank: usize, size: usize) {
    let mut vigil = Vigil::new("", WITHDRAWAL_PATIENCE, Duration::MAX);
    // The caller has its own error to report, whatever happens here.
    let _ = exchange_entries(venue, &Entry::failed(error, rank, size), &mut vigil);
}

/// Returns the log.
fn exchange_entries(venue: &Venue<'_>, own: &Entry, vigil: &mut Vigil<'_>) -> Result<Vec<u8>> {
    let (meeting, mut seat) = match &venue.place {
        Place::Shared(rounds) => return rounds.exchange(own, vigil),
        Place::Own(meeting, seat) => (meeting, seat.borrow_mut()),
    };
    let seat = match &mut *seat {
        Some(seat) => seat,
        none if own.rank == 0 => {
            none.insert(Seat::Host(Host::open(meeting, own.size, vigil)?.into()))
        }
        none => none.insert(Seat::Guest(Guest::arrive(meeting, vigil)?)),
    };
    match seat {
        Seat::Host(host) => host.exchange(own, &meeting.hint(), vigil),
        Seat::Guest(guest) => guest.exchange(own, &meeting.hint(), vigil),
    }
}
