//! `allfold run`: failures, signals and orphans. The ranks are shell scripts.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// Every script calls `ready` once it is set up, with the pids of the helpers that it started.
/// `idle` waits in a way that lets traps run.
const PRELUDE: &str = r#"
    ready() { echo $PPID $$ "$@"; }
    idle() { while :; do sleep 0.05 & wait; done; }
"#;

/// Starts a child, a child in another session, and a daemon whose parent is gone.
const WITH_HELPERS: &str = r#"
    sleep 600 & child=$!
    setsid sleep 600 & detached=$!
    daemon=$(setsid sleep 600 >/dev/null 2>&1 & echo $!)
    trap 'exit 0' USR1
    ready $child $detached $daemon
    wait
"#;

struct Job {
    foreground: Child,
    stdout: BufReader<ChildStdout>,
    supervisor: Pid,
    ranks: Vec<Pid>,
    helpers: Vec<Pid>,
}

impl Job {
    fn start(ranks: usize, grace_s: f64, script: &str) -> Self {
        // The tests themselves may run under nohup.
        Self::start_under(&["env", "--default-signal=HUP"], ranks, grace_s, script)
    }

    /// Returns when every rank is ready.
    fn start_under(wrapper: &[&str], ranks: usize, grace_s: f64, script: &str) -> Self {
        let mut foreground = Command::new(wrapper[0])
            .args(&wrapper[1..])
            .args([env!("CARGO_BIN_EXE_allfold"), "run"])
            .args([format!("--ranks={ranks}"), format!("--grace={grace_s}")])
            .stdin(Stdio::null())
            .args(["--", "sh", "-c", &format!("{PRELUDE}{script}")])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let mut stdout = BufReader::new(foreground.stdout.take().unwrap());
        let mut lines: Vec<_> = (&mut stdout).lines().take(ranks).map(Result::unwrap).collect();
        lines.sort();
        let pid = |word: &str| Pid::from_raw(word.parse().unwrap()).unwrap();
        let pids: Vec<Vec<Pid>> =
            lines.iter().map(|line| line.split(' ').skip(1).map(pid).collect()).collect();
        Self {
            foreground,
            stdout,
            supervisor: pids[0][0],
            ranks: pids.iter().map(|pids| pids[1]).collect(),
            helpers: pids.iter().flat_map(|pids| &pids[2..]).copied().collect(),
        }
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.foreground)
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    fn leftovers(&self) -> Vec<Pid> {
        let all = self.ranks.iter().chain(&self.helpers).chain([&self.supervisor]);
        all.copied().filter(|&pid| is_running(pid)).collect()
    }

    /// Asserts that the launcher exits with `status` and leaves nothing behind. Returns the rest
    /// of stdout, and stderr.
    #[track_caller]
    fn expect(mut self, status: i32) -> (String, String) {
        eventually("the launcher exits", || self.foreground.try_wait().unwrap().is_some());
        assert_eq!(self.leftovers(), []);
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.stdout.read_to_string(&mut stdout).unwrap();
        self.foreground.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        assert_eq!(self.foreground.wait().unwrap().code(), Some(status), "{stderr}");
        (stdout, stderr)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.foreground.kill();
        let _ = self.foreground.wait();
    }
}

fn state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

fn is_running(pid: Pid) -> bool {
    !matches!(state(pid), None | Some('Z' | 'X'))
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out until {what}");
        sleep(Duration::from_millis(5));
    }
}

fn stop(pid: Pid) {
    kill_process(pid, Signal::STOP).unwrap();
    eventually("the process stops", || state(pid) == Some('T'));
}

#[test]
fn a_failed_rank_is_named_and_gives_its_status() {
    let job = Job::start(3, 0.1, "trap 'exit 7' USR1; ready; idle");
    let pid = job.ranks[1];
    kill_process(pid, Signal::USR1).unwrap();
    let (_, stderr) = job.expect(7);
    let report = format!("allfold: first failure: rank 1 (pid {pid}) exited with code 7\n");
    assert!(stderr.starts_with(&report), "{stderr}");
}

#[test]
fn the_first_failure_is_the_first_in_time() {
    let job = Job::start(3, 600.0, "trap 'exit 1' USR1; ready; idle");
    // The supervisor sleeps through all three ends, as it may on a busy machine.
    stop(job.supervisor);
    for (rank, signal) in [(2, Signal::KILL), (0, Signal::USR1), (1, Signal::USR1)] {
        kill_process(job.ranks[rank], signal).unwrap();
        eventually("the rank ends", || !is_running(job.ranks[rank]));
    }
    kill_process(job.supervisor, Signal::CONT).unwrap();
    let report = format!("first failure: rank 2 (pid {}) was killed by SIGKILL", job.ranks[2]);
    let (_, stderr) = job.expect(137);
    assert!(stderr.contains(&report), "{stderr}");
}

