//! The network interfaces that this thread sees.

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;

/// One address of an interface that is up.
#[derive(Clone, Debug)]
pub(crate) struct Address {
    pub interface: String,
    pub ip: IpAddr,
    /// False without a cable, and for a bridge that nothing is attached to.
    pub has_carrier: bool,
}

pub(crate) fn addresses() -> io::Result<Vec<Address>> {
    let mut list = std::ptr::null_mut();
    // SAFETY: it writes one pointer.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut found = Vec::new();
    let mut next = list;
    // SAFETY: each link is null or points at an entry, which lives until `freeifaddrs`.
    while let Some(entry) = unsafe { next.as_ref() } {
        next = entry.ifa_next;
        let has = |flag: libc::c_int| entry.ifa_flags & flag as libc::c_uint != 0;
        if entry.ifa_addr.is_null() || !has(libc::IFF_UP) {
            continue;
        }
        // SAFETY: the address is not null, and has the type that its family says.
        let ip = unsafe {
            match libc::c_int::from((*entry.ifa_addr).sa_family) {
                libc::AF_INET => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                    IpAddr::from(address.sin_addr.s_addr.to_ne_bytes())
                }
                libc::AF_INET6 => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                    IpAddr::from(address.sin6_addr.s6_addr)
                }
                _ => continue,
            }
        };
        // SAFETY: every entry has a name that ends in a zero.
        let interface = unsafe { CStr::from_ptr(entry.ifa_name) }.to_string_lossy().into_owned();
        found.push(Address { interface, ip, has_carrier: has(libc::IFF_RUNNING) });
    }
    // SAFETY: the list came from `getifaddrs`, and nothing points into it any more.
    unsafe { libc::freeifaddrs(list) };
    Ok(found)
}

/// The interfaces that have a default route. Empty without `/proc`.
pub(crate) fn with_default_route() -> Vec<String> {
    let mut names = Vec::new();
    for (table, mask_column, name_column) in [("route", 7, 0), ("ipv6_route", 1, 9)] {
        let text = std::fs::read_to_string(format!("/proc/thread-self/net/{table}"));
        for line in text.unwrap_or_default().lines() {
            let columns: Vec<_> = line.split_whitespace().collect();
            if let (Some(mask), Some(&name)) = (columns.get(mask_column), columns.get(name_column))
                && mask.bytes().all(|digit| digit == b'0')
                && name != "lo"
            {
                names.push(name.to_owned());
            }
        }
    }
    names
}

/// A name for this thread's network namespace. Two threads get the same name exactly if they share
/// a loopback interface. `None` without `/proc`.
pub(crate) fn network_name() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = std::fs::read_link("/proc/thread-self/ns/net").ok()?;
    // Machines that were restored from one snapshot differ only in their addresses. Use just the
    // first, because later ones may come and go while a job starts.
    let ip = addresses().ok()?.iter().map(|address| address.ip).find(|ip| !ip.is_loopback());
    Some(format!("{} {} {ip:?}", boot.trim(), namespace.display()))
}
