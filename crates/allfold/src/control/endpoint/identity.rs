//! The card that an endpoint hands out, and the listener whose address goes on it.

use allfold_proto::membership::{Contact, Epoch, MemberId, PeerInfo, Site};
use rustix::rand::{GetRandomFlags, getrandom};

use super::Endpoint;
use crate::error::{Error, OsContext, Result};
use crate::net::{Gate, NetSettings, Reach};
use crate::settings::Settings;
use crate::sys::cpu::allowed_cores;
use crate::sys::interfaces;

/// An endpoint's TCP listener, once it has one.
#[derive(Clone)]
pub(crate) struct Listening {
    contact: Contact,
    is_loopback: bool,
    pub uses_tls: bool,
}

pub(crate) fn make_info(settings: &Settings) -> Result<PeerInfo> {
    let mut id = [0; 8];
    getrandom(&mut id, GetRandomFlags::empty()).trying_to("draw a random id")?;
    let id = MemberId(u64::from_ne_bytes(id));
    Ok(PeerInfo {
        id,
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        pid: std::process::id(),
        job_rank: settings.job_rank,
        ticket: 0,
        site: find_site(settings, id),
        cores: allowed_cores(),
        staging_bytes: settings.staging_bytes,
        cuda_staging_bytes: settings.cuda_staging_bytes,
        slice_bytes: settings.slice_bytes,
        contact: None,
    })
}

/// Host names play no part: two hosts may share one, and two containers on a host may differ.
fn find_site(settings: &Settings, id: MemberId) -> Site {
    let machine = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let network = Epoch::hash_of(&interfaces::network_name()).0 as u64;
    let user = rustix::process::geteuid().as_raw();
    let host = (network, user, settings.host, settings.forces_tcp.then_some(id));
    Site {
        machine: Epoch::hash_of(&machine).0 as u64,
        network,
        host: Epoch::hash_of(&host).0 as u64,
    }
}

impl Endpoint {
    /// Opens the TCP listener unless it is open, and returns how to reach it.
    pub(crate) fn listen(&self, reach: &Reach) -> Result<Contact> {
        let (registry, is_loopback) = (&self.0.registry, matches!(reach, Reach::Loopback));
        let mut listening = self.0.listening.lock();
        match &*listening {
            Some(open) if open.is_loopback && !is_loopback => Err(Error::invalid(
                "this endpoint listens on loopback for an earlier group, so other machines cannot \
                 reach it; form the group that spans machines first",
            )),
            Some(open) => Ok(open.contact.clone()),
            None => {
                let settings = NetSettings::from_env()?;
                let gate = Gate::open(&settings, reach)?;
                let (contact, uses_tls) = (gate.contact(), settings.uses_tls());
                *listening = Some(Listening { contact: contact.clone(), is_loopback, uses_tls });
                registry.table.lock().gate = Some(gate);
                registry.context.watch_notifier.ring();
                Ok(contact)
            }
        }
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.0.listening.lock().as_ref().is_some_and(|listening| listening.uses_tls)
    }
}
