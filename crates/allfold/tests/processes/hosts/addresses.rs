//! How ranks find each other, whatever their hosts' names, interfaces and firewalls.

use std::fs;
use std::net::TcpListener;

use allfold::{ErrorKind, Group};

use super::{TWO_BY_ONE, TWO_BY_TWO, assert_links};
use crate::harness::{Failure, Job, Me, Ranks, STORE_PORT, cases};
use crate::launchers::run_two_jobs;
use crate::network::{UPLINK, ipv4_of, ipv6_of, is_unavailable};
use crate::system::{forbid_ipv6, mount_tmpfs};
use crate::traffic::{self, Mix};

const STORE_BY_NAME: &str = "host0:29500";

fn work(me: &Me, layout: &[usize]) -> Group {
    let world = me.join();
    assert_links(&world, layout);
    traffic::all_reduce(&world, 0, 500_000).unwrap();
    Mix::new(&world, 17).run(20).unwrap();
    world
}

/// From now on, this rank resolves only these names.
fn know_names(names: &[(&str, &str)]) {
    mount_tmpfs(c"/etc", 0, c"").unwrap();
    let lines: String = names.iter().map(|(name, address)| format!("{address} {name}\n")).collect();
    fs::write("/etc/hosts", lines).unwrap();
    fs::write("/etc/nsswitch.conf", "hosts: files\n").unwrap();
    fs::write("/etc/host.conf", "multi on\n").unwrap();
}

#[test]
fn a_hostname_may_resolve_to_loopback_or_to_nothing() {
    if is_unavailable() {
        return;
    }
    for resolves in cases([true, false]) {
        Job::across(TWO_BY_TWO).run(|me| {
            let own = [("host0", "127.0.1.1"), ("host1", "127.0.1.1")];
            know_names(if resolves { &own } else { &[] });
            work(me, TWO_BY_TWO);
        });
    }
}

/// Debian and Ubuntu give each machine's own name the address 127.0.1.1.
#[test]
fn the_name_of_the_store_may_resolve_to_loopback_on_its_own_host() {
    if is_unavailable() {
        return;
    }
    Job::across(TWO_BY_TWO).env("ALLFOLD_STORE", STORE_BY_NAME).run(|me| {
        let address = if TWO_BY_TWO[me.rank] == 0 { "127.0.1.1".into() } else { ipv4_of(0) };
        know_names(&[("host0", &address)]);
        work(me, TWO_BY_TWO);
    });
}

#[test]
fn a_store_that_cannot_be_reached_is_named_with_the_addresses_tried() {
    if is_unavailable() {
        return;
    }
    let job = Job::across(&[1]).env("RANK", "1").env("WORLD_SIZE", "2");
    let job = job.env("ALLFOLD_STORE", STORE_BY_NAME).env("ALLFOLD_TIMEOUT", "500ms");
    let mut ranks = job.start(|me| {
        know_names(&[("host0", &ipv4_of(0)), ("host0", &ipv6_of(0))]);
        me.report(Group::from_env());
    });
    let Failure { text, .. } = ranks.hear(0);
    assert!(text.contains(&ipv4_of(0)) && text.contains(&ipv6_of(0)), "{text}");
}

#[test]
fn a_peer_that_cannot_be_reached_is_named_with_the_addresses_tried() {
    if is_unavailable() {
        return;
    }
    let job =
        Job::across(TWO_BY_ONE).with_network(|network| network.open_only(&STORE_PORT.to_string()));
    let job = job.env("ALLFOLD_TIMEOUT", "2s").env("ALLFOLD_HEARTBEAT_TIMEOUT", "1s");
    let mut ranks = job.start(|me| _ = me.report(Group::from_env().and_then(|all| all.barrier())));
    let failures: Vec<Failure> = ranks.all().map(|rank| ranks.hear(rank)).collect();
    let is_a_verdict = |kind| matches!(kind, ErrorKind::Unreachable | ErrorKind::Late);
    assert!(failures.iter().all(|failure| is_a_verdict(failure.kind)), "{failures:#?}");
    // Only one of the two dials.
    let has_tried = |rank: usize| failures[rank].text.contains(&ipv4_of(1 - rank));
    assert!(has_tried(0) || has_tried(1), "{failures:#?}");
}

