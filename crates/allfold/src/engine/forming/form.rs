//! Forming a group among members whose cards are known: connect, then swap mailboxes.
//!
//! A member does that with its *partners*: the members on its host, and its neighbours on others.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::session::Session;
use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::directory::Directory;
use crate::engine::group::Engine;
use crate::engine::team::spread::Spread;
use crate::engine::team::{Fate, Team};
use crate::error::{Error, ErrorKind, OsContext, Result};
use crate::limits;
use crate::link::{Channel, Mailbox, Message, Notice, Outbox, Peer, Waker};
use crate::member::{Board, Card, Cause, Epoch, Fact, GroupRequest, MemberId, Verdict, Will};
use crate::plan::hosts::{HostMap, Terms};
use crate::plan::tuning::MAX_HOST_RANKS;
use crate::store::{STRAGGLER_GRACE, Vigil};
use crate::sync::AtomicU64;
use crate::sys::cpu::Cores;
use crate::sys::socket::{Socket, is_in_flight_limit_reached};

/// The later rank of a pair dials. After this long the earlier one does too, which tells it
/// whether the other is still there. A host with many ranks waits this long for every four, since
/// they take longer to connect, and dialling back doubles the work.
const DIAL_BACK: Duration = Duration::from_millis(50);

/// For each other member on this host: up to two sockets, its doorbell and its exit notifier.
const DESCRIPTORS_PER_PEER: usize = 4;

/// What all members of a new group agree on, and this member's rank in it.
pub(crate) struct Charter<'a> {
    pub epoch: Epoch,
    pub request: GroupRequest,
    pub name: &'a str,
    pub cards: &'a [Card],
    pub rank: usize,
    pub timeout: Duration,
    /// For a subgroup: the parent, and the members' ranks in it.
    pub parent: Option<(&'a Team, &'a [usize])>,
    /// For a group that a council has decided on. Should it not form, its own council goes on.
    pub session: Option<&'a Arc<Session>>,
}

impl Charter<'_> {
    fn error(&self, verdict: &Verdict) -> Error {
        let ranks = verdict.ranks(self.cards.iter().map(|card| card.id));
        let culprits = verdict.culprits.iter().map(|id| id.0).collect();
        Error::with_culprits(verdict.kind, ranks, culprits, &verdict.reason)
    }

    /// Those whom the error blames, in this group or outside it. Nobody, unless it is a verdict.
    pub(super) fn culprits(&self, error: &Error) -> Vec<MemberId> {
        match error.culprits() {
            _ if !error.kind().is_verdict() => Vec::new(),
            [] => error.ranks().iter().map(|&rank| self.cards[rank].id).collect(),
            ids => ids.iter().copied().map(MemberId).collect(),
        }
    }

    /// Fails once some member has said that it could not form the group.
    fn check_reports(&self, directory: &Directory) -> Result<()> {
        let failure = directory.forming.failure(self.epoch).filter(|_| self.session.is_none());
        failure.map_or(Ok(()), |verdict| Err(self.error(verdict)))
    }

    /// Fails once some member has given the group up.
    fn check_session(&self) -> Result<()> {
        match self.session.filter(|session| session.is_summoned()).map(|session| session.cause()) {
            None => Ok(()),
            Some(Some((_, verdict))) => Err(self.error(verdict)),
            Some(None) => Err(Error::new(ErrorKind::Aborted, "a member has left")),
        }
    }
}

/// What to add when members on this host are missing, whose memory comes with descriptors.
fn in_flight_hint() -> String {
    let hint = "; this user's processes have sent more descriptors than `ulimit -n` allows to be \
                unread, so raise that, or end those that are frozen";
    if is_in_flight_limit_reached() { hint.to_owned() } else { String::new() }
}

fn blame_silence(peer: &Peer, rank: usize) -> Verdict {
    let (card, silence) = (&peer.card, peer.silence());
    let is_connecting = matches!(*peer.outbox.lock(), Outbox::Connecting(_));
    let Some(contact) = card.contact.as_ref().filter(|_| is_connecting) else {
        return Verdict::silent(card, rank, silence);
    };
    let what = format!(
        "could not be reached at {contact} within {silence:.1?}; behind a firewall or on another \
         network, set ALLFOLD_PORTS or ALLFOLD_IFNAME"
    );
    Verdict::on_rank(ErrorKind::Unreachable, card, rank, &what)
}

impl Endpoint {
    pub(crate) fn form(&self, charter: &Charter<'_>, vigil: &mut Vigil<'_>) -> Result<Arc<Engine>> {
        self.try_form(charter, vigil).inspect_err(|error| {
            self.await_lines(charter, error);
            self.pass_on(charter, error);
            // Ranks on other hosts may have formed it, and send to it. A session does this itself.
            if charter.session.is_none() {
                self.0.hub.home.antenna.retire(charter.epoch);
            }
        })
    }

