//! The joiner's side of growing a group: it finds a join listener, applies, and waits to be
//! invited.

use std::time::{Duration, Instant};

use allfold_proto::membership::PeerInfo;
use allfold_proto::shm::tuning::MAX_RANKS;
use rustix::event::PollFlags;

use super::admission::{Invitation, Placement};
use super::client::Dialer;
use super::connection::{BootstrapConnection, BootstrapMessage};
use super::deadline::{BootstrapDeadline, time_left};
use super::entry::MAX_ENTRY_BYTES;
use super::rendezvous::Rendezvous;
use crate::error::{Error, ErrorKind, OsContext, Result};
use crate::stream::Limit;
use crate::sys::socket::{self, MAX_MESSAGE_BYTES, Socket, UnixListener};
use crate::sys::wake::poll;
use crate::transport::PROTOCOL;

/// The time between two scans for join listeners on this host.
const SCAN_INTERVAL: Duration = Duration::from_millis(50);

/// The prefix of the marker sockets' names. A waiting joiner binds one, so that its launcher can
/// count it.
fn marker_prefix(job: &str) -> String {
    format!("waiting/{:032x}/", xxhash_rust::xxh3::xxh3_128(job.as_bytes()))
}

/// How many processes on this host are waiting to be let into the job.
pub(crate) fn count_joiners(job: &str) -> std::io::Result<usize> {
    let prefix = marker_prefix(job);
    // Any user can take such a name, and only connecting tells whose it is.
    let is_ours = |name: &str| name.starts_with(&prefix) && Socket::connect(name).is_ok();
    Ok(socket::listeners()?.iter().filter(|(name, _)| is_ours(name)).count())
}

pub(crate) struct Joiner<'a> {
    rendezvous: &'a Rendezvous,
    group: &'a str,
    scratch: Vec<u8>,
    marker: UnixListener,
}

impl<'a> Joiner<'a> {
    pub fn new(rendezvous: &'a Rendezvous, group: &'a str, own: &PeerInfo) -> Result<Self> {
        let name = format!("{}{:016x}", marker_prefix(&rendezvous.job), own.id.0);
        let marker = UnixListener::bind(&name).trying_to("listen on a Unix socket")?;
        Ok(Self { rendezvous, group, scratch: vec![0; MAX_MESSAGE_BYTES], marker })
    }

    /// Applies with the peer info that `introduce` makes. Returns `None` if the process has to
    /// apply again with a new member id: the group may have admitted this id, and then lost the
    /// listener.
    pub fn apply(
        &mut self,
        introduce: impl FnOnce(Placement) -> Result<PeerInfo>,
        silence_limit: Duration,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Option<Invitation>> {
        let (mut connection, placement) = self.find_join_listener(deadline)?;
        connection.send(&BootstrapMessage::Application(introduce(placement)?.into()).write());
        let (mut bytes, mut silence) = (Vec::new(), Limit::after(silence_limit));
        loop {
            let Ok(message) = connection.receive(&mut self.scratch) else { return Ok(None) };
            match message.as_deref().map(postcard::from_bytes) {
                None if time_left(&mut silence)?.is_none() => return Ok(None),
                None => {
                    let why = || "its members have not called `grow`".to_owned();
                    connection.wait(self.next_sleep(deadline, why)?);
                    continue;
                }
                Some(Ok(BootstrapMessage::Greeting(..))) => {}
                Some(Ok(BootstrapMessage::Again)) => return Ok(None),
                Some(Ok(BootstrapMessage::Part(part, is_last)))
                    if bytes.len() < MAX_RANKS * MAX_ENTRY_BYTES =>
                {
                    bytes.extend(part);
                    if is_last {
                        return postcard::from_bytes(&bytes).map(Some).map_err(|_| garbled());
                    }
                }
                Some(Ok(BootstrapMessage::Failed(kind, _, how))) => {
                    return Err(Error::new(kind, how));
                }
                Some(_) => return Err(garbled()),
            }
            silence = Limit::after(silence_limit);
        }
    }

    /// Returns the first join listener that greets. One whose process is frozen does not.
    fn find_join_listener(
        &mut self,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<(BootstrapConnection, Placement)> {
        let (rendezvous, id) = (self.rendezvous, self.rendezvous.join_listener_id(self.group));
        let mut dialer = Dialer::new(&rendezvous.remote, Some(id), "the group")?;
        let (prefix, mut next_scan) = (rendezvous.join_listener_prefix(self.group), Instant::now());
        // Those that have yet to greet, each with its name if it is on this host.
        let mut found = Vec::<(Option<String>, BootstrapConnection)>::new();
        loop {
            if Instant::now() >= next_scan {
                next_scan = Instant::now() + SCAN_INTERVAL;
                for (name, _) in socket::listeners().trying_to("list this host's sockets")? {
                    if name.starts_with(&prefix)
                        && !found.iter().any(|(known, _)| known.as_ref() == Some(&name))
                        && let Ok(socket) = Socket::connect(&name)
                    {
                        found.push((Some(name), BootstrapConnection::unix(socket)));
                    }
                }
            }
            let dialled = dialer.as_mut().map_or(Ok(None), Dialer::advance)?;
            found.extend(dialled.map(|connection| (None, connection)));
            for index in (0..found.len()).rev() {
                match found[index].1.receive(&mut self.scratch) {
                    Ok(None) => {}
                    Ok(Some(bytes)) => {
                        return Ok((found.swap_remove(index).1, read_greeting(&bytes)?));
                    }
                    Err(_) if found.swap_remove(index).0.is_some() => {}
                    Err(_) => dialer.iter_mut().for_each(|it| it.retry("it hung up".to_owned())),
                }
            }
            let why = || {
                let account = dialer.as_ref().map(Dialer::account).unwrap_or_default();
                format!("no member on this host has called `grow`{account}{}", rendezvous.hint())
            };
            let mut fds = dialer.as_ref().map_or(Vec::new(), Dialer::poll_fds);
            fds.extend(found.iter().map(|(_, connection)| connection.poll_fd(PollFlags::IN)));
            poll(&mut fds, Some(self.next_sleep(deadline, why)?));
        }
    }

    fn next_sleep(
        &self,
        deadline: &mut BootstrapDeadline<'_>,
        why: impl Fn() -> String,
    ) -> Result<Duration> {
        while let Ok(Some(_)) = self.marker.accept() {}
        let sleep = deadline.next_sleep_with(|| Ok((Vec::new(), format!("; {}", why()))));
        sleep.map_err(|error| match error.kind() {
            ErrorKind::Late => {
                let how =
                    format!("nobody let this process in within {:?}: {}", deadline.timeout, why());
                Error::new(ErrorKind::TimedOut, how)
            }
            _ => error,
        })
    }
}

fn garbled() -> Error {
    Error::invalid("the group's answer is garbled")
}

fn read_greeting(message: &[u8]) -> Result<Placement> {
    match postcard::from_bytes(message) {
        Ok(BootstrapMessage::Greeting(PROTOCOL, placement)) => Ok(placement),
        Ok(BootstrapMessage::Greeting(protocol, _)) => Err(Error::invalid(format_args!(
            "the group speaks version {protocol} of allfold's protocol, and this process {PROTOCOL}"
        ))),
        _ => Err(garbled()),
    }
}
