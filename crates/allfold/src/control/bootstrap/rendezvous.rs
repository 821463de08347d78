//! Where rank 0 gathers the others, when no launcher's store is at hand.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use allfold_proto::membership::Epoch;

use crate::error::Result;
use crate::net;
use crate::net::{NetSettings, Reach};

pub(crate) struct Rendezvous {
    /// Names the Unix socket on which ranks of rank 0's host meet.
    pub job: String,
    /// Whether `job` is made of a launcher's variables, and not the user's own name.
    pub is_job_inferred: bool,
    pub remote: Remote,
}

/// What there is for ranks on other hosts.
pub(crate) enum Remote {
    Nothing,
    /// Nothing, for want of a secret. There may be no such ranks.
    Locked(Address),
    Open {
        address: Address,
        /// The one address to listen on, if it is loopback.
        only: Option<IpAddr>,
        /// Tells this job's store from another's on the same port.
        id: u64,
        settings: Box<NetSettings>,
    },
}

impl Remote {
    /// The addresses of this host on which the store, or a door, listens. May look up a name.
    pub(super) fn own_addresses(&self) -> Result<Vec<IpAddr>> {
        match self {
            Self::Open { only: Some(ip), .. } => Ok(vec![*ip]),
            Self::Open { address, settings, .. } => net::store_addresses(settings, &address.host),
            Self::Nothing | Self::Locked(_) => Ok(Vec::new()),
        }
    }
}

impl Rendezvous {
    pub(super) fn socket_name(&self) -> String {
        format!("job/{:032x}", Epoch::hash_of(&self.job).0)
    }

    /// What the names of a group's doors on this host begin with.
    pub(super) fn join_listener_prefix(&self, group: &str) -> String {
        format!("door/{:032x}/", Epoch::hash_of(&(&self.job, group)).0)
    }

    /// Tells a group's door from the store, and from other groups' doors, on the same port.
    pub(super) fn join_listener_id(&self, group: &str) -> u64 {
        let job = if let Remote::Open { id, .. } = self.remote { id } else { 0 };
        Epoch::hash_of(&(job, group)).0 as u64
    }

    pub fn reach(&self) -> Reach {
        match &self.remote {
            Remote::Open { address, only: None, .. } => Reach::Toward(address.host.clone()),
            _ => Reach::Loopback,
        }
    }

    /// What to add when ranks are missing.
    pub(super) fn hint(&self) -> String {
        let mut hint = String::new();
        if matches!(self.remote, Remote::Locked(_)) {
            hint += "; ranks on other hosts can join only if ALLFOLD_SECRET is set";
        }
        if self.is_job_inferred {
            hint += &format!(
                "; this rank's job is {:?}, and ranks that differ in that need one ALLFOLD_JOB",
                self.job
            );
        }
        hint
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Only if it is written so. A host's own name may be loopback to it, and not to the others.
    pub fn loopback(&self) -> Option<IpAddr> {
        match self.host.as_str() {
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            host => host.parse().ok().filter(IpAddr::is_loopback),
        }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let (host, forbidden) = match host.strip_prefix('[') {
                Some(rest) => (rest.strip_suffix(']')?, "[]/ "),
                None => (host, "[]/ :"),
            };
            let port = port.parse().ok().filter(|&port| port > 0)?;
            let is_host = !host.is_empty()
                && !host.contains(|consensus_message| forbidden.contains(consensus_message));
            is_host.then(|| Self { host: host.to_owned(), port })
        };
        parse().ok_or("expected host:port, such as node1:29400 or [fd00::1]:29400")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}
