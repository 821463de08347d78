//! The supervisor: the process that starts the ranks, and watches them until all have exited.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

use allfold::doctor::cores_in_order;
use anyhow::{Context, Result};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use super::args::{Args, command_from};
use super::exit_reason::ExitReason;
use super::output::Output;
use super::ranks::{self, RankProcess};
use super::restarts::Restarts;
use super::{children, signals};
use crate::binding::Share;

/// How long helpers that outlive the last rank, such as a `tee`, get to finish.
const LINGER: Duration = Duration::from_secs(1);
/// How often to look whether the output has all been written.
const DRAIN_POLL: Duration = Duration::from_millis(2);
/// The epoll key of caught signals. Every other key is a rank.
const SIGNALS_KEY: u64 = u64::MAX;

pub fn main(args: &Args, foreground: i32) -> Result<u8> {
    let mut supervisor = Supervisor::new(foreground, args).context("cannot set up the launcher")?;
    let started = (0..args.ranks).try_for_each(|rank| supervisor.start(rank, false));
    let outcome = started.and_then(|()| supervisor.supervise());
    supervisor.ranks.clear();
    children::kill_all(|_| true);
    if let Err(error) = outcome {
        supervisor.output.report(format!("{error:#}"));
        supervisor.failure.get_or_insert(1);
    }
    supervisor.drain()?;
    Ok(supervisor.failure.unwrap_or(supervisor.output.was_lost().into()))
}

/// How far the job's shutdown has got.
#[derive(Clone, Copy)]
enum JobPhase {
    Running,
    /// A rank has failed or a signal has come. The ranks may still end by themselves.
    Grace {
        terminate_at: Instant,
    },
    Terminated {
        kill_at: Instant,
    },
    Killed,
}

impl JobPhase {
    fn deadline(self) -> Option<Instant> {
        match self {
            Self::Grace { terminate_at } => Some(terminate_at),
            Self::Terminated { kill_at } => Some(kill_at),
            Self::Running | Self::Killed => None,
        }
    }
}

struct Supervisor<'a> {
    foreground: Option<Pid>,
    args: &'a Args,
    environment: Vec<(&'static str, String)>,
    /// The cores to share out. Empty unless ranks are bound.
    cores: Vec<Vec<usize>>,
    restarts: Restarts,
    /// Lists the ranks in the order in which they ended, which `wait` doesn't. Survivors follow
    /// a dead rank within milliseconds, and must not be taken for the first failure.
    epoll: OwnedFd,
    caught: SignalDelivery<UnixStream, SignalOnly>,
    output: Output,
    /// The ranks that are running, or whose exit has not been handled yet.
    ranks: BTreeMap<usize, RankProcess>,
    has_children: bool,
    phase: JobPhase,
    asked_to_end: bool,
    /// The exit status of the first failure.
    failure: Option<u8>,
}

impl<'a> Supervisor<'a> {
    fn new(foreground: i32, args: &'a Args) -> Result<Self> {
        // Leave the foreground process's session. A signal from the terminal then reaches the ranks
        // only once, when the foreground process forwards it, and a SIGKILL to that process's
        // group spares the supervisor.
        process::setsid()?;
        children::adopt_orphans()?;
        let (read, write) = UnixStream::pair()?;
        let caught = SignalDelivery::with_pipe(read, write, SignalOnly, signals::caught())?;
        // Any caught signal would do: it only has to wake us.
        process::set_parent_process_death_signal(Some(Signal::CHILD))?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        watch(&epoll, caught.get_read(), SIGNALS_KEY)?;
        let job = ranks::random_job_name()?;
        Ok(Self {
            foreground: Pid::from_raw(foreground.max(0)),
            args,
            environment: ranks::job_environment(&job, args.ranks),
            cores: if args.bind { cores_in_order() } else { Vec::new() },
            restarts: Restarts::new(job, args.restarts),
            epoll,
            caught,
            output: Output::new()?,
            ranks: BTreeMap::new(),
            has_children: false,
            phase: JobPhase::Running,
            asked_to_end: false,
            failure: None,
        })
    }