    /// Makes sure that the others blame the ranks at fault, and not this one for leaving.
    fn pass_on(&self, charter: &Charter<'_>, error: &Error) {
        let culprits = charter.culprits(error);
        if culprits.is_empty() || charter.session.is_some() {
            return;
        }
        // The members of a subgroup are connected already.
        if charter.parent.is_none() {
            std::thread::sleep(STRAGGLER_GRACE);
        }
        let verdict = Verdict::against(error.kind(), culprits, error.to_string());
        self.0.hub.home.announce_cause(Some(Cause { group: charter.name.to_owned(), verdict }));
    }

    fn try_form(&self, charter: &Charter<'_>, vigil: &mut Vigil<'_>) -> Result<Arc<Engine>> {
        let map = HostMap::new(charter.cards.iter().map(|card| card.site.host));
        if map.widest() > MAX_HOST_RANKS {
            let ranks = map.widest();
            return Err(Error::invalid(format_args!(
                "a host has at most {MAX_HOST_RANKS} ranks of a group, not {ranks}"
            )));
        }
        limits::make_room_for_descriptors(DESCRIPTORS_PER_PEER * map.mates_of(charter.rank).len());
        let announce = |error: &Error| self.announce_failure(charter, error);
        let peers = self.connect(charter, vigil).inspect_err(announce)?;
        let partners = self.find_partners(charter, &map, &peers);
        let (seats, spans_hosts) = (map.mates_of(charter.rank).len(), map.hosts() > 1);
        let (mailbox, fd) = Mailbox::create(seats, spans_hosts)
            .trying_to("create shared memory")
            .inspect_err(announce)?;
        let is_crowded = self.is_crowded();
        let (epoch, request) = (charter.epoch, charter.request.clone());
        let offer = Message::Offer { epoch, request, seats, spans_hosts, is_crowded };
        let fd = Arc::new(fd);
        partners.iter().for_each(|&rank| peers[rank].send(&offer, Some(fd.clone())));
        drop(fd);

        let formed = self
            .await_offers(charter, &peers, &partners, vigil)
            .and_then(|()| self.register(charter, &peers, map, mailbox, is_crowded));
        if let Err(error) = &formed {
            // The others have our offer, so they may form the group and wait for us in it.
            let failed = Notice::Failed { from_seq: 1, verdict: self.blame(charter, error) };
            let left = match spans_hosts {
                true => Notice::Facts(vec![Fact::left(charter.rank, None, Some(Will::default()))]),
                false => Notice::Left,
            };
            let notices = [failed].into_iter().chain(charter.session.is_none().then_some(left));
            let messages: Vec<_> = notices.map(|it| Message::Notice(charter.epoch, it)).collect();
            for peer in partners.iter().map(|&rank| &peers[rank]) {
                messages.iter().for_each(|message| peer.send(message, None));
            }
            for (rank, peer) in peers.iter().enumerate() {
                let mut offers = peer.offers.lock();
                let stale = offers.extract_if(|_, it| it.request.key == charter.request.key);
                let has_offered = stale.count() > 0;
                drop(offers);
                // With its members in another order, it has other partners, and waits for us.
                if has_offered && !partners.contains(&rank) {
                    peer.send(&offer, None);
                }
            }
        }
        formed
    }

    /// The verdict on a group that has not formed here.
    pub(super) fn blame(&self, charter: &Charter<'_>, error: &Error) -> Verdict {
        let what = format!("could not form the group: {error}");
        let mut verdict = Verdict::on_rank(ErrorKind::Aborted, self.card(), charter.rank, &what);
        let culprits = charter.culprits(error);
        if !culprits.is_empty() {
            (verdict.kind, verdict.culprits) = (error.kind(), culprits);
        }
        verdict
    }

    /// Asks for a line to each partner on another host.
    fn find_partners(
        &self,
        charter: &Charter<'_>,
        map: &HostMap,
        peers: &[Arc<Peer>],
    ) -> Vec<usize> {
        let mut partners = Board::first_neighbours(charter.rank, map.size());
        partners.iter().for_each(|&rank| self.0.hub.home.ask_for_line(&peers[rank]));
        partners.extend(map.mates_of(charter.rank).iter().filter(|&&rank| rank != charter.rank));
        partners.sort_unstable();
        partners.dedup();
        partners
    }

    /// Whether the members that this endpoint knows on its machine outnumber their cores.
    fn is_crowded(&self) -> bool {
        let home = &self.0.hub.home;
        let mut peers = home.peers();
        peers.retain(|peer| peer.card.site.machine == home.me.card.site.machine);
        if let Some(cores) = home.settings.cores {
            return peers.len() >= cores;
        }
        let members = peers.iter().chain([&home.me]);
        Cores::are_crowded(&members.map(|peer| &peer.card.cores).collect::<Vec<_>>())
    }

