//! A process's one listener, and all of its handshakes in progress.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use allfold_proto::membership::{Contact, PublicKey};
use rustix::event::{PollFd, PollFlags};

use super::dial::Dial;
use super::greeting::{Credentials, Refusal, Secret};
use super::handshake::{Handshake, Setback, Stage, random};
use super::keys::KeyPair;
use super::listener::Listener;
use super::tls::Configs;
use super::{AuthStream, DialFailure, NetSettings, Reach, interface};
use crate::error::{Error, OsContext, Result};
use crate::sys::clock::AwakeClock;
use crate::sys::tcp::set_congestion_control;

/// Connections that have not sent a good hello. One more pushes the oldest out.
const MAX_STRANGERS: u64 = 128;
/// Those that have. One more is told to come back.
pub(super) const MAX_CALLERS: usize = 128;
pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// So that a flood neither holds up the gate's owner, nor pushes out a connection that has had no
/// second look.
const ACCEPTS_AT_ONCE: usize = 32;
/// How long the listener is left alone when there is no descriptor to accept with.
const REST: Duration = Duration::from_millis(40);

pub(crate) enum Arrival {
    /// The caller holds `key`. Whether it is who its note says is for [`Contact::accepts_signer`].
    Accepted {
        auth_stream: AuthStream,
        note: Vec<u8>,
        key: PublicKey,
    },
    Connected {
        token: u64,
        auth_stream: AuthStream,
    },
    Failed {
        token: u64,
        failure: DialFailure,
        reason: String,
    },
}

pub(crate) struct Gate {
    job_secret: Option<Secret>,
    keys: KeyPair,
    tls: Option<Configs>,
    congestion_control: Option<String>,
    contact: Contact,
    /// With the secret that callers must prove.
    listener: Option<(Listener, Secret)>,
    rests_until: Option<Duration>,
    /// Since when a connection has waited that there is no descriptor for.
    starved_since: Option<Duration>,
    /// Oldest first, each with its deadline.
    strangers: VecDeque<(Handshake, Duration)>,
    callers: Vec<(Handshake, Duration)>,
    dials: Vec<(u64, Dial)>,
    arrivals: Vec<Arrival>,
    has_met_disagreement: bool,
    clock: AwakeClock,
}

impl Gate {
    /// Looks up the host in `reach`, which may block.
    pub fn open(settings: &NetSettings, reach: &Reach) -> Result<Self> {
        let addresses = interface::choose(settings, reach)?.addresses;
        let ips: Vec<_> = addresses.iter().map(|address| address.ip).collect();
        let listener = Listener::bind_free_port(&ips, settings)?;
        if let Some(name) = &settings.congestion_control {
            set_congestion_control(&listener.sockets()[0], Some(name)).map_err(|cause| {
                Error::invalid(format_args!(
                    "ALLFOLD_CONGESTION={name:?} is not valid: the kernel does not offer it to \
                     this user ({cause})"
                ))
            })?;
        }
        let (gate, id) = (Self::outbound(settings)?, random().trying_to("draw a random id")?);
        let key = gate.keys.public();
        let (ips, port) = (listener.ips(), listener.port());
        Ok(Self {
            contact: Contact { ips, port, id, key: settings.secret.is_none().then_some(key) },
            listener: Some((listener, settings.secret.clone().unwrap_or(Secret::new(&key.0)))),
            ..gate
        })
    }

    /// Listens on `ips` for callers that know the port, the id and the job's secret. Returns `None`
    /// if the port is taken.
    pub fn open_at(
        settings: &NetSettings,
        ips: &[IpAddr],
        port: u16,
        id: u64,
    ) -> Result<Option<Self>> {
        let secret = settings.secret.clone().ok_or(Error::invalid("ALLFOLD_SECRET is not set"))?;
        let bound = Listener::bind(ips, port);
        let Some(listener) = bound.trying_to(format_args!("listen at {ips:?} on port {port}"))?
        else {
            return Ok(None);
        };
        Ok(Some(Self {
            contact: Contact::agreed(listener.ips(), port, id),
            listener: Some((listener, secret)),
            ..Self::outbound(settings)?
        }))
    }

    /// A gate that only dials.
    pub fn outbound(settings: &NetSettings) -> Result<Self> {
        let tls = settings.uses_tls.then(Configs::new).transpose();
        Ok(Self {
            job_secret: settings.secret.clone(),
            keys: KeyPair::generate().trying_to("make a key")?,
            tls: tls.map_err(io::Error::other).trying_to("set up TLS")?,
            congestion_control: settings.congestion_control.clone(),
            contact: Contact::agreed(Vec::new(), 0, 0),
            listener: None,
            rests_until: None,
            starved_since: None,
            strangers: VecDeque::new(),
            callers: Vec::new(),
            dials: Vec::new(),
            arrivals: Vec::new(),
            has_met_disagreement: false,
            clock: AwakeClock::new(Duration::from_secs(1)),
        })
    }

    pub fn contact(&self) -> Contact {
        self.contact.clone()
    }

