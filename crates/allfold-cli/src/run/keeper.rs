//! The process that starts the ranks and watches them until the last is gone.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use super::ending::Ending;
use super::output::Output;
use super::ranks::{self, Rank};
use super::restarts::Restarts;
use super::{Args, children, command_from, signals};

/// How long helpers that outlive the last rank, such as a `tee`, get to finish.
const LINGER: Duration = Duration::from_secs(1);
/// How often to look whether the output has all been written.
const DRAIN_POLL: Duration = Duration::from_millis(2);
/// The epoll key of caught signals. Every other key is a rank.
const SIGNALS_KEY: u64 = u64::MAX;

pub fn main(args: &Args, front: i32) -> Result<u8> {
    let mut keeper = Keeper::new(front, args).context("cannot set up the launcher")?;
    let started = (0..args.ranks).try_for_each(|rank| keeper.start(rank, false));
    let outcome = started.and_then(|()| keeper.supervise());
    keeper.ranks.clear();
    children::kill_all(|_| true);
    if let Err(error) = outcome {
        keeper.output.report(format!("{error:#}"));
        keeper.failure.get_or_insert(1);
    }
    keeper.drain()?;
    Ok(keeper.failure.unwrap_or(keeper.output.was_lost().into()))
}

/// How far the job is on its way out.
#[derive(Clone, Copy)]
enum Stage {
    Running,
    /// A rank has failed or a signal has come. The ranks may still end by themselves.
    Ending {
        terminate_at: Instant,
    },
    Terminated {
        kill_at: Instant,
    },
    Killed,
}

impl Stage {
    fn deadline(self) -> Option<Instant> {
        match self {
            Self::Ending { terminate_at } => Some(terminate_at),
            Self::Terminated { kill_at } => Some(kill_at),
            Self::Running | Self::Killed => None,
        }
    }
}

struct Keeper<'a> {
    front: Option<Pid>,
    args: &'a Args,
    environment: Vec<(&'static str, String)>,
    restarts: Restarts,
    /// Lists the ranks in the order in which they ended, which `wait` doesn't. Survivors follow
    /// a dead rank within milliseconds, and must not be taken for the first failure.
    epoll: OwnedFd,
    caught: SignalDelivery<UnixStream, SignalOnly>,
    output: Output,
    /// The ranks whose end has not been dealt with.
    ranks: BTreeMap<usize, Rank>,
    has_children: bool,
    stage: Stage,
    asked_to_end: bool,
    /// The exit status of the first failure.
    failure: Option<u8>,
}

impl<'a> Keeper<'a> {
    fn new(front: i32, args: &'a Args) -> Result<Self> {
        // Outside the front's session, a signal from the terminal reaches the ranks once, by way
        // of the front, and a SIGKILL to the front's process group spares us.
        process::setsid()?;
        children::adopt_orphans()?;
        let (read, write) = UnixStream::pair()?;
        let caught = SignalDelivery::with_pipe(read, write, SignalOnly, signals::caught())?;
        // Any caught signal would do: it only has to wake us.
        process::set_parent_process_death_signal(Some(Signal::CHILD))?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        watch(&epoll, caught.get_read(), SIGNALS_KEY)?;
        let job = ranks::draw_job_name()?;
        Ok(Self {
            front: Pid::from_raw(front.max(0)),
            args,
            environment: ranks::job_environment(&job, args.ranks),
            restarts: Restarts::new(job, args.restarts),
            epoll,
            caught,
            output: Output::new()?,
            ranks: BTreeMap::new(),
            has_children: false,
            stage: Stage::Running,
            asked_to_end: false,
            failure: None,
        })
    }