    fn connect(&self, charter: &Charter<'_>, vigil: &mut Vigil<'_>) -> Result<Vec<Arc<Peer>>> {
        if let Some((parent, ranks)) = charter.parent {
            return Ok(ranks.iter().map(|&rank| Arc::clone(&parent.peers[rank])).collect());
        }
        let (hub, start) = (&self.0.hub, Instant::now());
        let meet = |card: &Card| hub.home.is_far(card).then(|| hub.home.far_member(card));
        let mut peers: Vec<_> = charter.cards.iter().map(meet).collect();
        // Some may have connected already, and are waiting to be known.
        hub.home.watch_bell.ring();
        peers[charter.rank] = Some(Arc::clone(&hub.home.me));
        let ranks_here = charter.cards.iter().filter(|card| !hub.home.is_far(card)).count();
        let dial_back = DIAL_BACK * ranks_here.div_ceil(4) as u32;
        let mut attempts: Vec<_> = charter.cards.iter().map(|_| Weak::new()).collect();
        loop {
            charter.check_session()?;
            let mut directory = hub.directory.lock();
            charter.check_reports(&directory)?;
            let mut missing = Vec::new();
            for (rank, card) in charter.cards.iter().enumerate() {
                if peers[rank].is_none() {
                    peers[rank] = hub.home.member(card.id);
                }
                if let Some(peer) = &peers[rank] {
                    if let Some(departure) = peer.departure.get() {
                        return Err(charter.error(&departure.verdict(card, rank)));
                    }
                    continue;
                }
                if let Some(error) = directory.forming.greeting_errors.remove(&card.id) {
                    return Err(error);
                }
                missing.push(rank);
                let may_dial = rank < charter.rank || start.elapsed() >= dial_back;
                if may_dial && attempts[rank].strong_count() == 0 {
                    match self.dial(&mut directory, card, rank) {
                        Ok(attempt) => attempts[rank] = attempt,
                        Err(error) => {
                            // If the member has gone, it may have said why.
                            drop(directory);
                            self.catch_up_on_news();
                            charter.check_reports(&hub.directory.lock())?;
                            return Err(error);
                        }
                    }
                }
            }
            if missing.is_empty() {
                return Ok(peers.into_iter().flatten().collect());
            }
            drop(hub.changed.wait(directory, Duration::from_millis(5)));
            vigil.nap_asking(|| Ok((missing.clone(), in_flight_hint())))?;
        }
    }

