//! Why a dial has failed, as far as that decides what to do next.

use std::io;

use rustix::io::Errno;

use super::greeting::Refusal;
use super::handshake::Setback;

/// A dial to several addresses has failed in the last of these ways that any of them has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DialFailure {
    /// The listener is gone or does not accept this caller, so there is no use in dialling again.
    Refused,
    /// There was no route, or no answer.
    Network,
    /// This process or its host has run out of descriptors or memory.
    Local,
}

impl DialFailure {
    pub(super) fn of(setback: &Setback) -> Self {
        let cause = match setback {
            Setback::Refused(Refusal::Busy) => return Self::Network,
            Setback::Refused(_) => return Self::Refused,
            Setback::Io(cause) => cause,
        };
        match Errno::from_io_error(cause) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => Self::Local,
            // No retry helps with an address of a family that this host lacks.
            Some(Errno::AFNOSUPPORT) => Self::Refused,
            _ if cause.kind() == io::ErrorKind::ConnectionRefused => Self::Refused,
            _ => Self::Network,
        }
    }
}
