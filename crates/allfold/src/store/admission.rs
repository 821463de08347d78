//! What a newcomer and a door tell each other.

use serde::{Deserialize, Serialize};

use super::channel::Word;
use super::entry::MAX_ENTRY_BYTES;
use crate::member::{Card, Epoch, MemberId};

/// Where a group's members are. It tells a newcomer whether it needs a port, and on what.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Outline {
    /// The host that all are on, if they are on one.
    pub host: Option<u64>,
    /// Likewise for the network namespace.
    pub network: Option<u64>,
}

impl Outline {
    pub fn of<'a>(cards: impl IntoIterator<Item = &'a Card>) -> Self {
        let own =
            |card: &Card| Self { host: Some(card.site.host), network: Some(card.site.network) };
        let whole = cards.into_iter().map(own).reduce(Self::and);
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
    pub cards: Vec<Card>,
    /// The members before it grew, by rank.
    pub former: Vec<MemberId>,
}

pub(super) fn write_application(card: &Card) -> Vec<u8> {
    Word::Entry(&postcard::to_stdvec(card).unwrap_or_default()).write()
}

pub(super) fn read_application(message: &[u8]) -> Option<Card> {
    match postcard::from_bytes(message).ok()? {
        Word::Entry(bytes) if bytes.len() <= MAX_ENTRY_BYTES => postcard::from_bytes(bytes).ok(),
        _ => None,
    }
}
