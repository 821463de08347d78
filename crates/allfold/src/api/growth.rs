//! Taking newcomers into a running group, and being one.

use std::time::Duration;

use allfold_proto::membership::{MemberId, PeerInfo};
use allfold_proto::shm::tuning::{MAX_HOST_RANKS, MAX_RANKS};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::op::Op;
use super::split::Split;
use super::survival::Standing;
use super::{Group, launcher};
use crate::control::Endpoint;
use crate::control::bootstrap::{
    BootstrapDeadline, Invitation, JoinListener, Joiner, Outline, Rendezvous,
};
use crate::control::forming::reform::Reconfiguration;
use crate::control::forming::session::Growth;
use crate::error::{Error, ErrorKind, Result};
use crate::net::Reach;

/// The most that one member may put into an exchange: a full door's applications.
const MOST_BYTES: u64 = 1 << 20;

/// What the job's ranks first found each other by. Newcomers go by the same.
#[derive(Clone)]
pub(super) struct Origin {
    pub job: Option<String>,
    pub store_address: Option<String>,
    pub size: usize,
}

impl Origin {
    fn rendezvous(&self) -> Result<Rendezvous> {
        launcher::rendezvous(self.job.as_deref(), self.store_address.as_deref(), self.size)
    }
}

/// What each member says once it knows who has applied.
#[derive(Serialize, Deserialize)]
struct Readiness {
    /// Or why it cannot connect to the newcomers, or be reached from their hosts.
    info: Result<PeerInfo, String>,
    /// Newcomers on its host that did not answer.
    unmet: Vec<MemberId>,
}

impl Group {
    /// Takes in the processes that wait in [`Builder::join`](super::Builder::join), and returns the
    /// larger group. This one is then of no further use. If none waits it returns `None`, for the
    /// cost of one small all-reduce.
    ///
    /// All ranks call it at the same point, with no calls under way. At most as many join at once
    /// as there are members. Ranks that are lost meanwhile are left out, or fail it with a verdict.
    ///
    /// Members keep their order and newcomers come last, so rank 0 has the state if any rank has.
    /// A newcomer that becomes rank 0 before it has got the state has to give up.
    pub fn grow(&self) -> Result<Option<Self>> {
        self.with_standing("grow", |standing| {
            let (runtime, mut growth) = (&*self.0.runtime, None);
            if !runtime.session.get().is_some_and(|session| session.has_joined()) {
                growth = self.prepare_growth(standing)?;
                if growth.is_none() {
                    return Ok(None);
                }
            }
            let session = self.0.endpoint.convene(runtime, standing.vote, growth);
            self.follow(&session, standing).map(Some)
        })
    }

    /// The outcome is the same on all members that get one.
    fn prepare_growth(&self, standing: &mut Standing) -> Result<Option<Growth>> {
        let group = &*self.0.runtime.group;
        let origin = standing.origin.as_ref().ok_or_else(|| {
            Error::invalid("no process can find a subgroup, or a group of threads, to join it")
        })?;
        if !standing.is_origin_sound {
            match origin.rendezvous() {
                Ok(_) => standing.is_origin_sound = true,
                // A program that was started by itself has no job that another could name.
                Err(_) if self.size() == 1 => return self.barrier().map(|()| None),
                Err(error) => return Err(error),
            }
        }
        let outline = || Outline::of(group.peers.iter().map(|peer| &peer.info));
        if group.local_rank == 0 && standing.join_listener.is_none() && !group.is_over() {
            let open = |rendezvous| {
                JoinListener::open(rendezvous, self.name(), group.context.me.id(), outline())
            };
            let join_listener = origin.rendezvous().and_then(open);
            let abort = |error: &Error| group.abort(&format!("could not open a door: {error}"));
            standing.join_listener = Some(join_listener.inspect_err(abort)?);
        }
        let join_listener = standing.join_listener.as_ref();
        let joiners = join_listener.map(JoinListener::joiners).filter(|infos| !infos.is_empty());
        let Some(lists) = self.exchange(joiners.as_ref())? else { return Ok(None) };
        let mut newcomers = self.shortlist(lists, join_listener);
        if newcomers.is_empty() {
            return Ok(None);
        }
        let outline = outline().and(Outline::of(newcomers.iter().map(|it| &it.1)));

        let endpoint = &self.0.endpoint;
        let mut near: Vec<_> = newcomers.iter().map(|it| &it.1).collect();
        near.retain(|info| !group.context.is_far(info));
        let (met, trouble) = match endpoint.meet(&near, self.size()) {
            Ok(met) => (met, Ok(())),
            Err(error) => (Vec::new(), Err(error)),
        };
        let unmet =
            near.iter().map(|info| info.id).filter(|&id| met.iter().all(|it| it.id() != id));
        let rendezvous = trouble.and_then(|()| origin.rendezvous());
        let info = rendezvous.and_then(|rendezvous| introduce(endpoint, outline, &rendezvous));
        let info = info.map_err(|error| format!("{}: {error}", group.name_of(group.rank)));
        let own = Readiness { info, unmet: unmet.collect() };
        let all = self.exchange(Some(&own))?.unwrap_or_default().into_iter().flatten();
        let (infos, unmet): (Vec<_>, Vec<_>) = all.map(|it| (it.info, it.unmet)).unzip();

        let turn_away = |is_meant: &dyn Fn(&PeerInfo) -> bool, error| {
            let ids: Vec<_> =
                newcomers.iter().filter(|it| is_meant(&it.1)).map(|it| it.1.id).collect();
            join_listener.inspect(|join_listener| join_listener.turn_away(&ids, error));
            ids
        };
        let infos = match infos.into_iter().collect::<Result<Vec<_>, _>>() {
            Ok(infos) if infos.len() == self.size() => infos,
            outcome => {
                let why = outcome.err().unwrap_or_default();
                let error = Error::invalid(format_args!("a member cannot be reached: {why}"));
                turn_away(&|_| true, Some(&error));
                return Ok(None);
            }
        };
        // One that applied while the group had one host has no port, and has to apply again.
        let lacks_port = |info: &PeerInfo| outline.host.is_none() && info.contact.is_none();
        let is_unmet = |info: &PeerInfo| unmet.iter().any(|ids| ids.contains(&info.id));
        let dropped = turn_away(&|info| lacks_port(info) || is_unmet(info), None);
        newcomers.retain(|it| !dropped.contains(&it.1.id));
        Ok((!newcomers.is_empty()).then_some(Growth { infos, newcomers, met }))
    }

