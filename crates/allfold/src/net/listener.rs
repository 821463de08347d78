//! Listens on one TCP port at several addresses, with a socket for each.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;

use super::settings::NetSettings;
use crate::error;
use crate::error::{Error, OsContext, Result};
use crate::sys::tcp::{TcpListener, TcpStream};

/// Linux picks a port that is free on the first address, but it may be taken on another. This many
/// picks are tried.
const MOST_PICKS: usize = 64;

/// It has at least one socket.
pub(super) struct PortListener(Vec<TcpListener>);

impl PortListener {
    /// Leaves out the addresses that cannot be bound yet, such as an IPv6 address that Linux is
    /// still checking for duplicates, and those of a family that the kernel lacks. Returns `None`
    /// if the port is taken on any other.
    pub fn bind(ips: &[IpAddr], mut port: u16) -> io::Result<Option<Self>> {
        let mut sockets = Vec::new();
        for &ip in ips {
            match TcpListener::bind(SocketAddr::new(ip, port)) {
                Ok(socket) => {
                    port = socket.address().port();
                    sockets.push(socket);
                }
                Err(cause) if cause.kind() == ErrorKind::AddrInUse => return Ok(None),
                Err(cause) if cause.kind() == ErrorKind::AddrNotAvailable => {}
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::AFNOSUPPORT) => {}
                Err(cause) => return Err(cause),
            }
        }
        if sockets.is_empty() {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        Ok(Some(Self(sockets)))
    }

    /// Binds a free port of `ALLFOLD_PORTS`, or any free port if that is not set.
    pub fn bind_free_port(ips: &[IpAddr], settings: &NetSettings) -> Result<Self> {
        let (ports, range) = match &settings.ports {
            Some(ports) => {
                let range = format!("ALLFOLD_PORTS={}-{}", ports.start(), ports.end());
                (ports.clone().collect(), range)
            }
            None => (vec![0; MOST_PICKS], "this host".to_owned()),
        };
        for port in ports {
            let bound = Self::bind(ips, port);
            if let Some(listener) =
                bound.trying_to(format_args!("listen at {ips:?} on a port of {range}"))?
            {
                return Ok(listener);
            }
        }
        let message = format!("every port of {range} is taken; each rank on a host needs one");
        Err(Error::new(error::ErrorKind::System, message))
    }

    pub fn sockets(&self) -> &[TcpListener] {
        &self.0
    }

    pub fn ips(&self) -> Vec<IpAddr> {
        self.0.iter().map(|socket| socket.address().ip()).collect()
    }

    pub fn port(&self) -> u16 {
        self.0[0].address().port()
    }

    /// The sockets take turns, so that a flood at one address does not shut out the others.
    pub fn accept(&mut self) -> io::Result<Option<TcpStream>> {
        for _ in 0..self.0.len() {
            self.0.rotate_left(1);
            if let Some(stream) = self.0[0].accept()? {
                return Ok(Some(stream));
            }
        }
        Ok(None)
    }
}
