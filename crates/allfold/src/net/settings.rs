//! The `ALLFOLD_*` variables that concern TCP.

use std::convert::Infallible;
use std::fmt;
use std::ops::RangeInclusive;

use super::greeting::Secret;
use super::tls;
use crate::error::Result;
use crate::settings::{parse_switch, variable};

#[derive(Clone, Debug, Default)]
pub(crate) struct NetSettings {
    pub(super) secret: Option<Secret>,
    /// In order of preference. Empty if the route to the store decides.
    pub(super) interfaces: Vec<String>,
    pub(super) ports: Option<RangeInclusive<u16>>,
    pub(super) uses_tls: bool,
    pub(super) congestion_control: Option<String>,
}

impl NetSettings {
    pub fn from_env() -> Result<Self> {
        // Accept every value, because an error message would reveal the secret.
        let secret = |text: &str| Ok::<_, Infallible>(Secret::new(text.as_bytes()));
        Ok(Self {
            secret: variable("ALLFOLD_SECRET", secret)?,
            interfaces: interfaces_from_env()?.unwrap_or_default(),
            ports: variable("ALLFOLD_PORTS", parse_ports)?,
            uses_tls: variable("ALLFOLD_TLS", parse_tls)?.unwrap_or(false),
            congestion_control: variable("ALLFOLD_CONGESTION", str::parse)?,
        })
    }

    pub fn uses_tls(&self) -> bool {
        self.uses_tls
    }

    /// The last port of `ALLFOLD_PORTS`, which peer listeners take only when the others are in use.
    pub fn spare_port(&self) -> Option<u16> {
        self.ports.as_ref().map(|ports| *ports.end())
    }

    pub fn has_secret(&self) -> bool {
        self.secret.is_some()
    }
}

impl fmt::Display for NetSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.ports {
            Some(ports) => write!(f, "a port from {} to {}", ports.start(), ports.end())?,
            None => f.write_str("any free port")?,
        }
        let secret =
            if self.has_secret() { "ALLFOLD_SECRET" } else { "public keys from the store" };
        write!(f, ", {secret}, {}", if self.uses_tls() { "TLS" } else { "no TLS" })
    }
}

/// If allfold replaces Gloo and `ALLFOLD_IFNAME` is not set, it uses Gloo's interfaces.
fn interfaces_from_env() -> Result<Option<Vec<String>>> {
    match variable("ALLFOLD_IFNAME", parse_names)? {
        None if variable("ALLFOLD_REPLACE_GLOO", parse_switch)? == Some(true) => {
            variable("GLOO_SOCKET_IFNAME", parse_names)
        }
        named => Ok(named),
    }
}

fn parse_tls(text: &str) -> Result<bool, &'static str> {
    let is_on = parse_switch(text)?;
    if is_on {
        tls::check_available()?;
    }
    Ok(is_on)
}

fn parse_names(text: &str) -> Result<Vec<String>, &'static str> {
    let names: Vec<_> = text.split(',').map(|name| name.trim().to_owned()).collect();
    if names.iter().any(|name| name.is_empty() || name.contains(char::is_whitespace)) {
        return Err("expected the names of interfaces, such as eth0 or ib0,eth0");
    }
    Ok(names)
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(first..=last),
        _ => Err("expected a range of ports, such as 29600-29700"),
    }
}
