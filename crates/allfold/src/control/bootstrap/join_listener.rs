//! Accepts joiners for a running group, and holds them until `grow` admits them. On each host, one
//! member owns a join listener.

use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allfold_proto::membership::{MemberId, PeerInfo};

use super::admission::{Invitation, Placement};
use super::connection::{BootstrapConnection, BootstrapMessage, Listeners, to_parts};
use super::entry::MAX_ENTRY_BYTES;
use super::rendezvous::{Remote, Rendezvous};
use crate::error::{Error, OsContext, Result, warn};
use crate::net::PeerListener;
use crate::sync::Mutex;
use crate::sys::socket::{MAX_MESSAGE_BYTES, UnixListener};
use crate::sys::wake::poll;
use crate::transport::PROTOCOL;

/// The listener greets its joiners this often, so that they can tell when its process is frozen.
const TICK: Duration = Duration::from_millis(50);

/// Further joiners are disconnected, and try again.
const MAX_JOINERS: usize = 128;

/// A handle to the listener's thread, which ends within a tick of the handle being dropped.
pub(crate) struct JoinListener(Arc<Mutex<JoinerQueue>>);

struct JoinerQueue {
    placement: Placement,
    joiners: Vec<(BootstrapConnection, JoinerStage)>,
}

enum JoinerStage {
    Arrived,
    Greeted,
    Waiting(Box<PeerInfo>),
    /// The joiner closes the connection once it has read the answer.
    Answered,
}

impl JoinListener {
    /// Starts listening. `group` is the group's name, and `owner` is this member.
    pub fn open(
        rendezvous: Rendezvous,
        group: &str,
        owner: MemberId,
        placement: Placement,
    ) -> Result<Self> {
        // Each owner has its own socket name, since a frozen one would never release a shared name.
        let name = format!("{}{:016x}", rendezvous.join_listener_prefix(group), owner.0);
        let listener = UnixListener::bind(&name).trying_to("listen for newcomers")?;
        let queue = Arc::new(Mutex::new(JoinerQueue { placement, joiners: Vec::new() }));
        let (weak, id) = (Arc::downgrade(&queue), rendezvous.join_listener_id(group));
        let ips = rendezvous.remote.own_addresses()?;
        let thread = std::thread::Builder::new().name("allfold-join".into());
        thread
            .spawn(move || serve_joiners(&weak, listener, &rendezvous.remote, &ips, id))
            .trying_to("start a thread")?;
        Ok(Self(queue))
    }

    /// The joiners that are waiting, the earliest first.
    pub fn joiners(&self) -> Vec<PeerInfo> {
        let info = |(_, stage): &(_, JoinerStage)| match stage {
            JoinerStage::Waiting(info) => Some(PeerInfo::clone(info)),
            _ => None,
        };
        self.0.lock().joiners.iter().filter_map(info).collect()
    }

    /// Sends the invitation to the joiners that wait here and are named in it.
    pub fn admit(&self, invitation: &Invitation) {
        let parts = to_parts(&postcard::to_stdvec(invitation).unwrap_or_default());
        self.answer(|id| invitation.members.iter().any(|info| info.id == id), &parts);
        self.0.lock().placement = Placement::of(&invitation.members);
    }

    /// Rejects these joiners. Without an error, they apply again.
    pub fn turn_away(&self, ids: &[MemberId], error: Option<&Error>) {
        let refusal =
            |error: &Error| BootstrapMessage::Failed(error.kind(), Vec::new(), error.to_string());
        let message = error.map_or(BootstrapMessage::Again, refusal);
        self.answer(|id| ids.contains(&id), &[message.write()]);
    }

    fn answer(&self, is_meant: impl Fn(MemberId) -> bool, messages: &[Vec<u8>]) {
        for (connection, stage) in &mut self.0.lock().joiners {
            if matches!(stage, JoinerStage::Waiting(info) if is_meant(info.id)) {
                messages.iter().for_each(|message| connection.send(message));
                *stage = JoinerStage::Answered;
            }
        }
    }
}

/// The listener's thread. It polls only the listening sockets, and reads from joiners at each tick.
fn serve_joiners(
    queue: &Weak<Mutex<JoinerQueue>>,
    listener: UnixListener,
    remote: &Remote,
    ips: &[IpAddr],
    id: u64,
) {
    let mut has_warned = false;
    let mut warn_once = |error: Error| {
        if !std::mem::replace(&mut has_warned, true) {
            warn(&format!("newcomers may have to wait, since this rank {error}"));
        }
    };
    let mut listeners = Listeners { unix: Some(listener), tcp: None };
    let mut scratch = vec![0; MAX_MESSAGE_BYTES];
    let (mut next_tick, mut polls_fast_until) = (Instant::now(), Instant::now());
    while let Some(shared) = queue.upgrade() {
        if let (None, Remote::Open { address, settings, .. }) = (&listeners.tcp, remote) {
            // Another join listener on this machine may have the port, so keep trying.
            let opened = PeerListener::open_at(settings, ips, address.port, id);
            listeners.tcp = opened.map_err(&mut warn_once).unwrap_or(None);
        }
        let mut arrived = Vec::new();
        let accepted = listeners.accept(|connection| arrived.push(connection));
        let can_accept = accepted.trying_to("accept one").map_err(&mut warn_once).is_ok();
        let is_tick = Instant::now() >= next_tick;
        if is_tick {
            next_tick = Instant::now() + TICK;
        }
        if !arrived.is_empty() {
            // An application follows the greeting at once.
            polls_fast_until = Instant::now() + TICK;
        }
        shared.lock().serve(arrived, is_tick, &mut scratch);
        drop(shared);
        let mut fds: Vec<_> = listeners.poll_fds(can_accept).collect();
        poll(&mut fds, Some(if Instant::now() < polls_fast_until { TICK / 10 } else { TICK }));
    }
}

impl JoinerQueue {
    fn serve(&mut self, arrived: Vec<BootstrapConnection>, is_tick: bool, scratch: &mut [u8]) {
        let arrived = arrived.into_iter().take(MAX_JOINERS - self.joiners.len());
        self.joiners.extend(arrived.map(|connection| (connection, JoinerStage::Arrived)));
        let greeting = BootstrapMessage::Greeting(PROTOCOL, self.placement).write();
        self.joiners.retain_mut(|(connection, stage)| {
            match (connection.flush(), &stage) {
                (_, JoinerStage::Arrived) => {
                    connection.send(&greeting);
                    *stage = JoinerStage::Greeted;
                }
                (true, JoinerStage::Waiting(_)) if is_tick => connection.send(&greeting),
                _ => {}
            }
            match (connection.receive(scratch), &stage) {
                (Ok(None), _) => true,
                (Ok(Some(bytes)), JoinerStage::Greeted) if bytes.len() <= MAX_ENTRY_BYTES => {
                    let Ok(BootstrapMessage::Application(info)) = postcard::from_bytes(&bytes)
                    else {
                        return false;
                    };
                    *stage = JoinerStage::Waiting(info);
                    true
                }
                _ => false,
            }
        });
    }
}
