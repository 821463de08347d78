//! A process's one listener, and all of its handshakes in progress.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Resource, getrlimit};

use super::dial::Dial;
use super::greeting::{Refusal, Secret};
use super::handshake::{Handshake, Setback, Stage, random};
use super::tls::Configs;
use super::{Conduit, Contact, DialFailure, NetSettings, Reach, interface};
use crate::error::{Error, ErrorKind, OsContext, Result};
use crate::sys::clock::AwakeClock;
use crate::sys::tcp::{TcpListener, set_congestion_control};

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
    Accepted { conduit: Conduit, note: Vec<u8> },
    Connected { token: u64, conduit: Conduit },
    Failed { token: u64, failure: DialFailure, reason: String },
}

pub(crate) struct Gate {
    job_secret: Option<Secret>,
    tls: Option<Configs>,
    congestion_control: Option<String>,
    contact: Contact,
    /// With the secret that callers must prove.
    listener: Option<(TcpListener, Secret)>,
    rests_until: Option<Duration>,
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
        let listener = listen_within(settings, ips.iter().copied().find(IpAddr::is_loopback))?;
        if let Some(name) = &settings.congestion_control {
            set_congestion_control(&listener, Some(name)).map_err(|cause| {
                Error::invalid(format_args!(
                    "ALLFOLD_CONGESTION={name:?} is not valid: the kernel does not offer it to \
                     this user ({cause})"
                ))
            })?;
        }
        let (id, own) = random().and_then(|id| Ok((id, random()?))).trying_to("make a secret")?;
        let (port, secret) = (listener.address().port(), settings.secret.is_none().then_some(own));
        Ok(Self {
            contact: Contact { ips, port, id, secret },
            listener: Some((listener, settings.secret.clone().unwrap_or(Secret::new(&own)))),
            ..Self::outbound(settings)?
        })
    }

    /// Listens on `only`, or else on all addresses, for callers that know the port, the id and the
    /// job's secret. Returns `None` if the port is taken.
    pub fn open_at(
        settings: &NetSettings,
        only: Option<IpAddr>,
        port: u16,
        id: u64,
    ) -> Result<Option<Self>> {
        let secret = settings.secret.clone().ok_or(Error::invalid("ALLFOLD_SECRET is not set"))?;
        let listener = match listen(only, port) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            outcome => outcome.trying_to(format_args!("listen on port {port}"))?,
        };
        Ok(Some(Self {
            contact: Contact::agreed(Vec::new(), port, id),
            listener: Some((listener, secret)),
            ..Self::outbound(settings)?
        }))
    }

    /// A gate that only dials.
    pub fn outbound(settings: &NetSettings) -> Result<Self> {
        let tls = settings.uses_tls.then(Configs::new).transpose();
        Ok(Self {
            job_secret: settings.secret.clone(),
            tls: tls.map_err(io::Error::other).trying_to("set up TLS")?,
            congestion_control: settings.congestion_control.clone(),
            contact: Contact::agreed(Vec::new(), 0, 0),
            listener: None,
            rests_until: None,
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
        match Dial::new(to, self.job_secret.as_ref(), note, self.clock.now()) {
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

    pub fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let listener = self.listener.iter().filter(|_| self.rests_until.is_none());
        let listener = listener.map(|listener| PollFd::new(&listener.0, PollFlags::IN));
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
            if let Arrival::Accepted { conduit, .. } | Arrival::Connected { conduit, .. } = arrival
            {
                // A connection works with any, and a name was tried on the listener.
                let _ = set_congestion_control(conduit, self.congestion_control.as_deref());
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
            Ok(Some(conduit)) => self.arrivals.push(Arrival::Connected { token, conduit }),
            Err(reason) => {
                self.has_met_disagreement |= dial.has_met_disagreement();
                self.arrivals.push(Arrival::Failed { token, failure: dial.failure(), reason });
            }
        }
    }

    fn accept(&mut self) {
        self.rests_until.take_if(|time| *time <= self.clock.now());
        for _ in 0..ACCEPTS_AT_ONCE {
            let (Some((listener, secret)), None) = (&self.listener, self.rests_until) else {
                return;
            };
            match listener.accept() {
                Ok(None) => return,
                Ok(Some(stream)) => {
                    let handshake = Handshake::accepted(stream, secret.clone());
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
                let (conduit, note) = handshake.finish();
                self.arrivals.push(Arrival::Accepted { conduit, note });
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
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 8).clamp(1, MAX_STRANGERS) as usize
}

/// On `only`, or else on all addresses of both families.
fn listen(only: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    let bind = |ip: IpAddr| TcpListener::bind(SocketAddr::new(ip, port));
    match bind(only.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
        // A host without IPv6.
        Err(cause) if only.is_none() && cause.kind() != io::ErrorKind::AddrInUse => {
            bind(Ipv4Addr::UNSPECIFIED.into())
        }
        outcome => outcome,
    }
}

fn listen_within(settings: &NetSettings, only: Option<IpAddr>) -> Result<TcpListener> {
    let Some(ports) = &settings.ports else {
        return listen(only, 0).trying_to("listen for ranks on other hosts");
    };
    let range = format!("ALLFOLD_PORTS={}-{}", ports.start(), ports.end());
    for port in ports.clone() {
        match listen(only, port) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return outcome.trying_to(format_args!("listen on port {port} of {range}")),
        }
    }
    let message = format!("every port of {range} is taken; each rank on a host needs one");
    Err(Error::new(ErrorKind::System, message))
}
