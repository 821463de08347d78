//! What a newcomer and a door tell each other.

use allfold_proto::membership::{Epoch, MemberId, PeerInfo};
use serde::{Deserialize, Serialize};

use super::connection::Word;
use super::entry::MAX_ENTRY_BYTES;

/// Where a group's members are. It tells a newcomer whether it needs a port, and on what.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Outline {
    /// The host that all are on, if they are on one.
    pub host: Option<u64>,
    /// Likewise for the network namespace.
    pub network: Option<u64>,
}

impl Outline {
    pub fn of<'a>(infos: impl IntoIterator<Item = &'a PeerInfo>) -> Self {
        let own =
            |info: &PeerInfo| Self { host: Some(info.site.host), network: Some(info.site.network) };
        let whole = infos.into_iter().map(own).reduce(Self::and);
        whole.unwrap_or(Self { host: None, network: None })
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            host: self.host.filter(|_| self.host == other.host),
            network: self.network.filter(|_| self.network == other.network),
        }
    }
}

/// The epoch that a newcomer is to form with the members.
#[derive(Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub epoch: Epoch,
    /// The first epoch in its chain.
    pub root: Epoch,
    pub infos: Vec<PeerInfo>,
    /// The members before it grew, by rank.
    pub former: Vec<MemberId>,
}

pub(super) fn write_application(info: &PeerInfo) -> Vec<u8> {
    Word::Entry(&postcard::to_stdvec(info).unwrap_or_default()).write()
}

pub(super) fn read_application(message: &[u8]) -> Option<PeerInfo> {
    match postcard::from_bytes(message).ok()? {
        Word::Entry(bytes) if bytes.len() <= MAX_ENTRY_BYTES => postcard::from_bytes(bytes).ok(),
        _ => None,
    }
}
