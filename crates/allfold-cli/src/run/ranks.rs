//! The rank processes: starting them, signalling them, and learning how they end.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Signal};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::sched_setaffinity;

use super::exit_reason::ExitReason;
use crate::binding::Share;

pub fn random_job_name() -> Result<String> {
    let mut job = [0; 16];
    getrandom(&mut job, GetRandomFlags::empty()).context("cannot draw a name for the job")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(job)))
}

/// The variables that all ranks of one job share.
pub fn job_environment(job: &str, size: usize) -> Vec<(&'static str, String)> {
    let mut variables = vec![
        ("ALLFOLD_JOB", job.to_owned()),
        ("WORLD_SIZE", size.to_string()),
        ("LOCAL_WORLD_SIZE", size.to_string()),
    ];
    // Only torch needs the port, so a machine without loopback still runs other jobs.
    if let Ok(free) = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|l| l.local_addr()) {
        variables.push(("MASTER_ADDR", free.ip().to_string()));
        variables.push(("MASTER_PORT", free.port().to_string()));
    }
    // Python holds back what it prints to a pipe, and loses it when it is terminated.
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        variables.push(("PYTHONUNBUFFERED", "1".into()));
    }
    variables
}

/// Has the process run on its share of the cores alone.
pub fn bind(command: &mut Command, share: &Share, ranks: usize) -> io::Result<()> {
    // This counts a cgroup's quota, which a rank cannot see once it has fewer CPUs than that.
    let usable = std::thread::available_parallelism()?.get();
    let threads = share.cores.min(usable / ranks).max(1);
    for (name, value) in [("OMP_NUM_THREADS", threads), ("ALLFOLD_CORES", usable)] {
        if std::env::var_os(name).is_none_or(|it| it.is_empty()) {
            command.env(name, value.to_string());
        }
    }
    let cpus = share.cpu_set();
    // SAFETY: the closure makes one system call, so it is sound between fork and exec.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &cpus)?)) };
    Ok(())
}

/// Starts `command` as `rank`, in a process group of its own. The kernel kills it if we die.
pub fn spawn(mut command: Command, rank: usize) -> io::Result<Child> {
    command.env("RANK", rank.to_string()).env("LOCAL_RANK", rank.to_string()).process_group(0);
    if rank != 0 {
        command.stdin(Stdio::null());
    }
    let supervisor = process::getpid();
    let die_with_supervisor = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(supervisor) {
            return Err(Errno::SRCH.into());
        }
        Ok(())
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks, so it is
    // sound between fork and exec.
    unsafe { command.pre_exec(die_with_supervisor) };
    command.spawn()
}

pub struct RankProcess {
    pub pid: Pid,
    /// Becomes readable when the process ends. Without one, the exit shows only when it is reaped.
    pub pidfd: Option<OwnedFd>,
    /// Set when the process is reaped.
    pub exit: Option<ExitReason>,
}

impl RankProcess {
    pub fn watch(child: &Child) -> Self {
        let pid = Pid::from_child(child);
        Self { pid, pidfd: process::pidfd_open(pid, PidfdFlags::empty()).ok(), exit: None }
    }

    /// Signals the rank's process group, as a terminal would, so that a wrapper script doesn't
    /// keep the signal from the program.
    pub fn signal(&self, signal: Signal) {
        // Once the rank is reaped, its pid may be someone else's.
        if self.exit.is_some() {
            return;
        }
        let _ = process::kill_process_group(self.pid, signal);
        let left_its_group = process::getpgid(Some(self.pid)) != Ok(self.pid);
        if left_its_group {
            let _ = process::kill_process(self.pid, signal);
        }
    }
}
