//! Chooses the addresses that a listener binds and gives to its peers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use allfold_proto::membership::contact::MAX_ADDRESSES;

use super::settings::NetSettings;
use crate::error::{Error, OsContext, Result};
use crate::sys::interfaces;
use crate::sys::interfaces::Address;
use crate::sys::tcp::source_toward;

/// Where the peers are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// On this machine, in this network namespace.
    Loopback,
    /// On the network that leads to the store. The string is the store's host.
    Toward(String),
    Unknown,
}

pub(crate) struct Choice {
    /// In order of preference, and never empty. A loopback address is only ever listed alone.
    pub addresses: Vec<Address>,
    pub reason: String,
}

/// Looks up a host's addresses, which may block.
pub(crate) fn resolve(host: &str) -> io::Result<Vec<IpAddr>> {
    let host = host.trim_start_matches('[').trim_end_matches(']');
    let mut ips = Vec::new();
    for ip in (host, 0).to_socket_addrs()?.map(|address| address.ip().to_canonical()) {
        if !ips.contains(&ip) {
            ips.push(ip);
        }
    }
    Ok(ips)
}

/// The address that this host sends from to reach `ip`, if it has a route there.
fn source(ip: IpAddr) -> Option<IpAddr> {
    // Any port but 0 will do.
    source_toward(SocketAddr::new(ip, 9)).ok()
}

pub(crate) fn is_this_host(ip: IpAddr) -> bool {
    is_own(ip, &interfaces::addresses().unwrap_or_default())
}

/// Leaves out the addresses that this host has.
pub(super) fn retain_foreign(ips: &mut Vec<IpAddr>) -> io::Result<()> {
    let listed = interfaces::addresses()?;
    ips.retain(|&ip| !is_own(ip, &listed));
    Ok(())
}

fn is_own(ip: IpAddr, listed: &[Address]) -> bool {
    // Only the list has an interface's second address, and only routing one that is down.
    let is_listed = listed.iter().any(|own| own.ip == ip);
    is_listed || ip.is_loopback() || ip.is_unspecified() || source(ip) == Some(ip)
}

pub(crate) fn choose(settings: &NetSettings, reach: &Reach) -> Result<Choice> {
    let mut choice = candidates(settings, reach)?;
    choice.addresses.truncate(MAX_ADDRESSES);
    Ok(choice)
}

/// Where to listen for peers that are told only the name `host`. They may resolve it to another
/// address than this host does, so this adds those that a rank would listen on.
pub(crate) fn store_addresses(settings: &NetSettings, host: &str) -> Result<Vec<IpAddr>> {
    let mut ips = resolve(host).unwrap_or_default();
    if let Some(&all) = ips.iter().find(|ip| ip.is_unspecified()) {
        return Ok(vec![all]);
    }
    ips.retain(|&ip| is_this_host(ip));
    for address in candidates(settings, &Reach::Toward(host.to_owned()))?.addresses {
        if !ips.contains(&address.ip) {
            ips.push(address.ip);
        }
    }
    Ok(ips)
}

fn candidates(settings: &NetSettings, reach: &Reach) -> Result<Choice> {
    let all = || -> Result<Vec<Address>> {
        let mut all = interfaces::addresses().trying_to("list the network interfaces")?;
        // These mean nothing without the number of an interface on the peer's side.
        all.retain(|own| !matches!(own.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
        Ok(all)
    };
    let is_named = !settings.interfaces.is_empty();
    let named = if is_named { named(&all()?, &settings.interfaces)? } else { Vec::new() };
    let (mut addresses, reason) = match reach {
        Reach::Loopback => (Vec::new(), "all ranks are on this machine".to_owned()),
        _ if is_named => (named, "ALLFOLD_IFNAME says so".to_owned()),
        Reach::Toward(host) => match toward(&all()?, host) {
            Ok(addresses) => (addresses, format!("it has the route to the store on {host}")),
            Err(why) => (guess(all()?), format!("peers try each, since {why}")),
        },
        Reach::Unknown => (guess(all()?), "peers try each, since no store's host is known".into()),
    };
    // On another host, a loopback address would lead to that host itself.
    addresses.retain(|address| !address.ip.is_loopback());
    // Two interfaces may have one address, which can be bound only once.
    let mut seen = std::collections::HashSet::new();
    addresses.retain(|address| seen.insert(address.ip));
    if addresses.is_empty() {
        let (v4, v6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
        let ip = if source(v4).is_none() && source(v6).is_some() { v6 } else { v4 };
        addresses.push(Address { interface: "lo".to_owned(), ip, has_carrier: true });
    }
    Ok(Choice { addresses, reason })
}

/// Reorders addresses so that the first of each family on each interface comes before the rest.
fn spread_over_interfaces(addresses: Vec<Address>) -> Vec<Address> {
    let (mut firsts, mut rest) = (Vec::<Address>::new(), Vec::new());
    for address in addresses {
        let is_alike = |other: &Address| {
            other.interface == address.interface && other.ip.is_ipv4() == address.ip.is_ipv4()
        };
        if firsts.iter().any(is_alike) { rest.push(address) } else { firsts.push(address) }
    }
    firsts.extend(rest);
    firsts
}

fn named(all: &[Address], names: &[String]) -> Result<Vec<Address>> {
    let of = |name| all.iter().filter(move |address| &address.interface == name).cloned();
    let found: Vec<_> = names.iter().flat_map(of).collect();
    if found.is_empty() {
        let mut known: Vec<_> = all.iter().map(|address| address.interface.as_str()).collect();
        known.sort_unstable();
        known.dedup();
        return Err(Error::invalid(format_args!(
            "ALLFOLD_IFNAME={:?} names no interface that is up and has an address; this host has: {}",
            names.join(","),
            known.join(", ")
        )));
    }
    Ok(spread_over_interfaces(found))
}

fn toward(all: &[Address], host: &str) -> Result<Vec<Address>, String> {
    let ips = resolve(host).map_err(|cause| format!("{host} has no address: {cause}"))?;
    let sources: Vec<_> = ips.into_iter().filter_map(source).collect();
    // The store's own host often knows its name as loopback, which says nothing about the others.
    let is_real_source = |own: &&Address| !own.ip.is_loopback() && sources.contains(&own.ip);
    let Some(first) = all.iter().find(is_real_source) else {
        return Err(match sources.iter().any(IpAddr::is_loopback) {
            true => format!("the store's host, {host}, is loopback here"),
            false => format!("none has a route to {host}"),
        });
    };
    let beside = all.iter().filter(|own| own.interface == first.interface && own.ip != first.ip);
    Ok(spread_over_interfaces([first].into_iter().chain(beside).cloned().collect()))
}

fn guess(mut all: Vec<Address>) -> Vec<Address> {
    let defaults = interfaces::with_default_route();
    all.sort_by_key(|own| (!defaults.contains(&own.interface), !own.has_carrier));
    spread_over_interfaces(all)
}