    fn start(&mut self, rank: usize, is_replacement: bool) -> Result<()> {
        let args = self.args;
        let mut command = command_from(&args.command)?;
        command.envs(self.environment.iter().cloned()).env_remove("ALLFOLD_JOIN");
        command.envs(is_replacement.then_some(("ALLFOLD_JOIN", "1")));
        if !args.no_label {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let context = || format!("cannot start {:?} as rank {rank}", args.command[0]);
        let mut child = ranks::spawn(command, rank)
            .inspect_err(|error| self.failure = Some(status_of_failed_start(error)))
            .with_context(context)?;
        let process = Rank::watch(&child);
        if let Some(pidfd) = &process.pidfd {
            watch(&self.epoll, pidfd, rank as u64).with_context(context)?;
        }
        self.ranks.insert(rank, process);
        self.output.relay(rank, &mut child).with_context(context)
    }

    /// Returns when all that is left of the job should be killed.
    fn supervise(&mut self) -> Result<()> {
        while !self.ranks.is_empty() && self.front_lives() {
            let next_look = self.restarts.next_look(self.ranks.keys());
            self.handle_events(self.stage.deadline().or(next_look))?;
            self.escalate();
            if matches!(self.stage, Stage::Running) && self.restarts.are_stranded(self.ranks.keys())
            {
                self.output.report("no rank is left that could let the replacements in".to_owned());
                self.failure = self.restarts.failure();
                return Ok(());
            }
        }
        let deadline = Instant::now() + LINGER;
        while self.has_children && self.front_lives() && Instant::now() < deadline {
            self.handle_events(Some(deadline))?;
        }
        if self.has_children && self.front_lives() {
            self.output.report("killing the processes that the ranks left running".to_owned());
        }
        Ok(())
    }

    /// Waits for a slow reader of our output, but not for long once we are asked to end.
    fn drain(&mut self) -> Result<()> {
        self.output.close();
        let deadline = Instant::now() + LINGER;
        while !self.output.is_done() {
            if (self.asked_to_end || !self.front_lives()) && Instant::now() > deadline {
                self.failure.get_or_insert(1);
                break;
            }
            self.handle_events(Some(Instant::now() + DRAIN_POLL))?;
        }
        Ok(())
    }

    fn front_lives(&self) -> bool {
        process::getppid() == self.front
    }

    /// Sleeps until something happens or `deadline` passes, and deals with what happened.
    fn handle_events(&mut self, deadline: Option<Instant>) -> Result<()> {
        let timeout = deadline
            .map(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())))
            .transpose()?;
        let mut events = Vec::with_capacity(self.ranks.len() + 1);
        match epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("cannot wait for the ranks"),
        }
        for signal in self.caught.pending().filter_map(signals::to_forward) {
            self.handle_signal(signal);
        }
        self.has_children = children::reap(|pid, ending| {
            if let Some(rank) = self.ranks.values_mut().find(|rank| rank.pid == pid) {
                rank.ending = Some(ending);
            }
        });
        for key in events.iter().map(|event| event.data.u64()) {
            if key != SIGNALS_KEY {
                self.handle_end(key as usize)?;
            }
        }
        self.ended_without_pidfd().into_iter().try_for_each(|rank| self.handle_end(rank))
    }

    /// Their order is not known. One that was killed is more likely to be the cause of the others'
    /// ends, so those come first.
    fn ended_without_pidfd(&self) -> Vec<usize> {
        let mut ended: Vec<_> = self.ranks.iter().collect();
        ended.retain(|(_, rank)| rank.pidfd.is_none() && rank.ending.is_some());
        ended.sort_by_key(|(_, rank)| !matches!(rank.ending, Some(Ending::Killed(_))));
        ended.into_iter().map(|(&rank, _)| rank).collect()
    }

    fn handle_signal(&mut self, signal: Signal) {
        self.signal_ranks(signal);
        if signals::ENDING.contains(&signal) {
            self.asked_to_end = true;
            self.begin_ending();
        }
    }

    fn handle_end(&mut self, rank: usize) -> Result<()> {
        let Some(&Rank { pid, ending: Some(ending), .. }) = self.ranks.get(&rank) else {
            // A debugger holds the process, so it has ended but can't be reaped yet.
            return Ok(());
        };
        self.ranks.remove(&rank);
        let is_running = matches!(self.stage, Stage::Running) && !self.ranks.is_empty();
        if is_running && let Some(number) = self.restarts.grant(rank, ending.status()) {
            let most = self.args.restarts;
            self.output
                .report(format!("rank {rank} (pid {pid}) {ending}; restart {number} of {most}"));
            // If only a wrapper has died, its program would stay in the group beside the new one.
            let _ = process::kill_process_group(pid, Signal::KILL);
            return self.start(rank, true);
        }
        if ending.status() != 0 {
            let order = if self.failure.is_none() { "first failure:" } else { "then" };
            self.output.report(format!("{order} rank {rank} (pid {pid}) {ending}"));
            self.failure.get_or_insert(ending.status());
            self.begin_ending();
        }
        Ok(())
    }

    fn begin_ending(&mut self) {
        if let Stage::Running = self.stage {
            self.stage = Stage::Ending { terminate_at: Instant::now() + self.args.grace };
        }
    }

    /// Moves to the next stage if this one's time is up.
    fn escalate(&mut self) {
        let now = Instant::now();
        let (signal, next) = match self.stage {
            Stage::Ending { terminate_at } if now >= terminate_at => {
                (Signal::TERM, Stage::Terminated { kill_at: now + self.args.grace })
            }
            Stage::Terminated { kill_at } if now >= kill_at => (Signal::KILL, Stage::Killed),
            _ => return,
        };
        for rank in self.ranks.keys() {
            let name = signals::name(signal.as_raw());
            self.output.report(format!("sending {name} to rank {rank}"));
        }
        self.signal_ranks(signal);
        self.stage = next;
    }

    fn signal_ranks(&self, signal: Signal) {
        for rank in self.ranks.values() {
            rank.signal(signal);
            if signals::ENDING.contains(&signal) {
                // A stopped rank can't act on the signal.
                rank.signal(Signal::CONT);
            }
        }
    }
}

fn watch(epoll: &OwnedFd, source: impl AsFd, key: u64) -> io::Result<()> {
    let key = epoll::EventData::new_u64(key);
    Ok(epoll::add(epoll, source, key, epoll::EventFlags::IN)?)
}

/// The status that a shell gives to a command that it could not start.
fn status_of_failed_start(error: &io::Error) -> u8 {
    match error.kind() {
        io::ErrorKind::NotFound => 127,
        _ => 126,
    }
}
