//! Taking newcomers into a running group, and being one.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::survival::Standing;
use super::{Group, launcher};
use crate::engine::{Endpoint, Growth, Succession};
use crate::error::{Error, ErrorKind, Result};
use crate::member::{Card, MemberId};
use crate::net::Reach;
use crate::plan::Split;
use crate::plan::tuning::{MAX_HOST_RANKS, MAX_RANKS};
use crate::reduce::Op;
use crate::store::{Applicant, Door, Invitation, Meeting, Outline, Vigil};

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
    fn meeting(&self) -> Result<Meeting> {
        launcher::meeting(self.job.as_deref(), self.store_address.as_deref(), self.size)
    }
}

/// What each member says once it knows who has applied.
#[derive(Serialize, Deserialize)]
struct Readiness {
    /// Or why it cannot connect to the newcomers, or be reached from their hosts.
    card: Result<Card, String>,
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
            let (engine, mut growth) = (&*self.0.engine, None);
            if !engine.session.get().is_some_and(|session| session.has_joined()) {
                growth = self.prepare_growth(standing)?;
                if growth.is_none() {
                    return Ok(None);
                }
            }
            let session = self.0.endpoint.convene(engine, standing.vote, growth);
            self.follow(&session, standing).map(Some)
        })
    }

    /// The outcome is the same on all members that get one.
    fn prepare_growth(&self, standing: &mut Standing) -> Result<Option<Growth>> {
        let team = &*self.0.engine.team;
        let origin = standing.origin.as_ref().ok_or_else(|| {
            Error::invalid("no process can find a subgroup, or a group of threads, to join it")
        })?;
        if !standing.is_origin_sound {
            match origin.meeting() {
                Ok(_) => standing.is_origin_sound = true,
                // A program that was started by itself has no job that another could name.
                Err(_) if self.size() == 1 => return self.barrier().map(|()| None),
                Err(error) => return Err(error),
            }
        }
        let outline = || Outline::of(team.peers.iter().map(|peer| &peer.card));
        if team.seat == 0 && standing.door.is_none() && !team.is_over() {
            let open = |meeting| Door::open(meeting, self.name(), team.home.me.id(), outline());
            let door = origin.meeting().and_then(open);
            let abort = |error: &Error| team.abort(&format!("could not open a door: {error}"));
            standing.door = Some(door.inspect_err(abort)?);
        }
        let door = standing.door.as_ref();
        let applicants = door.map(Door::applicants).filter(|cards| !cards.is_empty());
        let Some(lists) = self.exchange(applicants.as_ref())? else { return Ok(None) };
        let mut newcomers = self.shortlist(lists, door);
        if newcomers.is_empty() {
            return Ok(None);
        }
        let outline = outline().and(Outline::of(newcomers.iter().map(|it| &it.1)));

        let endpoint = &self.0.endpoint;
        let mut near: Vec<_> = newcomers.iter().map(|it| &it.1).collect();
        near.retain(|card| !team.home.is_far(card));
        let (met, trouble) = match endpoint.meet(&near, self.size()) {
            Ok(met) => (met, Ok(())),
            Err(error) => (Vec::new(), Err(error)),
        };
        let unmet =
            near.iter().map(|card| card.id).filter(|&id| met.iter().all(|it| it.id() != id));
        let meeting = trouble.and_then(|()| origin.meeting());
        let card = meeting.and_then(|meeting| introduce(endpoint, outline, &meeting));
        let card = card.map_err(|error| format!("{}: {error}", team.name_of(team.rank)));
        let own = Readiness { card, unmet: unmet.collect() };
        let all = self.exchange(Some(&own))?.unwrap_or_default().into_iter().flatten();
        let (cards, unmet): (Vec<_>, Vec<_>) = all.map(|it| (it.card, it.unmet)).unzip();

        let turn_away = |is_meant: &dyn Fn(&Card) -> bool, error| {
            let ids: Vec<_> =
                newcomers.iter().filter(|it| is_meant(&it.1)).map(|it| it.1.id).collect();
            door.inspect(|door| door.turn_away(&ids, error));
            ids
        };
        let cards = match cards.into_iter().collect::<Result<Vec<_>, _>>() {
            Ok(cards) if cards.len() == self.size() => cards,
            outcome => {
                let why = outcome.err().unwrap_or_default();
                let error = Error::invalid(format_args!("a member cannot be reached: {why}"));
                turn_away(&|_| true, Some(&error));
                return Ok(None);
            }
        };
        // One that applied while the group had one host has no port, and has to apply again.
        let lacks_port = |card: &Card| outline.host.is_none() && card.contact.is_none();
        let is_unmet = |card: &Card| unmet.iter().any(|ids| ids.contains(&card.id));
        let dropped = turn_away(&|card| lacks_port(card) || is_unmet(card), None);
        newcomers.retain(|it| !dropped.contains(&it.1.id));
        Ok((!newcomers.is_empty()).then_some(Growth { cards, newcomers, met }))
    }

    /// The applicants that there is room for, each with the rank at whose door it waits.
    fn shortlist(&self, lists: Vec<Option<Vec<Card>>>, door: Option<&Door>) -> Vec<(usize, Card)> {
        let peers = &self.0.engine.team.peers;
        let mut chosen = Vec::<(usize, Card)>::new();
        for (keeper, cards) in lists.into_iter().enumerate() {
            for card in cards.into_iter().flatten() {
                let all = || peers.iter().map(|it| &it.card).chain(chosen.iter().map(|it| &it.1));
                let mates = all().filter(|other| other.site.host == card.site.host).count();
                let is_member = all().any(|other| other.id == card.id);
                let is_full = all().count() == MAX_RANKS || mates == MAX_HOST_RANKS;
                let refusal = if is_member {
                    "this endpoint is in the group already"
                } else if is_full {
                    "the group is full"
                } else {
                    chosen.push((keeper, card));
                    chosen.truncate(self.size());
                    continue;
                };
                door.inspect(|door| door.turn_away(&[card.id], Some(&Error::invalid(refusal))));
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
fn introduce(endpoint: &Endpoint, outline: Outline, meeting: &Meeting) -> Result<Card> {
    let card = endpoint.fresh_card();
    let outline = outline.and(Outline::of([&card]));
    let reach = match (outline.network, meeting.reach()) {
        _ if outline.host.is_some() => return Ok(card),
        (Some(_), _) => Reach::Loopback,
        (None, Reach::Loopback) => Reach::Unknown,
        (None, reach) => reach,
    };
    Ok(Card { contact: Some(endpoint.listen(&reach)?), ..card })
}

/// Waits at a door until the group takes this process in. Each try has an endpoint of its own.
pub(super) fn join(
    origin: Origin,
    (name, timeout): (&str, Option<Duration>),
    make_endpoint: impl Fn() -> Result<Endpoint>,
) -> Result<Group> {
    let (meeting, mut endpoint) = (origin.meeting()?, make_endpoint()?);
    let settings = *endpoint.settings();
    let timeout = timeout.unwrap_or(settings.timeout);
    let mut vigil = Vigil::new(name, timeout, settings.warn_after);
    let mut applicant = Applicant::new(&meeting, name, endpoint.card(), timeout)?;
    loop {
        let card = |outline| introduce(&endpoint, outline, &meeting);
        if let Some(invitation) = applicant.apply(card, settings.heartbeat_timeout, &mut vigil)? {
            let Invitation { epoch, root, cards, former } = invitation;
            let rank = cards.iter().position(|card| card.id == endpoint.card().id);
            let rank =
                rank.ok_or_else(|| Error::invalid("the invitation is for another process"))?;
            let terms = Succession { name, timeout, former: &former };
            match endpoint.take_up((epoch, root), (rank, cards), terms) {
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
