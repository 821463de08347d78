//! The rendezvous server on rank 0: it gathers every rank's entry, and sends the whole log to all.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::connection::{
    BootstrapConnection, BootstrapMessage, Closed, Listeners, hung_up, to_bits, to_parts,
};
use super::deadline::{BootstrapDeadline, STRAGGLER_GRACE, WITHDRAWAL_TIMEOUT, time_left};
use super::entry::{Entry, missing};
use super::rendezvous::{Remote, Rendezvous};
use crate::error::{Error, ErrorKind, OsContext, Result, warn};
use crate::limits;
use crate::net::PeerListener;
use crate::stream::Limit;
use crate::sys::socket::{MAX_MESSAGE_BYTES, UnixListener};
use crate::sys::wake::poll;

/// When to warn that the port is taken. Another job's server holds a port only while that job
/// forms, which is usually no longer than this.
const WARN_OF_PORT_AFTER: Duration = Duration::from_secs(1);

pub(super) struct RendezvousServer {
    /// Open during the first exchange only.
    listeners: Listeners,
    clients: Vec<ClientConnection>,
}

struct ClientConnection {
    connection: BootstrapConnection,
    rank: Option<usize>,
    may_be_readable: bool,
    /// How many ranks were missing in the last announcement to this client.
    told: Option<usize>,
}

