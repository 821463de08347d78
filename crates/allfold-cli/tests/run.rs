//! `allfold run`: arguments, environment and output. The ranks are shell scripts.

mod common;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use common::{allfold, expect};

fn run(ranks: usize, script: &str) -> Command {
    let mut command = allfold(&format!("run -n {ranks} -- sh -c"));
    command.arg(script);
    command
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
}

#[test]
fn each_rank_learns_its_place() {
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR";
    let (stdout, stderr) = expect(0, run(3, script).env("RANK", "9"));
    assert_eq!(
        sorted_lines(&stdout),
        ["[0] 0 3 0 3 127.0.0.1", "[1] 1 3 1 3 127.0.0.1", "[2] 2 3 2 3 127.0.0.1"]
    );
    assert_eq!(stderr, "");
}

#[test]
fn bound_ranks_share_out_the_cpus_and_learn_their_number_of_cores() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let script = "echo $(taskset -p $$ | cut -d: -f2) $OMP_NUM_THREADS";
    let shares = |ranks: usize, threads: &str| {
        let mut command = allfold(&format!("run -n {ranks} --bind --no-label -- sh -c"));
        expect(0, command.arg(script).env("OMP_NUM_THREADS", threads)).0
    };
    let one_cpu_each = shares(allowed, "");
    assert_eq!(one_cpu_each.lines().collect::<HashSet<_>>().len(), allowed, "{one_cpu_each}");
    assert!(one_cpu_each.lines().all(|line| line.ends_with(" 1")), "{one_cpu_each}");
    assert_eq!(shares(1, "7"), expect(0, run(1, script).env("OMP_NUM_THREADS", "7")).0[4..]);
}

#[test]
fn ranks_share_a_port_and_a_job_name_that_no_other_job_has() {
    let names = [(); 2].map(|()| {
        let script = "echo $ALLFOLD_JOB $MASTER_PORT";
        let (stdout, _) = expect(0, run(3, script).env("ALLFOLD_JOB", "inherited"));
        let seen: HashSet<_> = stdout.lines().map(|line| &line["[0] ".len()..]).collect();
        assert_eq!(seen.len(), 1, "{stdout}");
        let (name, port) = seen.iter().next().unwrap().split_once(' ').unwrap();
        assert_ne!(port.parse::<u16>().unwrap(), 0);
        name.to_owned()
    });
    assert_ne!(names[0], names[1]);
}

#[test]
fn arguments_reach_the_command_untouched() {
    let mut command = allfold("run -n 1 printf <%s> -n --grace -- --help");
    let (stdout, _) = expect(0, command.args(["two words", ""]));
    assert_eq!(stdout, "[0] <-n><--grace><--><--help><two words><>\n");
}

#[test]
fn only_rank_zero_reads_stdin() {
    let input = File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap();
    let script = "[ -f /dev/stdin ] && head -n 1 || wc -c";
    let (stdout, _) = expect(0, run(2, script).stdin(input));
    assert_eq!(sorted_lines(&stdout), ["[0] [package]", "[1] 0"]);
}

#[test]
fn stdout_and_stderr_stay_apart() {
    let (stdout, stderr) = expect(0, &mut run(2, "echo out; echo err >&2"));
    assert_eq!(sorted_lines(&stdout), ["[0] out", "[1] out"]);
    assert_eq!(sorted_lines(&stderr), ["[0] err", "[1] err"]);
}

#[test]
fn any_bytes_pass_and_the_last_line_is_finished() {
    let output = run(1, r"printf '\377\000\r\n\nlast'").output().unwrap();
    assert_eq!(output.stdout, b"[0] \xff\0\r\n[0] \n[0] last\n");
}

#[test]
fn no_label_leaves_the_output_alone() {
    let (stdout, _) = expect(0, &mut allfold("run -n 2 --no-label printf x"));
    assert_eq!(stdout, "xx");
}

