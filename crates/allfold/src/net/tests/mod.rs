//! Tests of peer listeners, authenticated streams and control connections, over loopback.

mod fuzzing;
mod outsiders;
mod peers;

use std::time::{Duration, Instant};

use allfold_proto::membership::Contact;

use super::greeting::{Credentials, Secret};
use super::keys::KeyPair;
use super::{AuthStream, ConnectionEvent, NetSettings, PeerListener, Reach};
use crate::sys::wake::poll;
pub(crate) use fuzzing::{fuzz, mutate};

pub(crate) fn settings(secret: Option<&str>, uses_tls: bool) -> NetSettings {
    let secret = secret.map(|text| Secret::new(text.as_bytes()));
    NetSettings { secret, uses_tls, ..NetSettings::default() }
}

fn credentials(secret: &[u8]) -> Credentials {
    let keys = KeyPair::generate().unwrap();
    Credentials { secret: Secret::new(secret), keys, expected_key: None, expected_address: None }
}

fn peer_listener(secret: Option<&str>, uses_tls: bool) -> PeerListener {
    PeerListener::open(&settings(secret, uses_tls), &Reach::Loopback).unwrap()
}

/// Repeats `step` until it has a result. The limit only keeps a broken test from hanging.
pub(crate) fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = step() {
            return result;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::yield_now();
    }
}

pub(crate) fn turn(peer_listener: &mut PeerListener) -> Vec<ConnectionEvent> {
    poll(&mut peer_listener.poll_fds(), Some(Duration::from_millis(1)));
    peer_listener.advance()
}

/// Runs a dial to its end. Returns the caller's stream and the listener's, or why it failed.
fn dial(
    caller: &mut PeerListener,
    listener: &mut PeerListener,
    to: &Contact,
) -> Result<[AuthStream; 2], String> {
    caller.dial(7, to, b"a note".to_vec());
    let mut accepted = Vec::new();
    let outcome = until(|| {
        accepted.extend(turn(listener));
        turn(caller).pop()
    });
    accepted.extend(turn(listener));
    match (outcome, accepted.pop(), accepted.len()) {
        (ConnectionEvent::Failed { token: 7, reason, .. }, None, _) => Err(reason),
        (
            ConnectionEvent::Connected { token: 7, auth_stream: local },
            Some(ConnectionEvent::Accepted { auth_stream, note, key }),
            0,
        ) => {
            assert_eq!(note, b"a note");
            assert!(caller.contact().accepts_signer(key));
            Ok([local, auth_stream])
        }
        _ => panic!("the two ends disagree"),
    }
}

fn connect(
    caller: &mut PeerListener,
    listener: &mut PeerListener,
) -> Result<[AuthStream; 2], String> {
    let contact = listener.contact();
    dial(caller, listener, &contact)
}

pub(crate) fn pair(uses_tls: bool) -> [AuthStream; 2] {
    connect(&mut peer_listener(None, uses_tls), &mut peer_listener(None, uses_tls)).unwrap()
}

#[track_caller]
fn assert_fails(outcome: Result<[AuthStream; 2], String>, words: &[&str]) {
    let reason = outcome.err().expect("the dial got through");
    assert!(words.iter().all(|word| reason.contains(word)), "{reason}");
}