    fn start(&mut self, rank: usize, is_replacement: bool) -> Result<()> {
        let args = self.args;
        let mut command = command_from(&args.command)?;
        command.envs(self.environment.iter().cloned()).env_remove("ALLFOLD_JOIN");
        command.envs(is_replacement.then_some(("ALLFOLD_JOIN", "1")));
        if args.bind {
            ranks::bind(&mut command, &Share::of(rank, args.ranks, &self.cores), args.ranks)?;
        }
        if !args.no_label {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let context = || format!("cannot start {:?} as rank {rank}", args.command[0]);
        let mut child = ranks::spawn(command, rank)
            .inspect_err(|error| self.failure = Some(status_of_failed_start(error)))
            .with_context(context)?;
        let process = RankProcess::watch(&child);
        if let Some(pidfd) = &process.pidfd {
            watch(&self.epoll, pidfd, rank as u64).with_context(context)?;
        }
        self.ranks.insert(rank, process);
        self.output.relay(rank, &mut child).with_context(context)
    }

    /// Returns when all that is left of the job should be killed.
    fn supervise(&mut self) -> Result<()> {
        while !self.ranks.is_empty() && self.is_foreground_alive() {
            let next_check = self.restarts.next_check(self.ranks.keys());
            self.handle_events(self.phase.deadline().or(next_check))?;
            self.escalate();
            if matches!(self.phase, JobPhase::Running)
                && self.restarts.are_all_waiting_to_join(self.ranks.keys())
            {
                self.output.report("no rank is left that could let the replacements in".to_owned());
                self.failure = self.restarts.failure();
                return Ok(());
            }
        }
        let deadline = Instant::now() + LINGER;
        while self.has_children && self.is_foreground_alive() && Instant::now() < deadline {
            self.handle_events(Some(deadline))?;
        }
        if self.has_children && self.is_foreground_alive() {
            self.output.report("killing the processes that the ranks left running".to_owned());
        }
        Ok(())
    }

    /// Waits for a slow reader of our output, but not for long once we are asked to end.
    fn drain(&mut self) -> Result<()> {
        self.output.close();
        let deadline = Instant::now() + LINGER;
        while !self.output.is_done() {
            if (self.asked_to_end || !self.is_foreground_alive()) && Instant::now() > deadline {
                self.failure.get_or_insert(1);
                break;
            }
            self.handle_events(Some(Instant::now() + DRAIN_POLL))?;
        }
        Ok(())
    }

    fn is_foreground_alive(&self) -> bool {
        process::getppid() == self.foreground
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
        self.has_children = children::reap(|pid, exit| {
            if let Some(rank) = self.ranks.values_mut().find(|rank| rank.pid == pid) {
                rank.exit = Some(exit);
            }
        });
        for key in events.iter().map(|event| event.data.u64()) {
            if key != SIGNALS_KEY {
                self.handle_end(key as usize)?;
            }
        }
        self.ended_without_pidfd().into_iter().try_for_each(|rank| self.handle_end(rank))
    }

    /// The ranks without a pidfd that have exited. The order of their exits is not known. A rank
    /// that was killed is more likely to have caused the other exits, so such ranks come first.
    fn ended_without_pidfd(&self) -> Vec<usize> {
        let mut ended: Vec<_> = self.ranks.iter().collect();
        ended.retain(|(_, rank)| rank.pidfd.is_none() && rank.exit.is_some());
        ended.sort_by_key(|(_, rank)| !matches!(rank.exit, Some(ExitReason::Killed(_))));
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
        let Some(&RankProcess { pid, exit: Some(exit), .. }) = self.ranks.get(&rank) else {
            // A debugger holds the process, so it has ended but can't be reaped yet.
            return Ok(());
        };
        self.ranks.remove(&rank);
        let is_running = matches!(self.phase, JobPhase::Running) && !self.ranks.is_empty();
        if is_running && let Some(number) = self.restarts.grant(rank, exit.status()) {
            let most = self.args.restarts;
            self.output
                .report(format!("rank {rank} (pid {pid}) {exit}; restart {number} of {most}"));
            // If only a wrapper has died, its program would stay in the group beside the new one.
            let _ = process::kill_process_group(pid, Signal::KILL);
            return self.start(rank, true);
        }
        if exit.status() != 0 {
            let order = if self.failure.is_none() { "first failure:" } else { "then" };
            self.output.report(format!("{order} rank {rank} (pid {pid}) {exit}"));
            self.failure.get_or_insert(exit.status());
            self.begin_ending();
        }
        Ok(())
    }

    fn begin_ending(&mut self) {
        if let JobPhase::Running = self.phase {
            self.phase = JobPhase::Grace { terminate_at: Instant::now() + self.args.grace };
        }
    }

    /// Moves to the next phase if the current one's time is up.
    fn escalate(&mut self) {
        let now = Instant::now();
        let (signal, next) = match self.phase {
            JobPhase::Grace { terminate_at } if now >= terminate_at => {
                (Signal::TERM, JobPhase::Terminated { kill_at: now + self.args.grace })
            }
            JobPhase::Terminated { kill_at } if now >= kill_at => (Signal::KILL, JobPhase::Killed),
            _ => return,
        };
        for rank in self.ranks.keys() {
            let name = signals::name(signal.as_raw());
            self.output.report(format!("sending {name} to rank {rank}"));
        }
        self.signal_ranks(signal);
        self.phase = next;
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