#[test]
fn one_rank_may_prefer_ipv4_and_another_ipv6() {
    if is_unavailable() {
        return;
    }
    for parity in cases([0, 1]) {
        Job::across(&[0, 1, 2, 3]).env("ALLFOLD_STORE", STORE_BY_NAME).run(|me| {
            let address = if me.rank % 2 == parity { ipv4_of(0) } else { ipv6_of(0) };
            know_names(&[("host0", &address)]);
            work(me, &[0, 1, 2, 3]);
        });
    }
}

#[test]
fn the_name_of_the_store_may_resolve_to_ipv6_on_a_kernel_without_it() {
    if is_unavailable() {
        return;
    }
    Job::across(TWO_BY_ONE).env("ALLFOLD_STORE", STORE_BY_NAME).run(|me| {
        know_names(&[("host0", "::1"), ("host0", &ipv4_of(0))]);
        forbid_ipv6();
        me.join().barrier().unwrap();
    });
}

#[test]
fn hosts_may_have_only_ipv6() {
    if is_unavailable() {
        return;
    }
    let job =
        Job::across(TWO_BY_TWO).env("ALLFOLD_STORE", &format!("[{}]:{STORE_PORT}", ipv6_of(0)));
    let script = format!("ip -4 address flush dev {UPLINK}");
    let job =
        job.with_network(|network| network.hosts.iter().for_each(|host| _ = host.shell(&script)));
    job.run(|me| _ = work(me, TWO_BY_TWO));
}

#[test]
fn data_takes_the_interface_that_routes_to_the_store_unless_another_is_named() {
    if is_unavailable() {
        return;
    }
    let choices =
        [("10.0.0.1", "", UPLINK), ("10.1.0.1", "", "side"), ("10.0.0.1", "side", "side")];
    for (store, named, expected) in cases(choices) {
        let job = Job::across(TWO_BY_TWO).with_network(|network| {
            network.add_bridge("side", |host| vec![format!("10.1.0.{}/24", host + 1)]);
        });
        let job = job.env("ALLFOLD_STORE", &format!("{store}:{STORE_PORT}"));
        let ranks = job.env("ALLFOLD_IFNAME", named).start(|me| _ = work(me, TWO_BY_TWO));
        ranks.finish();
        for interface in [UPLINK, "side"] {
            let [received, sent] = ranks.network().hosts[1].traffic(interface);
            let is_used = received.max(sent) > 100_000;
            assert_eq!(is_used, interface == expected, "{interface}: {received} and {sent} bytes");
        }
    }
}

#[test]
fn listeners_take_only_the_addresses_that_peers_are_told() {
    if is_unavailable() {
        return;
    }
    for named in cases(["", "side"]) {
        let side = |host: usize| format!("10.1.0.{}", host + 1);
        let job = Job::across(TWO_BY_ONE).env("ALLFOLD_WARN_AFTER", "1ms");
        let job =
            job.with_network(|it| it.add_bridge("side", |host| vec![format!("{}/24", side(host))]));
        let mut ranks = job.env("ALLFOLD_IFNAME", named).start(|me| {
            me.hold();
            let _world = me.join();
            me.pause();
        });
        let listens_on = |ranks: &Ranks, rank: usize| {
            let listeners = ranks.network().hosts[rank].listeners(ranks.pid(rank));
            let mut ips: Vec<_> = listeners.iter().map(|it| it.ip().to_string()).collect();
            ips.sort();
            ips
        };
        let told = |host| match named {
            "" => vec![ipv4_of(host), ipv6_of(host)],
            _ => vec![side(host)],
        };
        ranks.release([0]);
        ranks.await_stderr(0, "is still forming");
        // `ALLFOLD_STORE` tells them of the first.
        let store = if named.is_empty() { told(0) } else { vec![ipv4_of(0), side(0)] };
        assert_eq!(listens_on(&ranks, 0), store);
        ranks.release([1]);
        ranks.meet();
        ranks.all().for_each(|rank| assert_eq!(listens_on(&ranks, rank), told(rank)));
    }
}

