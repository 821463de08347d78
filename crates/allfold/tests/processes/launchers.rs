//! Finding rank 0 from a launcher's variables, and over TCP. All of it stays on loopback.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use allfold::ErrorKind::{Invalid, Late, System};
use allfold::{Group, Op};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::ClockId;

use crate::harness::{Job, Me, cases, eventually, sleep_ms};
use crate::{system, traffic};

fn free_port() -> u16 {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port()
}

/// With none of the variables that the harness sets, or that a launcher around the tests might.
fn bare(size: usize) -> Job {
    let names = ["RANK", "WORLD_SIZE", "ALLFOLD_JOB", "MASTER_ADDR", "MASTER_PORT"];
    names.iter().fold(Job::of(size), |job, name| job.env(name, ""))
}

fn numbered(job: Job, name: &str, size: usize) -> Job {
    (0..size).fold(job, |job, rank| job.env_of(rank, name, &rank.to_string()))
}

fn srun(size: usize, nodes: &str, list: &str) -> Job {
    numbered(bare(size), "SLURM_PROCID", size)
        .env("SLURM_STEP_NUM_TASKS", &size.to_string())
        .env("SLURM_STEP_NUM_NODES", nodes)
        .env("SLURM_STEP_NODELIST", list)
        .env("SLURM_JOB_ID", &fastrand::u32(..).to_string())
        .env("SLURM_STEP_ID", "0")
}

/// Only rank 0 spells the address so, which keeps the others off its Unix socket.
fn over_tcp(size: usize, port: u16) -> Job {
    Job::of(size)
        .env("ALLFOLD_JOB", "")
        .env("ALLFOLD_SECRET", "the job's secret")
        .env("ALLFOLD_STORE", &format!("127.0.0.1:{port}"))
        .env_of(0, "ALLFOLD_STORE", &format!("localhost:{port}"))
}

fn work(me: &Me) {
    let world = me.join();
    assert_eq!(world.rank(), me.rank);
    traffic::all_reduce(&world, 0, 100).unwrap();
}

fn tcp_sockets(pid: u32) -> Vec<String> {
    let sockets = system::sockets(pid);
    ["tcp", "tcp6"].iter().flat_map(|table| system::socket_rows(table, &sockets)).collect()
}

#[test]
fn ranks_meet_over_tcp_again_and_again() {
    for tls in cases(["0", "1"]) {
        over_tcp(3, free_port()).env("ALLFOLD_TLS", tls).run(|me| (0..3).for_each(|_| work(me)));
    }
}

#[test]
fn actors_pass_their_rank_and_the_address_themselves() {
    let job = bare(3).env("TEST_ADDRESS", &format!("127.0.0.1:{}", free_port()));
    job.run(|me| {
        let address = std::env::var("TEST_ADDRESS").unwrap();
        let world = Group::builder().rank(me.rank).size(3).store_address(&address).build();
        traffic::all_reduce(&world.unwrap(), 0, 100).unwrap();
    });
}

#[test]
fn a_rank_that_disagrees_is_refused_and_the_job_goes_on() {
    let wrong =
        [("ALLFOLD_SECRET", "a guess", "another secret"), ("ALLFOLD_TLS", "1", "ALLFOLD_TLS")];
    for (name, value, why) in cases(wrong) {
        let job = over_tcp(3, free_port()).env("WORLD_SIZE", "2").env_of(2, "RANK", "1");
        let mut ranks = job.env_of(2, name, value).start(|me| match me.rank {
            0 => work(me),
            1 => {
                me.hold();
                work(me);
            }
            _ => _ = me.report(Group::from_env()),
        });
        let failures = ranks.expect([2], Invalid, &[], &["rank 0 refused this rank", why]);
        assert!(!failures[0].text.contains("a guess"));
        ranks.release([1]);
        ranks.finish();
    }
}

fn connect_to(port: u16) -> TcpStream {
    let mut stream = None;
    eventually("rank 0 listens", || {
        stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok();
        stream.is_some()
    });
    stream.unwrap()
}

