//! How ranks find each other, whatever their hosts' names, interfaces and firewalls.

use std::fs;

use allfold::{ErrorKind, Group};

use super::{TWO_BY_ONE, TWO_BY_TWO, assert_links};
use crate::harness::{Failure, Job, Me, STORE_PORT, cases};
use crate::network::{UPLINK, ipv4_of, ipv6_of, is_unavailable};
use crate::system::mount_tmpfs;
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
    let job = Job::across(TWO_BY_ONE).wired(|network| network.open_only(&STORE_PORT.to_string()));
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
fn hosts_may_have_only_ipv6() {
    if is_unavailable() {
        return;
    }
    let job =
        Job::across(TWO_BY_TWO).env("ALLFOLD_STORE", &format!("[{}]:{STORE_PORT}", ipv6_of(0)));
    let script = format!("ip -4 address flush dev {UPLINK}");
    let job = job.wired(|network| network.hosts.iter().for_each(|host| _ = host.shell(&script)));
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
        let job = Job::across(TWO_BY_TWO).wired(|network| {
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
fn each_process_has_one_listener_inside_the_range_that_a_firewall_opens() {
    if is_unavailable() {
        return;
    }
    let job = Job::across(TWO_BY_TWO).env("ALLFOLD_PORTS", "29600-29601");
    let job = job.wired(|network| network.open_only(&format!("{STORE_PORT}, 29600-29601")));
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
        let ports: Vec<_> = ports.filter(|&port| (rank, port) != (0, STORE_PORT)).collect();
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