/// Docker gives every host this address. Any user of the caller's host could listen there, and pass
/// the handshake on to a process of theirs on the peer's host.
#[test]
fn an_address_that_the_caller_has_too_is_not_dialled() {
    if is_unavailable() {
        return;
    }
    const SHARED: &str = "172.17.0.1";
    const PORTS: [u16; 2] = [29600, 29601];
    // Routing does not show that the second address of an interface is the host's own.
    let script = format!(
        "ip link add docker0 up type veth peer name inner; ip link set inner up
         ip address add 172.17.0.2/16 dev docker0; ip address add {SHARED}/16 dev docker0"
    );
    for has_another in cases([true, false]) {
        let names = if has_another { format!("docker0,{UPLINK}") } else { "docker0".to_owned() };
        let mut job = Job::across(TWO_BY_ONE).env("ALLFOLD_IFNAME", &names);
        for (rank, port) in PORTS.iter().enumerate() {
            job = job.env_of(rank, "ALLFOLD_PORTS", &port.to_string());
        }
        let job = job.with_network(|it| it.hosts.iter().for_each(|host| _ = host.shell(&script)));
        let mut ranks = job.env("ALLFOLD_HEARTBEAT_TIMEOUT", "5s").start(|me| {
            me.hold();
            match has_another {
                true => me.join().barrier().unwrap(),
                false => _ = me.report(Group::from_env()),
            }
        });
        let others = [0, 1].map(|host| {
            let bind = || TcpListener::bind(("0.0.0.0", PORTS[1 - host])).unwrap();
            ranks.network().hosts[host].visit(bind)
        });
        ranks.release(ranks.all());
        if !has_another {
            for rank in ranks.all() {
                let Failure { text, .. } = ranks.hear(rank);
                assert!(text.contains(SHARED) && text.contains("ALLFOLD_IFNAME"), "{text}");
                assert!(text.contains("this host has"), "{text}");
            }
        }
        ranks.finish();
        for other in others {
            other.set_nonblocking(true).unwrap();
            assert!(other.accept().is_err(), "a rank has connected to its own host");
        }
    }
}

/// Ranks that find rank 0 by torch's variables.
fn with_master(layout: &[usize]) -> Job {
    let job = Job::across(layout).env("ALLFOLD_STORE", "").env("MASTER_ADDR", &ipv4_of(0));
    job.env("MASTER_PORT", "29500")
}

#[test]
fn jobs_with_neighbouring_master_ports_do_not_collide() {
    if is_unavailable() {
        return;
    }
    let mut job = with_master(&[0, 1, 0, 1]).env("WORLD_SIZE", "2");
    for process in [2, 3] {
        job = job.env_of(process, "MASTER_PORT", "29501");
        job = job.env_of(process, "RANK", &(process - 2).to_string());
    }
    let ranks = job.env("ALLFOLD_WARN_AFTER", "1ms").start(|me| {
        me.hold();
        work(me, TWO_BY_ONE);
    });
    let bind = |port| TcpListener::bind(("0.0.0.0", port)).unwrap();
    let _torch_stores = ranks.network().hosts[0].visit(|| [29500, 29501].map(bind));
    ranks.release([0, 2]);
    [0, 2].into_iter().for_each(|process| ranks.await_stderr(process, "rank 1 did not join"));
    ranks.release([1, 3]);
    ranks.finish();
}

