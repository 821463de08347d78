//! The threads, connections and staging memory that a process's groups share.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{PidfdFlags, getpid, pidfd_open};
use rustix::rand::{GetRandomFlags, getrandom};

use super::directory::Hub;
use super::home::Home;
use super::progress::progress;
use super::switchboard::{Greeting, Switchboard};
use super::watch::watch;
use crate::error::{OsContext, Result};
use crate::link::{Hello, Message, PROTOCOL, Peer, Pool};
use crate::member::{Card, MemberId};
use crate::settings::Settings;
use crate::stream::Limit;
use crate::sync::{AtomicBool, AtomicU64, Ordering};
use crate::sys::cpu::Cores;
use crate::sys::fork::Birth;
use crate::sys::memory::Segment;
use crate::sys::socket::Listener;
use crate::sys::wake::Doorbell;

/// One member of a job: two threads, a connection to each peer, and the staging memory.
///
/// A group makes its own endpoint, and shares it with its subgroups. Make one yourself to share it
/// between groups that are built separately. It has no rank, and ends with its last group or clone.
#[derive(Clone)]
pub struct Endpoint(pub(super) Arc<Running>);

pub(super) struct Running {
    pub hub: Arc<Hub>,
    pub greeting: Arc<Greeting>,
    tickets: AtomicU64,
    threads: Vec<JoinHandle<()>>,
}

impl Endpoint {
    /// Starts an endpoint with the settings in the environment.
    pub fn new() -> Result<Self> {
        Self::with_settings(Settings::from_env()?)
    }

    pub(crate) fn with_settings(settings: Settings) -> Result<Self> {
        let mut id = [0; 8];
        getrandom(&mut id, GetRandomFlags::empty()).trying_to("draw a random id")?;
        let card = Card {
            id: MemberId(u64::from_ne_bytes(id)),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            pid: std::process::id(),
            ticket: 0,
        };
        let listener = Listener::bind(&card.address()).trying_to("listen on a Unix socket")?;
        let hello = Hello { protocol: PROTOCOL, card, cores: Cores::of_this_thread() };

        let bytes = Pool::segment_bytes(settings.staging_bytes);
        let (segment, segment_fd) =
            Segment::create("allfold-staging", bytes).trying_to("create shared memory")?;
        let doorbell = Doorbell::new().trying_to("create an eventfd")?;
        let greeting = Arc::new(Greeting {
            hello: postcard::to_stdvec(&hello).unwrap_or_default(),
            fds: [
                segment_fd,
                doorbell.as_fd().try_clone_to_owned().trying_to("copy a descriptor")?,
                pidfd_open(getpid(), PidfdFlags::empty())
                    .trying_to("open a pidfd, which needs Linux 5.3")?,
            ],
        });
        let hub = Arc::new(Hub {
            home: Arc::new(Home {
                me: Arc::new(Peer::new(hello, segment, doorbell, None)),
                peers: Default::default(),
                pool: Pool::new(bytes),
                settings,
                birth: Birth::here(),
                has_news: AtomicBool::new(false),
                is_asleep: AtomicBool::new(false),
                chores: Default::default(),
            }),
            directory: Default::default(),
            changed: Default::default(),
            watch_bell: Doorbell::new().trying_to("create an eventfd")?,
            is_closing: AtomicBool::new(false),
        });

        let switchboard = Switchboard::new(Arc::clone(&hub), Arc::clone(&greeting), listener);
        let mut running =
            Running { hub, greeting, tickets: AtomicU64::new(0), threads: Vec::new() };
        running.spawn("allfold-watch", move |hub| watch(hub, switchboard))?;
        running.spawn("allfold-progress", progress)?;
        Ok(Self(Arc::new(running)))
    }

    pub(crate) fn card(&self) -> &Card {
        &self.0.hub.home.me.hello.card
    }

    /// The card for forming one more group.
    pub(crate) fn fresh_card(&self) -> Card {
        let ticket = self.0.tickets.fetch_add(1, Ordering::Relaxed);
        Card { ticket, ..self.card().clone() }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.hub.home.settings
    }

    pub(crate) fn birth(&self) -> Birth {
        self.0.hub.home.birth
    }
}

impl Running {
    fn spawn(&mut self, name: &str, body: impl FnOnce(&Hub) + Send + 'static) -> Result<()> {
        let hub = Arc::clone(&self.hub);
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || body(&hub));
        self.threads.push(thread.trying_to("start a thread")?);
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.hub.home.birth.is_inherited() {
            // The threads are not in this process, and may have held any lock when it was forked.
            std::mem::forget((Arc::clone(&self.hub), std::mem::take(&mut self.threads)));
            return;
        }
        let peers = self.hub.home.peers();
        peers.iter().for_each(|peer| peer.send(&Message::Goodbye, None));
        let mut limit = Limit::after(Duration::from_secs(1));
        while !peers.iter().all(|peer| peer.flush()) && limit.look().is_ok() {
            std::thread::sleep(Duration::from_millis(1));
        }

        self.hub.is_closing.store(true, Ordering::Release);
        self.hub.watch_bell.ring();
        self.hub.home.me.doorbell.ring();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
        peers.iter().for_each(|peer| peer.hang_up());
        for engine in &self.hub.directory.lock().engines {
            engine.team.release_detained();
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.card())
    }
}