#[test]
fn survivors_have_time_for_their_verdicts() {
    let job = Job::start(2, 600.0, "trap 'sleep 0.3; echo verdict; exit 1' USR1; ready; idle");
    kill_process(job.ranks[0], Signal::KILL).unwrap();
    eventually("the rank is reaped", || state(job.ranks[0]).is_none());
    kill_process(job.ranks[1], Signal::USR1).unwrap();
    assert_eq!(job.expect(137).0, "[1] verdict\n");
}

#[test]
fn survivors_are_terminated_and_then_killed_even_if_stopped() {
    let script = "[ $RANK = 2 ] && trap '' TERM; ready; exec sleep 600";
    let job = Job::start(3, 2.0, script);
    let pids = job.ranks.clone();
    stop(pids[1]);
    stop(pids[2]);
    kill_process(pids[0], Signal::HUP).unwrap();
    let (_, stderr) = job.expect(129);
    for (rank, signal) in [(1, "SIGTERM"), (2, "SIGKILL")] {
        let report = format!("rank {rank} (pid {}) was killed by {signal}", pids[rank]);
        assert!(stderr.contains(&report), "{stderr}");
    }
}

#[test]
fn a_rank_that_succeeds_early_ends_nothing() {
    let job = Job::start(2, 0.0, "ready; [ $RANK = 0 ] || sleep 0.5");
    assert_eq!(job.expect(0).1, "");
}

#[test]
fn signals_reach_every_rank() {
    for (name, signal) in [
        ("HUP", Signal::HUP),
        ("INT", Signal::INT),
        ("QUIT", Signal::QUIT),
        ("TERM", Signal::TERM),
        ("USR1", Signal::USR1),
        ("USR2", Signal::USR2),
    ] {
        let job = Job::start(2, 600.0, &format!("trap 'echo caught; exit 0' {name}; ready; idle"));
        job.signal(signal);
        assert_eq!(job.expect(0).0.matches("caught").count(), 2, "{name}");
    }
}

#[test]
fn an_interrupt_ends_ranks_that_ignore_it() {
    let job = Job::start(2, 0.1, "trap '' INT TERM; ready; exec sleep 600");
    job.signal(Signal::INT);
    job.expect(137);
}

#[test]
fn a_hangup_under_nohup_ends_nothing() {
    let job = Job::start_under(&["nohup"], 2, 0.0, "ready; sleep 0.5");
    job.signal(Signal::HUP);
    job.expect(0);
}

#[test]
fn the_whole_job_suspends_and_resumes() {
    let job = Job::start(2, 600.0, "ready; exec sleep 600");
    let all = [job.pid(), job.ranks[0], job.ranks[1]];
    job.signal(Signal::TSTP);
    eventually("all stop", || all.iter().all(|&pid| state(pid) == Some('T')));
    job.signal(Signal::CONT);
    eventually("all go on", || all.iter().all(|&pid| state(pid) == Some('S')));
    job.signal(Signal::TERM);
    job.expect(143);
}

#[test]
fn a_reader_that_never_reads_does_not_keep_the_job_alive() {
    let job = Job::start(1, 0.1, "ready; exec yes");
    // It sleeps only when every pipe is full.
    eventually("the rank blocks", || {
        fs::read_to_string(format!("/proc/{}/stat", job.ranks[0])).unwrap().contains("(yes) S")
    });
    job.signal(Signal::TERM);
    job.expect(143);
}

#[test]
fn a_job_that_succeeds_leaves_no_orphan() {
    let job = Job::start(2, 600.0, WITH_HELPERS);
    assert_eq!(job.leftovers().len(), 9);
    for &rank in &job.ranks {
        kill_process(rank, Signal::USR1).unwrap();
    }
    let (_, stderr) = job.expect(0);
    assert!(stderr.contains("killing the processes that the ranks left running"), "{stderr}");
}

#[test]
fn killing_the_launchers_process_group_leaves_no_orphan() {
    let job = Job::start(2, 600.0, WITH_HELPERS);
    stop(job.ranks[1]);
    kill_process_group(job.pid(), Signal::KILL).unwrap();
    eventually("all are gone", || job.leftovers().is_empty());
}

#[test]
fn killing_the_supervisor_leaves_no_orphan() {
    let job = Job::start(2, 600.0, WITH_HELPERS);
    kill_process(job.supervisor, Signal::KILL).unwrap();
    let (_, stderr) = job.expect(137);
    assert!(stderr.contains("supervisor"), "{stderr}");
}

#[test]
fn killing_both_launcher_processes_leaves_no_rank() {
    let job = Job::start(2, 600.0, "ready; exec sleep 600");
    stop(job.pid());
    kill_process(job.supervisor, Signal::KILL).unwrap();
    job.signal(Signal::KILL);
    eventually("all are gone", || job.leftovers().is_empty());
}