    /// The applicants that there is room for, each with the rank at whose door it waits.
    fn shortlist(
        &self,
        lists: Vec<Option<Vec<PeerInfo>>>,
        join_listener: Option<&JoinListener>,
    ) -> Vec<(usize, PeerInfo)> {
        let peers = &self.0.runtime.group.peers;
        let mut chosen = Vec::<(usize, PeerInfo)>::new();
        for (keeper, infos) in lists.into_iter().enumerate() {
            for info in infos.into_iter().flatten() {
                let all = || peers.iter().map(|it| &it.info).chain(chosen.iter().map(|it| &it.1));
                let local_peers = all().filter(|other| other.site.host == info.site.host).count();
                let is_member = all().any(|other| other.id == info.id);
                let is_full = all().count() == MAX_RANKS || local_peers == MAX_HOST_RANKS;
                let refusal = if is_member {
                    "this endpoint is in the group already"
                } else if is_full {
                    "the group is full"
                } else {
                    chosen.push((keeper, info));
                    chosen.truncate(self.size());
                    continue;
                };
                join_listener.inspect(|join_listener| {
                    join_listener.turn_away(&[info.id], Some(&Error::invalid(refusal)))
                });
            }
        }
        chosen
    }

    /// Every rank's value. `None`, after one small all-reduce, if no rank has any.
    fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        own: Option<&T>,
    ) -> Result<Option<Vec<Option<T>>>> {
        let write = |_| postcard::to_stdvec(&own).unwrap_or_default();
        let mut bytes = own.map(write).unwrap_or_default();
        let mut longest = [bytes.len() as u64];
        self.all_reduce(&mut longest, Op::Max)?;
        if longest == [0] {
            return Ok(None);
        }
        // Zeros read as `None`.
        bytes.resize(longest[0].min(MOST_BYTES) as usize, 0);
        let mut all = vec![0u8; bytes.len() * self.size()];
        self.all_gather_into(&bytes, &mut all, Split::Even)?;
        let read = |bytes| postcard::from_bytes(bytes).unwrap_or(None);
        Ok(Some(all.chunks(bytes.len()).map(read).collect()))
    }
}

/// This member's card for a group with this outline.
fn introduce(endpoint: &Endpoint, outline: Outline, rendezvous: &Rendezvous) -> Result<PeerInfo> {
    let info = endpoint.fresh_info();
    let outline = outline.and(Outline::of([&info]));
    let reach = match (outline.network, rendezvous.reach()) {
        _ if outline.host.is_some() => return Ok(info),
        (Some(_), _) => Reach::Loopback,
        (None, Reach::Loopback) => Reach::Unknown,
        (None, reach) => reach,
    };
    Ok(PeerInfo { contact: Some(endpoint.listen(&reach)?), ..info })
}

/// Waits at a door until the group takes this process in. Each try has an endpoint of its own.
pub(super) fn join(
    origin: Origin,
    (name, timeout): (&str, Option<Duration>),
    make_endpoint: impl Fn() -> Result<Endpoint>,
) -> Result<Group> {
    let (rendezvous, mut endpoint) = (origin.rendezvous()?, make_endpoint()?);
    let settings = *endpoint.settings();
    let timeout = timeout.unwrap_or(settings.timeout);
    let mut deadline = BootstrapDeadline::new(name, timeout, settings.warn_after);
    let mut joiner = Joiner::new(&rendezvous, name, endpoint.info(), timeout)?;
    loop {
        let info = |outline| introduce(&endpoint, outline, &rendezvous);
        if let Some(invitation) = joiner.apply(info, settings.heartbeat_timeout, &mut deadline)? {
            let Invitation { epoch, root, infos, former } = invitation;
            let rank = infos.iter().position(|info| info.id == endpoint.info().id);
            let rank =
                rank.ok_or_else(|| Error::invalid("the invitation is for another process"))?;
            let terms = Reconfiguration { name, timeout, former: &former };
            match endpoint.take_up((epoch, root), (rank, infos), terms) {
                Err(error) if error.kind() == ErrorKind::Excluded => {}
                formed => {
                    let group = Group::new(endpoint, formed?);
                    group.inherit(&former, Some(origin), None);
                    let how = "all its members were lost before they could hand over their state";
                    let has_state = group.former_ranks().first().is_some_and(Option::is_some);
                    return has_state
                        .then_some(group)
                        .ok_or_else(|| Error::new(ErrorKind::Dead, how));
                }
            }
        }
        drop(endpoint);
        endpoint = make_endpoint()?;
    }
}