#[test]
fn junk_and_a_flood_of_silence_do_not_stop_a_start() {
    // With 48 descriptors, the flood is also more than rank 0 can hold.
    for descriptors in cases([1024, 48]) {
        let port = free_port();
        let ranks = over_tcp(2, port).start(|me| {
            match me.rank {
                0 => limit_descriptors(descriptors),
                _ => me.hold(),
            }
            work(me);
        });
        let mut junk = connect_to(port);
        junk.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        assert!(!matches!(junk.read(&mut [0]), Ok(1)));
        let _flood: Vec<_> = (0..300).map(|_| connect_to(port)).collect();
        ranks.release([1]);
        ranks.finish();
    }
}

fn limit_descriptors(count: u64) {
    let limit = Rlimit { current: Some(count), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
}

#[test]
fn slurm_on_one_node_needs_no_secret_and_no_port() {
    for has_pmi in cases([false, true]) {
        let mut job = srun(3, "1", "localhost").env("ALLFOLD_WARN_AFTER", "1ms");
        if has_pmi {
            job = numbered(job, "PMI_RANK", 3).env("PMI_SIZE", "3");
        }
        let ranks = job.start(|me| {
            me.hold();
            work(me);
        });
        ranks.release([0]);
        ranks.await_stderr(0, "ranks 1-2 did not join");
        assert_eq!(tcp_sockets(ranks.pid(0)), [""; 0]);
        ranks.release([1, 2]);
        ranks.finish();
    }
}

/// Processes 0 and 1 are one job, and 2 and 3 another. Only the variable `id` tells them apart.
pub fn run_two_jobs(job: Job, id: &str) {
    let job = job.env("ALLFOLD_JOB", "").env("WORLD_SIZE", "2").env("ALLFOLD_WARN_AFTER", "300ms");
    let place = |job: Job, process: usize| {
        let job = job.env_of(process, "RANK", &(process % 2).to_string());
        job.env_of(process, id, &(process / 2).to_string())
    };
    let ranks = (0..4).fold(job, place).start(|me| {
        me.hold();
        let mut sum = [[1, 100][me.rank / 2]];
        me.join().all_reduce(&mut sum, Op::Sum).unwrap();
        assert_eq!(sum, [[2, 200][me.rank / 2]]);
    });
    ranks.release([0, 3]);
    for process in [0, 3] {
        let has_spoken = || !ranks.stderr(process).is_empty();
        eventually("the rank warns, or adds the other job's data", has_spoken);
        assert!(ranks.stderr(process).contains(&format!("{id}={}", process / 2)));
    }
    ranks.release([1, 2]);
    ranks.finish();
}

#[test]
fn two_jobs_with_one_master_port_keep_to_themselves() {
    let port = free_port();
    for (id, address) in cases([
        ("SLURM_JOB_ID", String::new()),
        ("SLURM_STEP_ID", String::new()),
        ("PMIX_NAMESPACE", String::new()),
        ("SLURM_JOB_ID", format!("localhost:{port}")),
    ]) {
        let job = Job::here(4).env("MASTER_ADDR", "127.0.0.1").env("ALLFOLD_STORE", &address);
        let job = job.env("OMPI_COMM_WORLD_SIZE", if id == "PMIX_NAMESPACE" { "2" } else { "" });
        run_two_jobs(job.env("MASTER_PORT", &port.to_string()), id);
    }
}

fn mpiexec(job: Job, rank: &str) -> Job {
    numbered(job, rank, 2).env("MPI_LOCALNRANKS", "2")
}

#[test]
fn a_launcher_of_two_ranks_never_gives_two_groups_of_one() {
    let inherited = || Job::here(2).env("RANK", "0").env("WORLD_SIZE", "1");
    let open_mpi = numbered(inherited(), "OMPI_COMM_WORLD_RANK", 2);
    for (job, words) in cases([
        (mpiexec(inherited(), "PMI_RANK").env("PMI_SIZE", "2"), ["WORLD_SIZE=1", "PMI_SIZE=2"]),
        (open_mpi.env("OMPI_COMM_WORLD_SIZE", "2"), ["WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=2"]),
        (
            srun(2, "1", "localhost").env("RANK", "0").env("WORLD_SIZE", "1"),
            ["WORLD_SIZE=1", "SLURM_STEP_NUM_TASKS=2"],
        ),
        (mpiexec(bare(2), "PMI_ID"), ["PMI_ID", "-pmi-port"]),
        (mpiexec(inherited(), "PMI_ID"), ["WORLD_SIZE=1", "PMI_ID"]),
        (bare(2).env("PMIX_RANK", "1"), ["PMIX_RANK=1", "set RANK and WORLD_SIZE"]),
        (inherited().env("PMIX_RANK", "1"), ["PMIX_RANK=1", "LOCAL_WORLD_SIZE=1"]),
        (inherited().env("MV2_COMM_WORLD_RANK", "1"), ["MV2_COMM_WORLD_RANK=1", "cannot read"]),
    ]) {
        job.start(|me| _ = me.report(Group::from_env())).expect(0..2, Invalid, &[], &words);
    }
}

#[test]
fn groups_of_one_can_be_asked_for_under_an_unknown_launcher() {
    let job = Job::here(1).env("PMIX_RANK", "1").env("LOCAL_WORLD_SIZE", "1");
    job.run(|me| assert_eq!(me.join().size(), 1));
}

#[test]
fn torchrun_may_start_any_number_of_ranks_under_srun_or_mpirun() {
    let outer = [
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["PMI_RANK", "PMI_SIZE"],
    ];
    for (names, size) in cases(outer.into_iter().flat_map(|names| [(names, 1), (names, 3)])) {
        let job = Job::here(size).env("ALLFOLD_JOB", "").env("LOCAL_WORLD_SIZE", &size.to_string());
        let job = job.env("TORCHELASTIC_RUN_ID", &fastrand::u64(..).to_string());
        job.env(names[0], "1").env(names[1], "2").run(|me| assert_eq!(me.join().size(), size));
    }
}

#[test]
fn a_rank_that_waits_for_others_keeps_its_connection_to_the_store_alive() {
    let job = over_tcp(2, free_port()).env("WORLD_SIZE", "3");
    let ranks = job.start(|me| _ = me.report(Group::from_env()));
    // The kind of a socket's timer is in the sixth column.
    let has_keepalive = |row: &String| row.split_whitespace().nth(5).unwrap().starts_with("02:");
    for rank in ranks.all() {
        eventually("the timer runs", || tcp_sockets(ranks.pid(rank)).iter().any(has_keepalive));
    }
}

#[test]
fn a_batch_script_is_a_group_of_one() {
    let job = bare(1).env("SLURM_PROCID", "0").env("SLURM_NTASKS", "8").env("SLURM_JOB_ID", "7");
    job.run(|me| assert_eq!(me.join().size(), 1));
}

#[test]
fn ranks_on_several_hosts_work_out_where_rank_0_is() {
    let port = free_port();
    let slurm = || srun(2, "2", "127.0.0.[1-2,9],other").env("ALLFOLD_PORTS", &port.to_string());
    let torchrun = || {
        let job = Job::of(2).env("ALLFOLD_JOB", "").env("LOCAL_WORLD_SIZE", "1");
        let job = job.env("MASTER_ADDR", "127.0.0.1").env("ALLFOLD_PORTS", &port.to_string());
        job.env_of(0, "TORCHELASTIC_RESTART_COUNT", "1")
    };
    for job in cases([slurm(), torchrun()]) {
        let job = job.env("ALLFOLD_SECRET", "the job's secret").env("ALLFOLD_WARN_AFTER", "100ms");
        let ranks = job.start(|me| {
            me.hold();
            work(me);
        });
        ranks.release([1]);
        ranks.await_stderr(1, &format!("at 127.0.0.1:{port} ("));
        ranks.release([0]);
        ranks.finish();
    }
}

#[test]
fn several_hosts_need_a_secret_and_an_address() {
    let mpirun = || {
        numbered(bare(2), "OMPI_COMM_WORLD_RANK", 2)
            .env("OMPI_COMM_WORLD_SIZE", "2")
            .env("OMPI_COMM_WORLD_LOCAL_SIZE", "1")
    };
    for (job, words) in cases([
        (srun(2, "2", "node[1-2].invalid"), ["SLURM_STEP_NUM_NODES=2", "ALLFOLD_SECRET"]),
        (srun(2, "2", "node[1-2"), ["SLURM_STEP_NODELIST", "expected a list of nodes"]),
        (mpirun(), ["OMPI_COMM_WORLD_LOCAL_SIZE=1", "ALLFOLD_STORE"]),
        (mpirun().env("ALLFOLD_STORE", "node.invalid:5000"), ["node.invalid", "ALLFOLD_SECRET"]),
    ]) {
        job.start(|me| _ = me.report(Group::from_env())).expect(0..2, Invalid, &[], &words);
    }
}

#[test]
fn a_missing_rank_is_named_over_tcp() {
    let job = over_tcp(2, free_port()).env("WORLD_SIZE", "4").env("ALLFOLD_WARN_AFTER", "1ms");
    let mut ranks = job.env_of(1, "ALLFOLD_TIMEOUT", "1s").start(|me| {
        me.hold();
        me.report(Group::from_env());
    });
    ranks.release([0]);
    ranks.await_stderr(0, "is still forming");
    ranks.release([1]);
    ranks.expect(0..2, Late, &[2, 3], &["ranks 2-3 did not join"]);
}

#[test]
fn a_taken_port_is_named() {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = taken.local_addr().unwrap().port();
    let job = over_tcp(1, port).env("WORLD_SIZE", "2").env("ALLFOLD_TIMEOUT", "200ms");
    let mut ranks = job.start(|me| _ = me.report(Group::from_env()));
    ranks.expect([0], System, &[], &[&port.to_string(), "is taken", "ALLFOLD_STORE"]);
}

/// Another job's store holds it for as long as that job's ranks take to start.
#[test]
fn a_taken_port_is_waited_for() {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let ranks = over_tcp(2, taken.local_addr().unwrap().port()).start(work);
    ranks.await_stderr(0, "is taken");
    drop(taken);
    ranks.finish();
}

#[test]
fn a_rank_0_with_no_descriptor_left_waits_without_spinning() {
    let port = free_port();
    let job = over_tcp(1, port).env("WORLD_SIZE", "2");
    let mut ranks = job.start(|me| {
        let forming = std::thread::spawn(Group::from_env);
        eventually("the store listens", || !tcp_sockets(std::process::id()).is_empty());
        let spare = std::fs::File::open("/dev/null").unwrap();
        limit_descriptors(64);
        let _all: Vec<_> = std::iter::from_fn(|| spare.try_clone().ok()).collect();
        me.pause();
        let before = system::clock(ClockId::ProcessCPUTime);
        sleep_ms(500);
        assert!(!forming.is_finished(), "rank 0 stopped waiting: {:?}", forming.join());
        me.tell((system::clock(ClockId::ProcessCPUTime) - before).as_millis() as u64);
    });
    ranks.meet();
    let _waiting = connect_to(port);
    ranks.release([0]);
    assert!(ranks.hear::<u64>(0) < 100);
}

#[test]
fn a_bad_value_names_its_variable() {
    for (name, value) in cases([
        ("ALLFOLD_STORE", "node1"),
        ("ALLFOLD_STORE", "fd00::1:29400"),
        ("ALLFOLD_STORE", "tcp://node1:29400"),
        ("ALLFOLD_STORE", "node1:0"),
        ("ALLFOLD_PORTS", "29700-29600"),
        ("ALLFOLD_PORTS", "0-70000"),
        ("ALLFOLD_IFNAME", "eth0,,eth1"),
        ("ALLFOLD_TLS", "maybe"),
    ]) {
        let job = Job::of(1).env("WORLD_SIZE", "2").env(name, value);
        job.start(|me| _ = me.report(Group::from_env())).expect([0], Invalid, &[], &[name, value]);
    }
}
