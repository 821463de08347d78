//! What crosses a host's uplink, and over which connections.

use allfold::{Op, Split};

use super::{LAYOUTS, TWO_BY_ONE, TWO_BY_TWO, ranks_on};
use crate::harness::{Job, cases};
use crate::network::{Namespace, UPLINK, is_unavailable};
use crate::traffic;

#[test]
fn data_crosses_each_uplink_once() {
    if is_unavailable() {
        return;
    }
    // Every layout's number of ranks divides it.
    const BYTES: usize = 6_000_000;
    for layout in cases(LAYOUTS) {
        let root = layout.len() - 1;
        let mut ranks = Job::across(layout).start(|me| {
            let (world, mut data) = (me.join(), vec![1u32; BYTES / 4]);
            me.pause();
            world.all_gather(&mut data, Split::Even).unwrap();
            me.pause();
            world.reduce_scatter(&mut data, Op::Sum, Split::Even).unwrap();
            me.pause();
            world.broadcast(&mut data, root).unwrap();
            me.pause();
            world.all_reduce(&mut data, Op::Sum).unwrap();
            me.pause();
        });
        ranks.meet();
        let hosts = ranks.network().hosts.len();
        let block = |host| BYTES / layout.len() * ranks_on(layout, host).len();
        for call in ["all_gather", "reduce_scatter", "broadcast", "all_reduce"] {
            let count = |host: &Namespace| host.traffic(UPLINK);
            let before: Vec<_> = ranks.network().hosts.iter().map(count).collect();
            ranks.release(ranks.all());
            ranks.meet();
            for (host, after) in ranks.network().hosts.iter().map(count).enumerate() {
                let [received, sent] = [0, 1].map(|way| after[way] - before[host][way]);
                let (counted, once) = match call {
                    "all_gather" => (received, BYTES - block(host)),
                    "reduce_scatter" => (sent, BYTES - block(host)),
                    "broadcast" if host == layout[root] => (sent, BYTES),
                    "broadcast" => (received, BYTES),
                    _ => (sent, 2 * BYTES * (hosts - 1) / hosts),
                };
                // Headers and acknowledgements count too.
                let is_once = (once * 9 / 10..once * 11 / 10).contains(&counted);
                assert!(is_once, "{call} on {layout:?}, host {host}: {counted} bytes, not {once}");
            }
        }
        ranks.release(ranks.all());
        ranks.finish();
    }
}

/// Connections that carried data one way only would need a second packet to acknowledge it.
#[test]
fn a_small_all_reduce_costs_one_packet_each_way() {
    if is_unavailable() {
        return;
    }
    const CALLS: usize = 1_000;
    let mut ranks = Job::across(TWO_BY_ONE).start(|me| {
        let world = me.join();
        for calls in [100, CALLS] {
            (0..calls).for_each(|_| traffic::all_reduce(&world, 0, 2).unwrap());
            me.pause();
        }
    });
    ranks.meet();
    let before = ranks.network().hosts[0].packets(UPLINK);
    ranks.release(ranks.all());
    ranks.meet();
    let after = ranks.network().hosts[0].packets(UPLINK);
    let packets = [0, 1].map(|way| after[way] - before[way]);
    println!("{packets:?} packets");
    assert!(packets.iter().all(|&count| count < CALLS * 13 / 10), "{packets:?} packets");
    ranks.release(ranks.all());
    ranks.finish();
}

#[test]
fn heartbeats_do_not_wait_behind_bulk_data() {
    if is_unavailable() {
        return;
    }
    // Each uplink is full for 2.5 s, and a socket's buffer alone holds more than the limit's worth.
    let job = Job::across(TWO_BY_TWO).with_network(|network| network.slow_down("20mbit"));
    job.env("ALLFOLD_HEARTBEAT_TIMEOUT", "700ms").run(|me| {
        let world = me.join();
        traffic::all_reduce(&world, 0, 1_500_000).unwrap();
        world.shutdown().unwrap();
    });
}

#[test]
fn more_connections_open_when_each_is_limited() {
    if is_unavailable() {
        return;
    }
    const BYTES: usize = 16 << 20;
    for (most, expected) in cases([("", 3..=4), ("2", 2..=2), ("1", 1..=1)]) {
        let job = Job::across(TWO_BY_ONE).env("ALLFOLD_CONNECTIONS", most);
        let job = job.with_network(|network| network.slow_down_each_connection("200mbit"));
        let mut ranks = job.start(|me| {
            let world = me.join();
            traffic::all_reduce(&world, 0, BYTES / 4).unwrap();
            me.pause();
        });
        ranks.meet();
        for rank in ranks.all() {
            let sent = ranks.network().hosts[rank].bytes_by_connection(ranks.pid(rank));
            let busy = sent.iter().filter(|&&bytes| bytes > BYTES / 16).count();
            assert!(expected.contains(&busy), "rank {rank} sent {sent:?}, at most {most:?}");
        }
        ranks.release(ranks.all());
        ranks.finish();
    }
}
