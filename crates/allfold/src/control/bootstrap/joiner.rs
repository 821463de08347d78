//! A newcomer's way to a door, and its wait there.

use std::time::{Duration, Instant};

use allfold_proto::membership::PeerInfo;
use allfold_proto::shm::tuning::MAX_RANKS;
use rustix::event::PollFlags;

use super::admission::{Invitation, Outline, write_application};
use super::client::Caller;
use super::connection::{Channel, Word};
use super::deadline::interrupted;
use super::entry::MAX_ENTRY_BYTES;
use super::{BootstrapDeadline, Remote, Rendezvous};
use crate::error::{Error, ErrorKind, OsContext, Result};
use crate::net::Gate;
use crate::stream::{Cut, Limit};
use crate::sys::socket;
use crate::sys::socket::{Listener, MAX_MESSAGE_BYTES, Socket};
use crate::sys::wake::poll;
use crate::transport::PROTOCOL;

/// Between two looks for doors on this host.
const KNOCKS_APART: Duration = Duration::from_millis(50);

/// What the names begin with by which a job's waiting newcomers show themselves to their launcher.
fn sign_prefix(job: &str) -> String {
    format!("waiting/{:032x}/", xxhash_rust::xxh3::xxh3_128(job.as_bytes()))
}

/// How many processes on this host are waiting to be let into the job.
pub(crate) fn count_joiners(job: &str) -> std::io::Result<usize> {
    let prefix = sign_prefix(job);
    // Any user can take such a name, and only connecting tells whose it is.
    let is_ours = |name: &str| name.starts_with(&prefix) && Socket::connect(name).is_ok();
    Ok(socket::listeners()?.iter().filter(|(name, _)| is_ours(name)).count())
}

pub(crate) struct Joiner<'a> {
    rendezvous: &'a Rendezvous,
    group: &'a str,
    timeout: Duration,
    scratch: Vec<u8>,
    sign: Listener,
}

impl<'a> Joiner<'a> {
    pub fn new(
        rendezvous: &'a Rendezvous,
        group: &'a str,
        own: &PeerInfo,
        timeout: Duration,
    ) -> Result<Self> {
        let name = format!("{}{:016x}", sign_prefix(&rendezvous.job), own.id.0);
        let sign = Listener::bind(&name).trying_to("listen on a Unix socket")?;
        Ok(Self { rendezvous, group, timeout, scratch: vec![0; MAX_MESSAGE_BYTES], sign })
    }

    /// Applies with the card that `introduce` makes. `None` if it has to start again as another
    /// member, since the group may have taken this one in and then lost the door's keeper.
    pub fn apply(
        &mut self,
        introduce: impl FnOnce(Outline) -> Result<PeerInfo>,
        silence_limit: Duration,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Option<Invitation>> {
        let (mut channel, outline) = self.find_join_listener(deadline)?;
        channel.send(&write_application(&introduce(outline)?));
        let (mut bytes, mut silence) = (Vec::new(), Limit::after(silence_limit));
        loop {
            let Ok(message) = channel.receive(&mut self.scratch) else { return Ok(None) };
            match message.as_deref().map(postcard::from_bytes) {
                None => {
                    match silence.look() {
                        Err(Cut::TimedOut) => return Ok(None),
                        Err(Cut::Interrupted) => return Err(interrupted()),
                        Ok(_) => {}
                    }
                    let nap =
                        self.nap(deadline, || "its members have not called `grow`".to_owned())?;
                    channel.flush();
                    poll(&mut [channel.poll_fd(PollFlags::IN)], Some(nap));
                    continue;
                }
                Some(Ok(Word::Greeting(..))) => {}
                Some(Ok(Word::Again)) => return Ok(None),
                Some(Ok(Word::Part(part, is_last)))
                    if bytes.len() < MAX_RANKS * MAX_ENTRY_BYTES =>
                {
                    bytes.extend(part);
                    if is_last {
                        return postcard::from_bytes(&bytes).map(Some).map_err(|_| garbled());
                    }
                }
                Some(Ok(Word::Failed(kind, _, how))) => return Err(Error::new(kind, how)),
                Some(_) => return Err(garbled()),
            }
            silence = Limit::after(silence_limit);
        }
    }

    /// The first to greet. One whose keeper is frozen does not.
    fn find_join_listener(
        &mut self,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<(Channel, Outline)> {
        let (rendezvous, id) = (self.rendezvous, self.rendezvous.join_listener_id(self.group));
        let mut caller = match &rendezvous.remote {
            Remote::Open { address, settings, .. } => {
                Some(Caller::new(Gate::outbound(settings)?, address, id, "the group"))
            }
            _ => None,
        };
        let (prefix, mut next_knock) =
            (rendezvous.join_listener_prefix(self.group), Instant::now());
        let mut join_listeners = Vec::<(Option<String>, Channel)>::new();
        loop {
            if Instant::now() >= next_knock {
                next_knock = Instant::now() + KNOCKS_APART;
                for (name, _) in socket::listeners().trying_to("list this host's sockets")? {
                    if name.starts_with(&prefix)
                        && !join_listeners
                            .iter()
                            .any(|join_listener| join_listener.0.as_ref() == Some(&name))
                        && let Ok(socket) = Socket::connect(&name)
                    {
                        join_listeners.push((Some(name), Channel::unix(socket)));
                    }
                }
            }
            let channel = caller.as_mut().map_or(Ok(None), Caller::advance)?;
            join_listeners.extend(channel.map(|channel| (None, channel)));
            for index in (0..join_listeners.len()).rev() {
                match join_listeners[index].1.receive(&mut self.scratch) {
                    Ok(None) => {}
                    Ok(Some(message)) => {
                        return Ok((join_listeners.swap_remove(index).1, read_greeting(&message)?));
                    }
                    Err(_) if join_listeners.swap_remove(index).0.is_some() => {}
                    Err(_) => caller.iter_mut().for_each(|it| it.retry("it hung up".to_owned())),
                }
            }
            let remote =
                || caller.as_ref().map(Caller::account).unwrap_or_default() + &rendezvous.hint();
            let nap = self.nap(deadline, || {
                format!("no member on this host has called `grow`{}", remote())
            })?;
            let mut fds = caller.as_ref().map_or(Vec::new(), |caller| caller.gate.poll_fds());
            fds.extend(
                join_listeners.iter().map(|join_listener| join_listener.1.poll_fd(PollFlags::IN)),
            );
            poll(&mut fds, Some(nap));
        }
    }

    fn nap(
        &self,
        deadline: &mut BootstrapDeadline<'_>,
        why: impl Fn() -> String,
    ) -> Result<Duration> {
        while let Ok(Some(_)) = self.sign.accept() {}
        let nap = deadline.nap_asking(|| Ok((Vec::new(), format!("; {}", why()))));
        nap.map_err(|error| match error.kind() {
            ErrorKind::Late => {
                let how =
                    format!("nobody let this process in within {:?}: {}", self.timeout, why());
                Error::new(ErrorKind::TimedOut, how)
            }
            _ => error,
        })
    }
}

fn garbled() -> Error {
    Error::invalid("the group's answer is garbled")
}

fn read_greeting(message: &[u8]) -> Result<Outline> {
    match postcard::from_bytes(message) {
        Ok(Word::Greeting(PROTOCOL, outline)) => Ok(outline),
        Ok(Word::Greeting(protocol, _)) => Err(Error::invalid(format_args!(
            "the group speaks version {protocol} of allfold's protocol, and this process {PROTOCOL}"
        ))),
        _ => Err(garbled()),
    }
}
