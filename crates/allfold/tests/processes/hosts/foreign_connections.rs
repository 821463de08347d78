//! Connections that don't belong to the job are refused, and the job goes on.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use allfold::Group;

use super::TWO_BY_TWO;
use crate::harness::{Failure, Job, Ranks, STORE_PORT, eventually};
use crate::network::{ipv4_of, is_unavailable};
use crate::traffic::Mix;

/// A host, and a port on which it listens.
type ListenAddress = (usize, u16);

/// Where the ranks of a [`TWO_BY_TWO`] job listen, the store included.
fn listeners(ranks: &Ranks) -> Vec<ListenAddress> {
    let listeners_of = |rank: usize| {
        let host = TWO_BY_TWO[rank];
        let listeners = ranks.network().hosts[host].listeners(ranks.pid(rank));
        listeners.into_iter().map(move |address| (host, address.port()))
    };
    let mut listeners: Vec<_> = ranks.all().flat_map(listeners_of).collect();
    // Each has a socket for each of its addresses.
    listeners.dedup();
    listeners
}

/// From the listener's own host, where no firewall is in the way.
fn connect_to(ranks: &Ranks, (host, port): ListenAddress) -> TcpStream {
    ranks.network().hosts[host].visit(|| TcpStream::connect((ipv4_of(host), port)).unwrap())
}

#[track_caller]
fn assert_dropped(mut stream: TcpStream) {
    stream.set_read_timeout(Some(Duration::from_secs(3))).unwrap();
    let outcome = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(_) | Err(ErrorKind::ConnectionReset)), "{stream:?}: {outcome:?}");
}

/// Sends junk to each listener. Returns connections that stay open: silent ones, and stalled ones.
fn send_junk(ranks: &Ranks, listeners: &[ListenAddress]) -> Vec<TcpStream> {
    let mut random = fastrand::Rng::with_seed(18);
    let noise = (0..100_000).map(|_| random.u8(..)).collect();
    let (request, another_version) = (b"GET / HTTP/1.1\r\n\r\n".to_vec(), b"allfold\xff".to_vec());
    let junk = [request, another_version, vec![0; 1000], vec![0xff; 1000], noise];
    let mut lingering = Vec::new();
    for &listener in listeners {
        lingering.extend([connect_to(ranks, listener), connect_to(ranks, listener)]);
        lingering.last().unwrap().write_all(b"a").unwrap();
        drop(connect_to(ranks, listener));
        for bytes in &junk {
            let mut stream = connect_to(ranks, listener);
            // It may be dropped before all is written.
            let _ = stream.write_all(bytes);
            assert_dropped(stream);
        }
    }
    lingering
}

#[test]
fn junk_and_silence_do_not_hold_up_the_start() {
    if is_unavailable() {
        return;
    }
    // The late rank 3 keeps the others at the store. Then the firewall keeps them from connecting.
    let job =
        Job::across(TWO_BY_TWO).with_network(|network| network.open_only(&STORE_PORT.to_string()));
    let ranks = job.start(|me| {
        if me.rank == 3 {
            me.hold();
        }
        let world = me.join();
        Mix::new(&world, 19).run(30).unwrap();
        world.shutdown().unwrap();
    });
    let store = (0, STORE_PORT);
    eventually("the store listens", || listeners(&ranks).contains(&store));
    let _at_the_store = send_junk(&ranks, &[store]);
    ranks.release([3]);
    let own_listeners =
        || listeners(&ranks).into_iter().filter(|&listener| listener != store).collect::<Vec<_>>();
    eventually("all ranks listen", || own_listeners().len() == 4);
    let _at_the_ranks = send_junk(&ranks, &own_listeners());
    ranks.network().mend();
    ranks.finish();
}

#[test]
fn junk_and_silence_do_not_disturb_a_job() {
    if is_unavailable() {
        return;
    }
    let mut ranks = Job::across(TWO_BY_TWO).env("ALLFOLD_HEARTBEAT_TIMEOUT", "2s").start(|me| {
        let world = me.join();
        me.pause();
        Mix::new(&world, 20).run(100).unwrap();
        me.pause();
        let reversed = world.subgroup("reversed", &[3, 2, 1, 0]).unwrap();
        Mix::new(&reversed, 21).run(20).unwrap();
        world.shutdown().unwrap();
    });
    ranks.meet();
    let listeners = listeners(&ranks);
    assert!(listeners.len() >= 4, "{listeners:?}");
    // Data connections open on demand, so they have to get past these.
    let _lingering = send_junk(&ranks, &listeners);
    ranks.release(ranks.all());
    send_junk(&ranks, &listeners);
    ranks.meet();
    ranks.release(ranks.all());
    ranks.finish();
}

#[test]
fn a_rank_with_the_wrong_secret_is_refused_and_the_right_one_joins() {
    if is_unavailable() {
        return;
    }
    // The third process claims to be rank 1.
    let job = Job::across(&[0, 1, 1]).env("WORLD_SIZE", "2").env_of(2, "RANK", "1");
    let mut ranks = job.env_of(2, "ALLFOLD_SECRET", "the secret of another job").start(|me| {
        match me.rank {
            2 => return drop(me.report(Group::from_env())),
            1 => me.hold(),
            _ => {}
        }
        Mix::new(&me.join(), 22).run(20).unwrap();
    });
    let Failure { text, .. } = ranks.hear(2);
    assert!(text.contains("ALLFOLD_SECRET") && !text.contains("of another job"), "{text}");
    ranks.release([1]);
    ranks.finish();
}

#[test]
fn a_store_beyond_loopback_demands_a_secret() {
    if is_unavailable() {
        return;
    }
    let job = Job::across(&[0, 1]).env("ALLFOLD_SECRET", "");
    let mut ranks = job.start(|me| _ = me.report(Group::from_env()));
    ranks.expect(ranks.all(), allfold::ErrorKind::Invalid, &[], &["ALLFOLD_SECRET"]);
}
