//! What a running group tells a joiner: where its members are, and later that it is invited.

use allfold_proto::membership::{Epoch, MemberId, PeerInfo};
use serde::{Deserialize, Serialize};

/// The epoch that a joiner is to form with the members.
#[derive(Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub epoch: Epoch,
    /// The epoch that was formed from scratch, and from which this one descends.
    pub root: Epoch,
    pub members: Vec<PeerInfo>,
    /// The group's members before it grew, by rank.
    pub former: Vec<MemberId>,
}

/// Whether a group's members share a host or a network. It tells a joiner whether it needs a TCP
/// port, and on which interface.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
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
        members.into_iter().map(own).reduce(Self::and).unwrap_or_default()
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            host: self.host.filter(|_| self.host == other.host),
            network: self.network.filter(|_| self.network == other.network),
        }
    }
}
