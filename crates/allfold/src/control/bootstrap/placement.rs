//! A summary of where a group's members run, which a joiner needs before it applies.

use allfold_proto::membership::PeerInfo;
use serde::{Deserialize, Serialize};

/// Whether a group's members share a host or a network. It tells a joiner whether it needs a TCP
/// port, and on which interface.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Placement {
    /// The host that all are on, if they are on one.
    pub host: Option<u64>,
    /// Likewise for the network namespace.
    pub network: Option<u64>,
}

impl Placement {
    pub fn of<'a>(members: impl IntoIterator<Item = &'a PeerInfo>) -> Self {
        let own =
            |info: &PeerInfo| Self { host: Some(info.site.host), network: Some(info.site.network) };
        let whole = members.into_iter().map(own).reduce(Self::and);
        whole.unwrap_or(Self { host: None, network: None })
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            host: self.host.filter(|_| self.host == other.host),
            network: self.network.filter(|_| self.network == other.network),
        }
    }
}