    /// Returns a handle that dies when the attempt has failed.
    pub(crate) fn dial(
        &self,
        directory: &mut Directory,
        card: &Card,
        rank: usize,
    ) -> Result<Weak<Socket>> {
        let socket = match Socket::connect(&card.address()) {
            Ok(socket) => Arc::new(socket),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(Weak::new()),
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                let who = card.as_rank(rank);
                let how = format!(
                    "{who} has exited, or does not share this host after all (ALLFOLD_HOST tells hosts apart)"
                );
                return Err(Error::blaming(ErrorKind::Unreachable, vec![rank], how));
            }
            Err(cause) => {
                return Err(cause).trying_to(format_args!("connect to {}", card.as_rank(rank)));
            }
        };
        let attempt = Arc::downgrade(&socket);
        directory.dialled.push(socket);
        self.0.hub.home.watch_bell.ring();
        Ok(attempt)
    }

    fn await_offers(
        &self,
        charter: &Charter<'_>,
        peers: &[Arc<Peer>],
        partners: &[usize],
        vigil: &mut Vigil<'_>,
    ) -> Result<()> {
        let hub = &self.0.hub;
        loop {
            // The watch thread takes this lock for an offer and for a farewell, in that order.
            let directory = hub.directory.lock();
            charter.check_session()?;
            let has_offered = |rank: usize| peers[rank].offers.lock().contains_key(&charter.epoch);
            let is_done = |rank| has_offered(rank) && !peers[rank].outbox.lock().has_unsent_offer();
            let missing: Vec<_> = partners.iter().copied().filter(|&rank| !is_done(rank)).collect();
            if missing.is_empty() {
                return Ok(());
            }
            if let Some(verdict) = self.find_mismatch(charter, peers) {
                return Err(charter.error(&verdict));
            }
            charter.check_reports(&directory)?;
            for &rank in &missing {
                let (peer, card) = (&peers[rank], &charter.cards[rank]);
                if peer.far().is_some() && !matches!(*peer.outbox.lock(), Outbox::Line(_)) {
                    limits::check_descriptors()?;
                }
                let departure = match charter.parent {
                    Some((parent, ranks)) => parent.departure(ranks[rank]),
                    None => peer.departure.get(),
                };
                if let Some(departure) = departure {
                    return Err(charter.error(&departure.verdict(card, rank)));
                }
                if peer.silence() >= hub.home.settings.heartbeat_timeout {
                    return Err(charter.error(&blame_silence(peer, rank)));
                }
            }
            if let Some(verdict) = charter.parent.and_then(|(parent, _)| parent.verdict()) {
                return Err(charter.error(verdict));
            }
            drop(hub.changed.wait(directory, Duration::from_millis(20)));
            vigil.nap_asking(|| Ok((missing.clone(), in_flight_hint())))?;
        }
    }

    /// From a member that is forming another group in this one's place, or that has met one.
    fn find_mismatch(&self, charter: &Charter<'_>, peers: &[Arc<Peer>]) -> Option<Verdict> {
        peers.iter().find_map(|peer| {
            let offers = peer.offers.lock();
            let (&epoch, offer) =
                offers.iter().find(|it| it.1.request.key == charter.request.key)?;
            if epoch != charter.epoch {
                let own = (self.card(), &charter.request);
                return Some(GroupRequest::mismatch([own, (&peer.card, &offer.request)]));
            }
            let mut verdicts = offer.notices.iter().filter_map(Notice::verdict);
            verdicts.find(|verdict| verdict.kind == ErrorKind::Mismatch).cloned()
        })
    }

    /// All under the directory's lock, so that no news falls between an offer and the group.
    fn register(
        &self,
        charter: &Charter<'_>,
        peers: &[Arc<Peer>],
        map: HostMap,
        own: Mailbox,
        mut is_crowded: bool,
    ) -> Result<Arc<Engine>> {
        let hub = &self.0.hub;
        let mut directory = hub.directory.lock();
        charter.check_session()?;
        let (mut mailboxes, mut notices) = (Vec::new(), Vec::new());
        for (rank, peer) in peers.iter().enumerate() {
            if let Some(offer) = peer.offers.lock().remove(&charter.epoch) {
                is_crowded |= offer.is_crowded && offer.mailbox.is_some();
                mailboxes.extend(
                    offer
                        .mailbox
                        .transpose()
                        .trying_to(format_args!("map the memory of rank {rank}"))?,
                );
                notices.extend(offer.notices.into_iter().map(|notice| (rank, notice)));
            }
        }
        if mailboxes.len() + 1 != map.mates_of(charter.rank).len()
            || !mailboxes.iter().all(|mailbox| mailbox.is_like(&own))
        {
            return Err(Error::invalid("the ranks' mailboxes do not fit together"));
        }
        let seat = map.seat_of(charter.rank);
        mailboxes.insert(seat, own);
        let engine = Engine::new(
            charter.request.clone(),
            Arc::new_cyclic(|team| Team {
                spread: (map.hosts() > 1).then(|| self.make_spread(charter, &map, team)),
                map: Arc::new(map),
                seat,
                home: Arc::clone(&hub.home),
                epoch: charter.epoch,
                root: charter.session.map_or(charter.epoch, |session| session.root),
                name: charter.name.into(),
                rank: charter.rank,
                peers: peers.to_vec(),
                mailboxes,
                is_crowded,
                finished: AtomicU64::new(0),
                logbook: hub.home.recorder.open(charter.epoch, charter.name, charter.rank, peers),
                fate: Fate::new(peers.len(), charter.timeout),
            }),
        );
        charter.session.inspect(|&session| _ = engine.session.set(Arc::clone(session)));
        for (rank, notice) in notices {
            engine.hear(rank, notice, None);
        }
        for rank in (0..peers.len()).filter(|&rank| peers[rank].departure.get().is_some()) {
            engine.team.note_absent(rank);
        }
        peers.iter().for_each(|peer| engine.reject_other_offers(peer));
        directory.engines.push(Arc::clone(&engine));
        Ok(engine)
    }

    fn make_spread(&self, charter: &Charter<'_>, map: &HostMap, team: &Weak<Team>) -> Spread {
        let slice_bytes = charter.cards.iter().filter_map(|card| card.slice_bytes).min();
        let staging_bytes = charter.cards.iter().map(|card| card.staging_bytes).min();
        let terms = Terms::new(slice_bytes, staging_bytes.unwrap_or(0), map.widest());
        let depots = charter.cards.iter().map(|card| card.cuda_staging_bytes);
        let terms = match depots.filter(|&bytes| bytes > 0).min() {
            Some(bytes) if slice_bytes.is_none() && map.widest() > 1 => terms.with_depots(bytes),
            _ => terms,
        };
        let wakers = [Channel::Collectives, Channel::Transfers].map(|channel| {
            let team = Weak::clone(team);
            Arc::new(move || team.upgrade().iter().for_each(|team| team.ring_self(channel)))
                as Waker
        });
        Spread::new(map, charter.rank, terms, self.settings().heartbeat_timeout, wakers)
    }
}
