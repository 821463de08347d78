//! The threads, connections and staging memory that a process's groups share.

pub(super) mod directory;
pub(super) mod home;
mod identity;
mod progress;

use std::fmt;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use super::watch::greeting::Greeting;
use super::watch::operator::Operator;
use super::watch::switchboard::Switchboard;
use super::watch::watch;
use crate::error::{OsContext, Result};
use crate::limits::SpareDescriptor;
use crate::link::{Antenna, Message, Outbox, Peer, Pool, Whereabouts};
use crate::member::Card;
use crate::record::Recorder;
use crate::settings::Settings;
use crate::stream::{Limit, describe_panic};
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering};
use crate::sys::cpu::cache_bytes;
use crate::sys::exit::exit_notifier;
use crate::sys::fork::{Birth, UnsharedFd};
use crate::sys::memory::Segment;
use crate::sys::socket::Listener;
use crate::sys::wake::Doorbell;
use directory::Hub;
use home::Home;
use identity::{Listening, make_card};
use progress::progress;

/// One member of a job: two threads, the connections, and the staging memory.
///
/// A group makes its own endpoint, and shares it with its subgroups. Make one yourself to share it
/// between groups that are built separately. It has no rank, and ends with its last group or clone.
#[derive(Clone)]
pub struct Endpoint(pub(super) Arc<Running>);

pub(super) struct Running {
    pub hub: Arc<Hub>,
    /// Where there are no pidfds. Peers take its closing for this member's death.
    exit_pipe: Option<UnsharedFd>,
    pub listening: Mutex<Option<Listening>>,
    tickets: AtomicU64,
    threads: Vec<JoinHandle<()>>,
}

impl Endpoint {
    /// Starts an endpoint with the settings in the environment.
    pub fn new() -> Result<Self> {
        Self::with_settings(Settings::from_env()?)
    }

    /// The same for a process with this rank in the whole job. Errors, `allfold status` and traces
    /// then give that rank too, wherever a group has another number for the process.
    pub fn with_job_rank(job_rank: usize) -> Result<Self> {
        Self::with_settings(Settings { job_rank: Some(job_rank), ..Settings::from_env()? })
    }

    pub(crate) fn with_settings(settings: Settings) -> Result<Self> {
        let card = make_card(&settings)?;
        let recorder = Recorder::from_env(&card)?;
        let listener = Listener::bind(&card.address()).trying_to("listen on a Unix socket")?;

        let bytes = Pool::segment_bytes(settings.staging_bytes);
        let (segment, segment_fd) =
            Segment::create("allfold-staging", bytes).trying_to("create shared memory")?;
        let doorbell = Doorbell::new().trying_to("create an eventfd")?;
        let doorbell_fd = doorbell.as_fd().try_clone_to_owned().trying_to("copy a descriptor")?;
        let (exit_fd, exit_pipe) = exit_notifier().trying_to("open a pidfd or a pipe")?;
        let greeting = Greeting::new(&card, [segment_fd, doorbell_fd, exit_fd]);
        let watch_bell = Arc::new(Doorbell::new().trying_to("create an eventfd")?);
        let antenna =
            Antenna::new(Arc::clone(&watch_bell), settings.connections, settings.heartbeat_timeout);
        let hub = Arc::new(Hub {
            home: Arc::new(Home {
                me: Peer::new(card, Whereabouts::Near { segment, doorbell }, Outbox::Closed),
                peers: Default::default(),
                pool: Pool::new(bytes),
                depots: Mutex::default(),
                antenna: antenna.trying_to("create an epoll set")?,
                watch_bell,
                settings,
                recorder,
                birth: Birth::here(),
                cache_bytes: cache_bytes(),
                has_news: AtomicBool::new(false),
                is_asleep: AtomicBool::new(false),
                chores: Default::default(),
            }),
            directory: Default::default(),
            changed: Default::default(),
            spare_fd: SpareDescriptor::new()?,
            has_said_goodbye: AtomicBool::new(false),
            is_closing: AtomicBool::new(false),
        });

        let switchboard = Switchboard::new(Arc::clone(&hub), greeting, listener);
        let operator = Operator::new(Arc::clone(&hub)).trying_to("create an epoll set")?;
        let mut running = Running {
            hub,
            exit_pipe,
            listening: Mutex::default(),
            tickets: AtomicU64::new(0),
            threads: Vec::new(),
        };
        running.spawn("allfold-watch", move |hub| watch(hub, switchboard, operator))?;
        running.spawn("allfold-progress", progress)?;
        Ok(Self(Arc::new(running)))
    }

    pub(crate) fn card(&self) -> &Card {
        &self.0.hub.home.me.card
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
        let run = move || {
            // Without this thread, calls would go on waiting with nothing to end them.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(&hub))) {
                let engines = hub.directory.lock().engines.clone();
                engines.iter().for_each(|engine| engine.team.abort(&describe_panic(&*panic)));
            }
        };
        let thread = std::thread::Builder::new().name(name.into()).spawn(run);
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
        // A goodbye promises to touch no peer's memory, which a stuck GPU still may.
        if !self.hub.directory.lock().engines.iter().any(|engine| engine.team.has_stragglers()) {
            self.hub.has_said_goodbye.store(true, Ordering::Release);
            peers.iter().for_each(|peer| peer.send(&Message::Goodbye, None));
        } else {
            std::mem::forget(self.exit_pipe.take());
        }
        let mut limit = Limit::after(Duration::from_secs(1));
        let is_sent =
            || peers.iter().all(|peer| peer.flush()) && self.hub.home.antenna.is_all_delivered();
        while !is_sent() && limit.look().is_ok() {
            std::thread::sleep(Duration::from_millis(1));
        }

        self.hub.is_closing.store(true, Ordering::Release);
        self.hub.home.watch_bell.ring();
        self.hub.home.me.ring();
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