impl RendezvousServer {
    pub fn open(
        rendezvous: &Rendezvous,
        size: usize,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Self> {
        make_room(size)?;
        let listener = match UnixListener::bind(&rendezvous.socket_name()) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                return Err(Error::invalid(format_args!(
                    "another process is rank 0 of job {:?}; give each job its own ALLFOLD_JOB",
                    rendezvous.job
                )));
            }
            bound => bound.trying_to("listen for the other ranks")?,
        };
        let tcp = open_peer_listener(&rendezvous.remote, deadline)?;
        Ok(Self { listeners: Listeners { unix: Some(listener), tcp }, clients: Vec::new() })
    }

    /// Gathers the entries, sends their log to every rank, and returns it.
    pub fn exchange(
        &mut self,
        own: &Entry,
        hint: &str,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Vec<u8>> {
        let mut at_fault = Vec::new();
        let listening =
            self.listeners.tcp.as_ref().map(|it| format!("; rank 0 listens at {}", it.contact()));
        let outcome =
            self.gather(own, &mut at_fault, &(listening.unwrap_or_default() + hint), deadline);
        if let Err(error) = &outcome
            && error.kind() == ErrorKind::System
        {
            self.turn_all_away(error, own.size);
        }
        // Before anyone hears the outcome, so that a rank that forms again cannot reach these.
        self.listeners = Listeners::default();
        let outcome = outcome.and_then(|log| self.send_log(&log, deadline).map(|()| log));
        outcome.inspect_err(|error| {
            let message = BootstrapMessage::failure(error, 0).write();
            for client in self.clients.iter_mut().chain(&mut at_fault) {
                client.connection.send(&message);
            }
        })
    }

    /// Reports the error to every rank when rank 0 has run out of descriptors. Closing each
    /// connection frees a descriptor to accept the next.
    fn turn_all_away(&mut self, error: &Error, size: usize) {
        let (message, mut limit) =
            (BootstrapMessage::failure(error, 0).write(), Limit::after(WITHDRAWAL_TIMEOUT));
        let mut told = 0;
        loop {
            for mut client in self.clients.drain(..) {
                client.connection.send(&message);
                told += 1;
            }
            let (true, Ok(sleep)) = (told < size - 1, limit.look()) else { return };
            // It fails again whenever the descriptors run out.
            let _ = self.accept();
            if self.clients.is_empty() {
                std::thread::sleep(sleep);
            }
        }
    }

    /// Waits for every rank's entry, and returns the log. Clients that cause a failure move to
    /// `at_fault`, where they wait to be sent the error.
    fn gather(
        &mut self,
        own: &Entry,
        at_fault: &mut Vec<ClientConnection>,
        hint: &str,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Vec<u8>> {
        let mut scratch = vec![0; MAX_MESSAGE_BYTES];
        let mut by_rank = vec![None; own.size];
        own.clone().insert_into(&mut by_rank)?;
        let (mut fault, mut next_announcement) = (None, Instant::now());
        loop {
            self.accept()?;
            for index in (0..self.clients.len()).rev() {
                match self.clients[index].read_messages(own, &mut by_rank, &mut scratch) {
                    Ok(true) => {}
                    Ok(false) => drop(self.clients.swap_remove(index)),
                    Err(error) => {
                        fault.get_or_insert((error, Instant::now()));
                        at_fault.push(self.clients.swap_remove(index));
                    }
                }
            }
            let missing = missing(&by_rank);
            let is_due = |fault: &mut (Error, Instant)| {
                missing.is_empty() || fault.1.elapsed() >= STRAGGLER_GRACE
            };
            if let Some((error, _)) = fault.take_if(is_due) {
                return Err(error);
            }
            if missing.is_empty() {
                return Ok(by_rank.iter().flatten().flat_map(Entry::write).collect());
            }
            // Telling all ranks of each arrival would take N² messages.
            if Instant::now() >= next_announcement {
                self.announce(&missing, own.size);
                next_announcement = Instant::now() + Duration::from_micros(100) * own.size as u32;
            }
            // With no descriptor to accept them with, the missing ranks may all be waiting.
            let shortage = || limits::check_descriptors().err();
            let more = || shortage().map_or(hint.to_owned(), |error| format!("; rank 0 {error}"));
            let sleep = deadline.next_sleep_with(|| Ok((missing.clone(), more())));
            let first_error = |error| {
                let withdrawal = by_rank.iter().flatten().find_map(Entry::verdict);
                withdrawal.or(fault.clone().map(|first| first.0)).or_else(shortage).unwrap_or(error)
            };
            self.wait(sleep.map_err(first_error)?);
        }
    }

    fn accept(&mut self) -> Result<()> {
        let admit = |connection| {
            let (rank, told) = (None, None);
            self.clients.push(ClientConnection { connection, rank, may_be_readable: true, told });
        };
        self.listeners.accept(admit).trying_to("accept a rank")
    }

    fn announce(&mut self, missing: &[usize], size: usize) {
        let message = BootstrapMessage::Missing(&to_bits(missing, size)).write();
        for client in &mut self.clients {
            if client.connection.flush()
                && client.told.replace(missing.len()) != Some(missing.len())
            {
                client.connection.send(&message);
            }
        }
    }

    fn wait(&mut self, sleep: Duration) {
        let mut fds: Vec<_> =
            self.clients.iter().map(|client| client.connection.poll_fd(PollFlags::IN)).collect();
        fds.extend(self.listeners.poll_fds(true));
        poll(&mut fds, Some(sleep));
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        for (client, is_ready) in self.clients.iter_mut().zip(ready) {
            client.may_be_readable = is_ready;
        }
    }

    /// Sends the log to every client. A part is queued only once the one before has left, or rank 0
    /// would hold N copies.
    fn send_log(&mut self, log: &[u8], deadline: &mut BootstrapDeadline<'_>) -> Result<()> {
        let parts = to_parts(log);
        self.clients.retain(|client| client.rank.is_some());
        let mut slow: Vec<_> = self.clients.iter_mut().map(|slow| (slow, parts.iter())).collect();
        loop {
            slow.retain_mut(|(client, parts)| {
                while client.connection.flush() {
                    let Some(part) = parts.next() else {
                        client.told = None;
                        return false;
                    };
                    client.connection.send(part);
                }
                true
            });
            let mut ranks: Vec<_> = slow.iter().filter_map(|slow| slow.0.rank).collect();
            if ranks.is_empty() {
                return Ok(());
            }
            ranks.sort_unstable();
            let fds = slow.iter().map(|slow| slow.0.connection.poll_fd(PollFlags::OUT));
            poll(&mut fds.collect::<Vec<_>>(), Some(deadline.next_sleep(&ranks)?));
        }
    }
}

impl ClientConnection {
    /// Returns whether to keep the connection.
    fn read_messages(
        &mut self,
        own: &Entry,
        by_rank: &mut [Option<Entry>],
        scratch: &mut [u8],
    ) -> Result<bool> {
        while self.may_be_readable {
            let message = match self.connection.receive(scratch) {
                Ok(Some(message)) => message,
                Ok(None) => break,
                Err(Closed) => return self.rank.map_or(Ok(false), |rank| Err(hung_up(rank))),
            };
            let entry = match postcard::from_bytes(&message) {
                Ok(BootstrapMessage::Entry(mut log)) => own.read_next(&mut log),
                Ok(BootstrapMessage::Failed(kind, ranks, how)) if self.rank.is_some() => {
                    return Err(Error::blaming(kind, ranks, how));
                }
                _ => Err(Error::invalid("a rank's message is garbled")),
            };
            let entry = match entry {
                Err(error) if self.rank.is_none() && !error.kind().is_verdict() => {
                    return Ok(false);
                }
                entry => entry?,
            };
            self.rank.get_or_insert(entry.rank);
            let has_withdrawn = entry.failure.is_some();
            entry.insert_into(by_rank)?;
            // The log will tell the others, however late they come, so this rank need not stay.
            if has_withdrawn {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn open_peer_listener(
    remote: &Remote,
    deadline: &mut BootstrapDeadline<'_>,
) -> Result<Option<PeerListener>> {
    let Remote::Open { address, id, settings, .. } = remote else { return Ok(None) };
    let ips = remote.own_addresses()?;
    let taken = format!(
        "rank 0 cannot gather the ranks at {address}, since that port is taken; name another with \
         ALLFOLD_STORE=host:port"
    );
    let mut warn_at = Some(Instant::now() + WARN_OF_PORT_AFTER);
    loop {
        if let Some(peer_listener) = PeerListener::open_at(settings, &ips, address.port, *id)? {
            return Ok(Some(peer_listener));
        }
        if warn_at.take_if(|time| *time <= Instant::now()).is_some() {
            warn(&format!("{taken}, or wait for it"));
        }
        // No other rank is at fault, so the deadline's own warning and error do not fit.
        let sleep = time_left(&mut deadline.limit)?;
        std::thread::sleep(sleep.ok_or_else(|| Error::new(ErrorKind::System, &taken))?);
    }
}

/// Rank 0 needs a descriptor for each rank, and the usual soft limit is 1,024.
fn make_room(size: usize) -> Result<()> {
    limits::make_room_for_descriptors(size);
    let most = limits::descriptors();
    if most > size as u64 {
        return Ok(());
    }
    let need = format!("rank 0 needs a descriptor for each of {size} ranks");
    Err(Error::new(ErrorKind::System, format!("{need}; raise `ulimit -n`, which is {most}")))
}
