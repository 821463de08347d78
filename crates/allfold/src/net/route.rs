//! Whether this host's own network link is why a listener cannot be reached.

use std::io::ErrorKind::NetworkUnreachable;
use std::net::SocketAddr;

use allfold_proto::membership::Contact;

use crate::sys::{interfaces, tcp};

/// True only if, for each of the listener's addresses, this host has no route or the interface
/// that the route takes has no carrier. It sends nothing.
pub(crate) fn is_own_link_down(to: &Contact) -> bool {
    let own = interfaces::addresses().unwrap_or_default();
    let is_down = |address: SocketAddr| match tcp::source_toward(address) {
        Ok(source) => own.iter().any(|own| own.ip == source && !own.has_carrier),
        Err(cause) => cause.kind() == NetworkUnreachable,
    };
    to.addresses().next().is_some() && to.addresses().all(is_down)
}
