//! Where newcomers wait to be let into a running group. One member of each host keeps a door.

use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allfold_proto::membership::{MemberId, PeerInfo};
use rustix::event::{PollFd, PollFlags};

use super::admission::{Invitation, Outline, read_application};
use super::connection::{Channel, PART_BYTES, Word};
use super::{Remote, Rendezvous};
use crate::error::{Error, OsContext, Result, warn};
use crate::net::{Arrival, Gate};
use crate::sync::Mutex;
use crate::sys::socket::{Listener, MAX_MESSAGE_BYTES};
use crate::sys::wake::poll;
use crate::transport::PROTOCOL;

/// The door greets its callers this often, so that they can tell when its keeper is frozen.
const TICK: Duration = Duration::from_millis(50);

/// Further callers are turned away, and come back.
const MOST_CALLERS: usize = 128;

/// It closes within a tick of being dropped.
pub(crate) struct JoinListener(Arc<Mutex<Lobby>>);

struct Lobby {
    outline: Outline,
    callers: Vec<Caller>,
}

struct Caller {
    channel: Channel,
    stage: Stage,
}

enum Stage {
    Arrived,
    Greeted,
    Waiting(Box<PeerInfo>),
    /// It hangs up once it has read the answer.
    Answered,
}

impl JoinListener {
    /// `group` is the group's name, and `keeper` this member.
    pub fn open(
        rendezvous: Rendezvous,
        group: &str,
        keeper: MemberId,
        outline: Outline,
    ) -> Result<Self> {
        // A name of its own, since a frozen keeper would hold on to a common one.
        let name = format!("{}{:016x}", rendezvous.join_listener_prefix(group), keeper.0);
        let listener = Listener::bind(&name).trying_to("listen for newcomers")?;
        let lobby = Arc::new(Mutex::new(Lobby { outline, callers: Vec::new() }));
        let (weak, id) = (Arc::downgrade(&lobby), rendezvous.join_listener_id(group));
        let ips = rendezvous.remote.own_addresses()?;
        let thread = std::thread::Builder::new().name("allfold-door".into());
        thread
            .spawn(move || keep(&weak, &listener, &rendezvous.remote, &ips, id))
            .trying_to("start a thread")?;
        Ok(Self(lobby))
    }

    /// The newcomers that wait, the earliest first.
    pub fn joiners(&self) -> Vec<PeerInfo> {
        let info = |caller: &Caller| match &caller.stage {
            Stage::Waiting(info) => Some(PeerInfo::clone(info)),
            _ => None,
        };
        self.0.lock().callers.iter().filter_map(info).collect()
    }

    /// Lets in those that wait here and are named in it.
    pub fn admit(&self, invitation: &Invitation) {
        let bytes = postcard::to_stdvec(invitation).unwrap_or_default();
        let count = bytes.len().div_ceil(PART_BYTES);
        let part = |(bytes, number)| Word::Part(bytes, number == count).write();
        let parts: Vec<_> = bytes.chunks(PART_BYTES).zip(1..).map(part).collect();
        self.answer(|id| invitation.infos.iter().any(|info| info.id == id), &parts);
        self.0.lock().outline = Outline::of(&invitation.infos);
    }

    /// Without an error, they apply again.
    pub fn turn_away(&self, ids: &[MemberId], error: Option<&Error>) {
        let refusal = |error: &Error| Word::Failed(error.kind(), Vec::new(), error.to_string());
        let word = error.map_or(Word::Again, refusal);
        self.answer(|id| ids.contains(&id), &[word.write()]);
    }

    fn answer(&self, is_meant: impl Fn(MemberId) -> bool, messages: &[Vec<u8>]) {
        for caller in &mut self.0.lock().callers {
            if matches!(&caller.stage, Stage::Waiting(info) if is_meant(info.id)) {
                messages.iter().for_each(|message| caller.channel.send(message));
                caller.stage = Stage::Answered;
            }
        }
    }
}

/// The door's thread. It sleeps on the listeners only, and hears the callers at each tick.
fn keep(lobby: &Weak<Mutex<Lobby>>, listener: &Listener, remote: &Remote, ips: &[IpAddr], id: u64) {
    let mut has_warned = false;
    let mut warn_once = |error: Error| {
        if !std::mem::replace(&mut has_warned, true) {
            warn(&format!("newcomers may have to wait, since this rank {error}"));
        }
    };
    let (mut gate, mut scratch) = (None, vec![0; MAX_MESSAGE_BYTES]);
    let (mut next_tick, mut hurries_until) = (Instant::now(), Instant::now());
    while let Some(shared) = lobby.upgrade() {
        if let (None, Remote::Open { address, settings, .. }) = (&gate, remote) {
            // Another keeper on this machine may have the port, until it goes.
            gate = Gate::open_at(settings, ips, address.port, id).unwrap_or_else(|error| {
                warn_once(error);
                None
            });
        }
        let mut arrived = Vec::new();
        let is_full = loop {
            match listener.accept() {
                Ok(Some(socket)) => arrived.push(Channel::unix(socket)),
                Ok(None) => break false,
                refused => break refused.trying_to("accept one").map_err(&mut warn_once).is_err(),
            }
        };
        for arrival in gate.as_mut().map(Gate::advance).unwrap_or_default() {
            if let Arrival::Accepted { auth_stream, .. } = arrival {
                arrived.push(Channel::tcp(auth_stream));
            }
        }
        let is_tick = Instant::now() >= next_tick;
        if is_tick {
            next_tick = Instant::now() + TICK;
        }
        if !arrived.is_empty() {
            // An application follows the greeting at once.
            hurries_until = Instant::now() + TICK;
        }
        shared.lock().serve(arrived, is_tick, &mut scratch);
        drop(shared);
        let mut fds = gate.as_ref().map(Gate::poll_fds).unwrap_or_default();
        fds.extend((!is_full).then(|| PollFd::new(listener, PollFlags::IN)));
        poll(&mut fds, Some(if Instant::now() < hurries_until { TICK / 10 } else { TICK }));
    }
}

impl Lobby {
    fn serve(&mut self, arrived: Vec<Channel>, is_tick: bool, scratch: &mut [u8]) {
        let arrived = arrived.into_iter().take(MOST_CALLERS - self.callers.len());
        self.callers.extend(arrived.map(|channel| Caller { channel, stage: Stage::Arrived }));
        let greeting = Word::Greeting(PROTOCOL, self.outline).write();
        self.callers.retain_mut(|Caller { channel, stage }| {
            match (channel.flush(), &stage) {
                (_, Stage::Arrived) => {
                    channel.send(&greeting);
                    *stage = Stage::Greeted;
                }
                (true, Stage::Waiting(_)) if is_tick => channel.send(&greeting),
                _ => {}
            }
            match (channel.receive(scratch), &stage) {
                (Ok(None), _) => true,
                (Ok(Some(message)), Stage::Greeted) => read_application(&message)
                    .map(|info| *stage = Stage::Waiting(Box::new(info)))
                    .is_some(),
                _ => false,
            }
        });
    }
}
