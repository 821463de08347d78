//! The messages of joining a running group: a joiner's application, and the group's invitation.

use allfold_proto::membership::{Epoch, MemberId, PeerInfo};
use serde::{Deserialize, Serialize};

use super::connection::BootstrapMessage;
use super::entry::MAX_ENTRY_BYTES;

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

pub(super) fn write_application(info: &PeerInfo) -> Vec<u8> {
    BootstrapMessage::Entry(&postcard::to_stdvec(info).unwrap_or_default()).write()
}

pub(super) fn read_application(message: &[u8]) -> Option<PeerInfo> {
    match postcard::from_bytes(message).ok()? {
        BootstrapMessage::Entry(bytes) if bytes.len() <= MAX_ENTRY_BYTES => {
            postcard::from_bytes(bytes).ok()
        }
        _ => None,
    }
}