    /// Ends in one `Connected` or `Failed` with this token, within 30 s. The other end gets the
    /// note, of up to 256 bytes, in at most one `Accepted`.
    pub fn dial(&mut self, token: u64, to: &Contact, note: Vec<u8>) {
        self.clock.look();
        match Dial::new(to, self.job_secret.as_ref(), &self.keys, note, self.clock.now()) {
            Ok(dial) => self.drive(token, dial),
            Err(reason) => {
                self.arrivals.push(Arrival::Failed { token, failure: DialFailure::Refused, reason })
            }
        }
    }

    /// Why a dial that is still running has not got through yet.
    pub fn account(&self, token: u64) -> Option<String> {
        self.dials.iter().find(|dial| dial.0 == token).map(|dial| dial.1.account())
    }

    /// Whether a dial has failed on another secret, version or mode, which no retry will mend.
    pub fn has_met_disagreement(&self) -> bool {
        self.has_met_disagreement
    }

    /// How long a connection has waited because this process has no descriptor to accept it with.
    pub fn starved_for(&self) -> Option<Duration> {
        self.starved_since.map(|since| self.clock.now() - since)
    }

    pub fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let listener = self.listener.iter().filter(|_| self.rests_until.is_none());
        let listener = listener.flat_map(|listener| listener.0.sockets());
        let listener = listener.map(|socket| PollFd::new(socket, PollFlags::IN));
        let inbound = self.strangers.iter().chain(&self.callers).map(|guest| guest.0.poll_fd());
        listener
            .chain(inbound)
            .chain(self.dials.iter().flat_map(|dial| dial.1.poll_fds()))
            .collect()
    }

    /// To be called when one of [`poll_fds`](Self::poll_fds) is ready, and at least every 50 ms.
    pub fn advance(&mut self) -> Vec<Arrival> {
        self.clock.look();
        let callers = std::mem::take(&mut self.callers);
        for (handshake, deadline) in callers.into_iter().chain(std::mem::take(&mut self.strangers))
        {
            self.answer(handshake, deadline);
        }
        self.accept();
        for (token, dial) in std::mem::take(&mut self.dials) {
            self.drive(token, dial);
        }
        for arrival in &self.arrivals {
            if let Arrival::Accepted { auth_stream, .. } | Arrival::Connected { auth_stream, .. } =
                arrival
            {
                // A connection works with any, and a name was tried on the listener.
                let _ = set_congestion_control(auth_stream, self.congestion_control.as_deref());
            }
        }
        std::mem::take(&mut self.arrivals)
    }

    /// As if this much more time had passed.
    #[cfg(all(test, not(loom)))]
    pub(super) fn skip(&mut self, time: Duration) {
        self.clock.skip(time);
    }

    fn drive(&mut self, token: u64, mut dial: Dial) {
        match dial.advance(self.tls.as_ref(), self.clock.now()) {
            Ok(None) => self.dials.push((token, dial)),
            Ok(Some(auth_stream)) => self.arrivals.push(Arrival::Connected { token, auth_stream }),
            Err(reason) => {
                self.has_met_disagreement |= dial.has_met_disagreement();
                self.arrivals.push(Arrival::Failed { token, failure: dial.failure(), reason });
            }
        }
    }

    fn accept(&mut self) {
        self.rests_until.take_if(|time| *time <= self.clock.now());
        for _ in 0..ACCEPTS_AT_ONCE {
            let (Some((listener, secret)), None) = (&mut self.listener, self.rests_until) else {
                return;
            };
            let accepted = listener.accept();
            self.starved_since =
                accepted.is_err().then(|| self.starved_since.unwrap_or(self.clock.now()));
            match accepted {
                Ok(None) => return,
                Ok(Some(stream)) => {
                    let (secret, keys) = (secret.clone(), self.keys.clone());
                    let credentials = Credentials { secret, keys, expected_key: None };
                    let handshake = Handshake::accepted(stream, credentials);
                    self.answer(handshake, self.clock.now() + HANDSHAKE_TIME);
                    if self.strangers.len() > room_for_strangers() {
                        self.push_out_stranger();
                    }
                }
                // Out of descriptors or memory, so the listener stays readable.
                Err(_) if self.strangers.is_empty() => {
                    self.rests_until = Some(self.clock.now() + REST)
                }
                Err(_) => return self.push_out_stranger(),
            }
        }
    }

    fn push_out_stranger(&mut self) {
        if let Some((oldest, _)) = self.strangers.pop_front() {
            oldest.refuse(Refusal::Busy);
        }
    }

    fn answer(&mut self, mut handshake: Handshake, deadline: Duration) {
        let has_room = self.callers.len() < MAX_CALLERS;
        match handshake.answer(self.tls.as_ref(), self.contact.id, has_room) {
            Ok(true) => {
                if let (auth_stream, Some((note, key))) = handshake.finish() {
                    self.arrivals.push(Arrival::Accepted { auth_stream, note, key });
                }
            }
            Ok(false) if self.clock.now() >= deadline => handshake.refuse(Refusal::Busy),
            Ok(false) if handshake.stage() == Stage::Greeting => {
                self.strangers.push_back((handshake, deadline));
            }
            Ok(false) => self.callers.push((handshake, deadline)),
            Err(Setback::Refused(refusal)) => handshake.refuse(refusal),
            Err(Setback::Io(_)) => {}
        }
    }
}

/// They get no more than an eighth of the process's descriptors.
pub(super) fn room_for_strangers() -> usize {
    (crate::limits::descriptors() / 8).clamp(1, MAX_STRANGERS) as usize
}
