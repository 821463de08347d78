//! Bootstrap: how the ranks of a new group learn each other's peer info, and how joiners find a
//! running group.
//!
//! The ranks exchange their info through a launcher's key-value store (`store`), or else through a
//! rendezvous server on rank 0 (`server` and `client`). A `joiner` applies at a `join_listener`.

mod admission;
mod client;
mod connection;
mod deadline;
mod entry;
mod join_listener;
mod joiner;
mod placement;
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
pub(crate) use admission::Invitation;
use client::RendezvousClient;
use deadline::WITHDRAWAL_TIMEOUT;
pub(crate) use deadline::{BootstrapDeadline, STRAGGLER_GRACE};
use entry::Entry;
pub(crate) use join_listener::JoinListener;
pub(crate) use joiner::{Joiner, count_joiners};
pub(crate) use placement::Placement;
pub(crate) use rendezvous::{Address, Remote, Rendezvous};
use server::RendezvousServer;
use store::Rounds;
pub use store::{Store, StoreError};

/// The ranks' means of exchanging peer info, for one attempt to form one group. It holds their
/// connections between exchanges, so drop it after the last.
pub(crate) struct Bootstrap<'a> {
    backend: Backend<'a>,
    /// Whether an exchange has shown that all ranks share a loopback interface.
    is_one_network: Cell<bool>,
}

enum Backend<'a> {
    Shared(Rounds<'a>),
    Own(Box<Rendezvous>, RefCell<Option<Role>>),
}

enum Role {
    Server(Box<RendezvousServer>),
    Client(RendezvousClient),
}

impl<'a> Bootstrap<'a> {
    /// Exchanges through a launcher's store.
    pub fn shared(store: &'a dyn Store) -> Self {
        Self { backend: Backend::Shared(Rounds::new(store)), is_one_network: Cell::new(false) }
    }

    /// Exchanges through a rendezvous server on rank 0.
    pub fn own(rendezvous: Rendezvous) -> Self {
        let backend = Backend::Own(Box::new(rendezvous), RefCell::new(None));
        Self { backend, is_one_network: Cell::new(false) }
    }

    /// Where the other ranks are, which decides the address to listen on. The answer is more exact
    /// after the first exchange.
    pub fn reach(&self) -> Reach {
        match &self.backend {
            _ if self.is_one_network.get() => Reach::Loopback,
            Backend::Shared(rounds) => rounds.host().map_or(Reach::Unknown, Reach::Toward),
            Backend::Own(rendezvous, _) => rendezvous.reach(),
        }
    }
}

/// Returns every rank's peer info. All ranks may call it again, with the same rank and size.
pub(crate) fn exchange(
    bootstrap: &Bootstrap<'_>,
    info: &PeerInfo,
    rank: usize,
    size: usize,
    deadline: &mut BootstrapDeadline<'_>,
) -> Result<Vec<PeerInfo>> {
    let own = Entry::new(info.clone(), rank, size);
    let entries = own.read_whole_log(&exchange_entries(bootstrap, &own, deadline)?)?;
    if let Some(verdict) = entries.iter().find_map(Entry::verdict) {
        return Err(verdict);
    }
    let is_here = |entry: &Entry| entry.network.is_some() && entry.network == own.network;
    bootstrap.is_one_network.set(entries.iter().all(is_here));
    Ok(entries.into_iter().map(|entry| entry.info).collect())
}

/// Tells the other ranks why this one cannot take part, in place of an exchange. Ranks that come
/// too late see only that this one is missing.
pub(crate) fn withdraw(bootstrap: &Bootstrap<'_>, error: &Error, rank: usize, size: usize) {
    let mut deadline = BootstrapDeadline::new("", WITHDRAWAL_TIMEOUT, Duration::MAX);
    // The caller has its own error to report, whatever happens here.
    let _ = exchange_entries(bootstrap, &Entry::failed(error, rank, size), &mut deadline);
}

/// Contributes this rank's entry, and returns the log of all ranks' entries.
fn exchange_entries(
    bootstrap: &Bootstrap<'_>,
    own: &Entry,
    deadline: &mut BootstrapDeadline<'_>,
) -> Result<Vec<u8>> {
    let (rendezvous, mut role) = match &bootstrap.backend {
        Backend::Shared(rounds) => return rounds.exchange(own, deadline),
        Backend::Own(rendezvous, role) => (rendezvous, role.borrow_mut()),
    };
    let role = match &mut *role {
        Some(role) => role,
        none if own.rank == 0 => none
            .insert(Role::Server(RendezvousServer::open(rendezvous, own.size, deadline)?.into())),
        none => none.insert(Role::Client(RendezvousClient::connect(rendezvous, deadline)?)),
    };
    match role {
        Role::Server(server) => server.exchange(own, &rendezvous.hint(), deadline),
        Role::Client(client) => client.exchange(own, &rendezvous.hint(), deadline),
    }
}
