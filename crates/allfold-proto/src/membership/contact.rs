//! The addresses and the key of a peer listener, which other hosts connect to.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// A dial tries no more addresses than this, and a listener advertises no more.
pub const MAX_ADDRESSES: usize = 6;

/// An Ed25519 key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey(pub [u8; 32]);

/// How to reach one listener. It holds nothing secret. Serialised, it takes about 70 bytes with one
/// IPv4 and one IPv6 address, and at most 147.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// In order of preference.
    pub ips: Vec<IpAddr>,
    pub port: u16,
    /// Tells this listener from another that has the same address on a different network.
    pub id: [u8; 8],
    /// If the job has no secret: the key that this listener signs with, when it answers or dials.
    pub key: Option<PublicKey>,
}

impl Contact {
    /// The contact of a listener whose port and id all members know in advance.
    pub fn agreed(ips: Vec<IpAddr>, port: u16, id: u64) -> Self {
        Self { ips, port, id: id.to_le_bytes(), key: None }
    }

    /// Whether a caller that signed with `key` may be this contact's owner. A contact of a job with
    /// a secret names no key, since every caller has proven that secret.
    pub fn accepts_signer(&self, key: PublicKey) -> bool {
        self.key.is_none_or(|own| own == key)
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.ips.iter().take(MAX_ADDRESSES).map(|&ip| SocketAddr::new(ip, self.port))
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.addresses().map(|address| address.to_string()).collect();
        f.write_str(&addresses.join(", "))
    }
}