#[test]
fn two_jobs_with_one_master_and_one_secret_keep_to_themselves() {
    if is_unavailable() {
        return;
    }
    let store = format!("{}:{STORE_PORT}", ipv4_of(0));
    let choices = [("SLURM_JOB_ID", ""), ("SLURM_STEP_ID", ""), ("SLURM_JOB_ID", &store)];
    for (id, store) in cases(choices) {
        let job = with_master(&[0, 1, 0, 1]).env("SLURM_STEP_NUM_TASKS", "2");
        run_two_jobs(job.env("ALLFOLD_STORE", store), id);
    }
}

/// As when `MASTER_ADDR` is a Kubernetes service, which no interface has.
#[test]
fn a_job_on_one_host_waits_for_a_rank_0_that_seems_to_be_elsewhere() {
    if is_unavailable() {
        return;
    }
    let job = with_master(&[0, 0]).env("MASTER_ADDR", &ipv4_of(9)).env("ALLFOLD_SECRET", "");
    let ranks = job.start(|me| {
        if me.rank == 0 {
            me.hold();
        }
        work(me, &[0, 0]);
    });
    ranks.await_stderr(1, "ALLFOLD_SECRET must be set");
    ranks.release([0]);
    ranks.finish();
}

/// A batch script may start one torchrun on each node, each in a step of its own.
#[test]
fn torchrun_pairs_hosts_of_different_slurm_steps() {
    if is_unavailable() {
        return;
    }
    let job = with_master(TWO_BY_TWO).env("LOCAL_WORLD_SIZE", "2");
    let job = job.env("TORCHELASTIC_RUN_ID", "none").env("SLURM_STEP_NUM_TASKS", "1");
    let step = |job: Job, rank| job.env_of(rank, "SLURM_STEP_ID", &TWO_BY_TWO[rank].to_string());
    (0..4).fold(job.env("SLURM_JOB_ID", "7"), step).run(|me| _ = work(me, TWO_BY_TWO));
}

/// mpirun reaches the second host over ssh, and a wrapper exports torch's variables.
#[test]
fn only_the_first_host_of_an_mpirun_may_have_the_schedulers_id() {
    if is_unavailable() {
        return;
    }
    let job = with_master(TWO_BY_ONE).env("OMPI_COMM_WORLD_SIZE", "2").env("PMIX_NAMESPACE", "41");
    job.env_of(0, "PBS_JOBID", "7.server").run(|me| me.join().barrier().unwrap());
}

#[test]
fn each_process_has_one_port_inside_the_range_that_a_firewall_opens() {
    if is_unavailable() {
        return;
    }
    let job = Job::across(TWO_BY_TWO).env("ALLFOLD_PORTS", "29600-29601");
    let job = job.with_network(|network| network.open_only(&format!("{STORE_PORT}, 29600-29601")));
    let mut ranks = job.start(|me| {
        let world = work(me, TWO_BY_TWO);
        let rail = world.subgroup("rail", &[me.rank % 2, me.rank % 2 + 2]).unwrap();
        traffic::all_reduce(&rail, 0, 500_000).unwrap();
        me.pause();
    });
    ranks.meet();
    for rank in ranks.all() {
        let listeners = ranks.network().hosts[TWO_BY_TWO[rank]].listeners(ranks.pid(rank));
        let ports = listeners.iter().map(|address| address.port());
        let mut ports: Vec<_> = ports.filter(|&port| (rank, port) != (0, STORE_PORT)).collect();
        ports.dedup();
        assert!(matches!(ports[..], [29600 | 29601]), "rank {rank} listens on {listeners:?}");
    }
    ranks.release(ranks.all());
    ranks.finish();
}

#[test]
fn hosts_with_one_name_share_no_memory() {
    if is_unavailable() {
        return;
    }
    Job::across(TWO_BY_TWO).hostname("twin").run(|me| _ = work(me, TWO_BY_TWO));
}