#[test]
fn a_line_written_in_pieces_stays_whole() {
    let (stdout, _) = expect(0, &mut run(2, "printf a$RANK; sleep 0.2; echo b"));
    assert_eq!(sorted_lines(&stdout), ["[0] a0b", "[1] a1b"]);
}

#[test]
fn long_lines_of_both_streams_stay_whole_in_one_pipe() {
    let script = r"line() { head -c 2000000 /dev/zero | tr '\0' $RANK; echo; }
                   line & line >&2; wait";
    let (mut reader, writer) = io::pipe().unwrap();
    let mut job =
        run(3, script).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert!(job.wait().unwrap().success());
    let expected = ["0", "0", "1", "1", "2", "2"].map(|r| format!("[{r}] {}", r.repeat(2_000_000)));
    assert!(sorted_lines(&text) == expected);
}

#[test]
fn a_line_too_long_to_hold_loses_nothing() {
    let (stdout, _) = expect(0, &mut run(1, "head -c 40000000 /dev/zero"));
    assert!(stdout == format!("[0] {}\n", "\0".repeat(40_000_000)));
}

#[test]
fn the_job_outlives_the_reader_of_its_output() {
    let (_, writer) = io::pipe().unwrap();
    let (_, stderr) = expect(0, run(2, "seq 200000 && echo done >&2").stdout(writer));
    assert_eq!(sorted_lines(&stderr), ["[0] done", "[1] done"]);
}

#[test]
fn output_lost_to_a_full_disk_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let (_, stderr) = expect(1, run(2, "echo hello").stdout(Stdio::from(full)));
    assert_eq!(stderr.matches("cannot write the ranks' output").count(), 1, "{stderr}");
}

#[test]
fn bad_command_lines_get_clear_errors() {
    for (words, status, message) in [
        ("run -n 2", 2, "<CMD>"),
        ("run -- true", 2, "--ranks"),
        ("run -n 0 -- true", 2, "from 1 to 4096"),
        ("run -n -1 -- true", 2, "from 1 to 4096"),
        ("run -n 100000 -- true", 2, "from 1 to 4096"),
        ("run -n 2 --grace nan -- true", 2, "expected seconds"),
        ("run -n 2 -- ./no-such", 127, "cannot start \"./no-such\" as rank 0: No such file"),
        ("run -n 2 -- /", 126, "Permission denied"),
    ] {
        let (_, stderr) = expect(status, &mut allfold(words));
        assert!(stderr.contains(message), "{words}: {stderr}");
    }
}

/// The shell stands in for mpiexec. `true` keeps it from replacing itself with the program.
#[test]
fn the_innermost_launcher_counts_or_is_named() {
    let doctor = format!("{} doctor; true", env!("CARGO_BIN_EXE_allfold"));
    let mpiexec = [("PMI_RANK", "1"), ("PMI_SIZE", "2")];
    let (stdout, _) = expect(0, run(1, &doctor).envs(mpiexec));
    assert!(stdout.contains("a job of 1, by RANK and WORLD_SIZE"), "{stdout}");
    let (stdout, _) = expect(0, &mut run(1, &format!("PMI_RANK=1 PMI_SIZE=2 {doctor}")));
    assert!(stdout.contains("WORLD_SIZE=1") && stdout.contains("PMI_SIZE=2"), "{stdout}");
}

#[test]
fn the_launcher_does_without_pidfds() {
    let forbid_pidfds = || {
        let step = |code: u32, k: u32, jt| libc::sock_filter { code: code as u16, jt, jf: 0, k };
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_pidfd_open as u32, 1),
            step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
            step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        rustix::thread::set_no_new_privs(true)?;
        // SAFETY: `program` and its steps outlive the call, which copies them.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    let mut command = run(3, "[ $RANK != 1 ] || exit 7");
    // SAFETY: the hook makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(forbid_pidfds) };
    let (_, stderr) = expect(7, &mut command);
    assert!(stderr.contains("first failure: rank 1"), "{stderr}");
}
