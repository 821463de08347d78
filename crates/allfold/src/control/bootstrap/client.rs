//! Meeting at rank 0, as one of the other ranks.

use std::io;
use std::time::{Duration, Instant};

use allfold_proto::membership::Contact;
use rustix::event::PollFlags;

use super::connection::{Channel, Word, from_bits, hung_up};
use super::entry::{Entry, MAX_ENTRY_BYTES};
use super::{Address, BootstrapDeadline, Remote, Rendezvous};
use crate::error::{Error, OsContext, Result, warn};
use crate::net::{Arrival, DialFailure, Gate};
use crate::sys::socket::{MAX_MESSAGE_BYTES, Socket};
use crate::sys::wake::poll;
use crate::{limits, net};

/// A job on one host has usually met by then, and is spared a name look-up.
const DOUBT_AFTER: Duration = Duration::from_secs(1);
/// Between two tries to reach rank 0.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Guest(pub(super) Channel);

impl Guest {
    /// Waits for rank 0 on this host and, where there is an address, on that one too.
    pub fn arrive(rendezvous: &Rendezvous, deadline: &mut BootstrapDeadline<'_>) -> Result<Self> {
        let (name, start) = (rendezvous.socket_name(), Instant::now());
        let (mut locked, mut caller) = (None, None);
        match &rendezvous.remote {
            Remote::Nothing => {}
            Remote::Locked(address) => locked = Some(address),
            Remote::Open { address, id, settings, .. } => {
                caller = Some(Caller::new(Gate::outbound(settings)?, address, *id, "rank 0"));
            }
        }
        let (mut pause, mut next_knock) = (Duration::from_micros(200), Duration::ZERO);
        loop {
            if start.elapsed() >= next_knock {
                if let Some(socket) = knock(&name)? {
                    return Ok(Self(Channel::unix(socket)));
                }
                let waited = start.elapsed();
                next_knock = waited + (waited / 8).min(LONGEST_PAUSE);
            }
            if let Some(address) = locked.take_if(|_| start.elapsed() >= DOUBT_AFTER) {
                warn_unless_here(address);
            }
            if let Some(channel) = caller.as_mut().map_or(Ok(None), Caller::advance)? {
                return Ok(Self(channel));
            }
            let more = || {
                let account = caller.as_ref().map(Caller::account).unwrap_or_default();
                format!(", or has given up already{account}{}", rendezvous.hint())
            };
            pause = deadline.nap_asking(|| Ok((vec![0], more())))?.min(pause * 2);
            let mut fds = caller.as_ref().map_or(Vec::new(), |caller| caller.gate.poll_fds());
            poll(&mut fds, Some(pause));
        }
    }

    /// Returns the log.
    pub fn exchange(
        &mut self,
        own: &Entry,
        hint: &str,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Vec<u8>> {
        let channel = &mut self.0;
        channel.send(&Word::Entry(&own.write()).write());
        let mut scratch = vec![0; MAX_MESSAGE_BYTES];
        let (mut missing, mut log) = (vec![0], Vec::new());
        loop {
            let message = channel.receive(&mut scratch).map_err(|_| hung_up(0))?;
            match message.as_deref().map(postcard::from_bytes) {
                None => {}
                Some(Ok(Word::Missing(bits))) => missing = from_bits(bits, own.size),
                Some(Ok(Word::Part(part, is_last))) if log.len() < own.size * MAX_ENTRY_BYTES => {
                    log.extend(part);
                    missing = vec![0];
                    if is_last {
                        return Ok(log);
                    }
                }
                Some(Ok(Word::Failed(kind, ranks, how))) => {
                    return Err(Error::blaming(kind, ranks, how));
                }
                Some(_) => return Err(Error::invalid("rank 0's answer is garbled")),
            }
            let say_why = |error: &Error| channel.send(&Word::failure(error, own.rank).write());
            let nap = deadline.nap_asking(|| Ok((missing.clone(), hint.to_owned())));
            let nap = nap.inspect_err(say_why)?;
            if message.is_none() {
                channel.flush();
                poll(&mut [channel.poll_fd(PollFlags::IN)], Some(nap));
            }
        }
    }
}

fn knock(name: &str) -> Result<Option<Socket>> {
    use io::ErrorKind::{ConnectionRefused, WouldBlock};
    match Socket::connect(name) {
        Err(cause) if matches!(cause.kind(), ConnectionRefused | WouldBlock) => Ok(None),
        outcome => outcome.map(Some).trying_to("connect to rank 0"),
    }
}

/// No error, because the address may lead here all the same, as that of a Kubernetes service does.
fn warn_unless_here(address: &Address) {
    if net::resolve(&address.host).is_ok_and(|ips| !ips.into_iter().any(net::is_this_host)) {
        warn(&format!(
            "rank 0 seems to be on another host, {}; if so, ALLFOLD_SECRET must be set, to the \
             same random text for all ranks",
            address.host
        ));
    }
}

/// Dials rank 0, or a door, until it listens. Its name, too, may not exist until it has started.
pub(super) struct Caller<'a> {
    pub gate: Gate,
    address: &'a Address,
    id: u64,
    /// What errors call the listener.
    whom: &'static str,
    /// `None` during a dial.
    next_dial: Option<Instant>,
    pause: Duration,
    last_failure: Option<String>,
}

impl<'a> Caller<'a> {
    pub fn new(gate: Gate, address: &'a Address, id: u64, whom: &'static str) -> Self {
        let (next_dial, pause) = (Some(Instant::now()), Duration::from_millis(5));
        Self { gate, address, id, whom, next_dial, pause, last_failure: None }
    }

    pub fn advance(&mut self) -> Result<Option<Channel>> {
        if self.next_dial.take_if(|time| *time <= Instant::now()).is_some() {
            match net::resolve(&self.address.host) {
                Ok(ips) => {
                    self.gate.dial(
                        0,
                        &Contact::agreed(ips, self.address.port, self.id),
                        Vec::new(),
                    );
                }
                Err(cause) => self.retry(cause.to_string()),
            }
        }
        match self.gate.advance().pop() {
            Some(Arrival::Connected { auth_stream, .. }) => {
                return Ok(Some(Channel::tcp(auth_stream)));
            }
            Some(Arrival::Failed { reason, .. }) if self.gate.has_met_disagreement() => {
                return Err(Error::invalid(format_args!(
                    "{} refused this rank: {reason}",
                    self.whom
                )));
            }
            Some(Arrival::Failed { failure, reason, .. }) => {
                if failure == DialFailure::Local {
                    limits::check_descriptors()?;
                }
                self.retry(reason);
            }
            _ => {}
        }
        Ok(None)
    }

    pub fn retry(&mut self, failure: String) {
        self.last_failure = Some(failure);
        self.next_dial = Some(Instant::now() + self.pause);
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
    }

    pub fn account(&self) -> String {
        let why = self.last_failure.clone().or_else(|| self.gate.account(0)).unwrap_or_default();
        format!("; nothing let this rank in at {} ({why})", self.address)
    }
}
