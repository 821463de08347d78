//! How to reach one listener.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// A dial tries no more addresses than this, and a listener advertises no more.
pub(super) const MAX_ADDRESSES: usize = 6;

/// About 50 bytes on the wire with an address of each family, and at most 131.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contact {
    /// In order of preference.
    pub(super) ips: Vec<IpAddr>,
    pub(super) port: u16,
    /// Tells this listener from another that has the same address on a different network.
    pub(super) id: [u8; 8],
    /// The listener's own secret, if the job has none.
    pub(super) secret: Option<[u8; 16]>,
}

impl Contact {
    /// That of a gate that was opened with [`Gate::open_at`](super::Gate::open_at).
    pub fn agreed(ips: Vec<IpAddr>, port: u16, id: u64) -> Self {
        Self { ips, port, id: id.to_le_bytes(), secret: None }
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.ips.iter().take(MAX_ADDRESSES).map(|&ip| SocketAddr::new(ip, self.port))
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.addresses().map(|address| address.to_string()).collect();
        f.write_str(&addresses.join(", "))
    }
}

/// Leaves the secret out.
impl fmt::Debug for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Contact({self})")
    }
}
