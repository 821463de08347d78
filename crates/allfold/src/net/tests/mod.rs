//! Gates, conduits and lines, over loopback.

mod fuzzing;
mod peers;
mod strangers;

use std::time::{Duration, Instant};

use allfold_proto::membership::Contact;

use super::greeting::{Credentials, Secret};
use super::keys::KeyPair;
use super::{Arrival, AuthStream, Gate, NetSettings, Reach};
use crate::sys::wake::poll;
pub(crate) use fuzzing::{fuzz, mutate};

pub(crate) fn settings(secret: Option<&str>, uses_tls: bool) -> NetSettings {
    let secret = secret.map(|text| Secret::new(text.as_bytes()));
    NetSettings { secret, uses_tls, ..NetSettings::default() }
}

fn credentials(secret: &[u8]) -> Credentials {
    let keys = KeyPair::generate().unwrap();
    Credentials { secret: Secret::new(secret), keys, expected_key: None }
}

fn gate(secret: Option<&str>, uses_tls: bool) -> Gate {
    Gate::open(&settings(secret, uses_tls), &Reach::Loopback).unwrap()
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

pub(crate) fn turn(gate: &mut Gate) -> Vec<Arrival> {
    poll(&mut gate.poll_fds(), Some(Duration::from_millis(1)));
    gate.advance()
}

/// Runs a dial to its end. Returns the caller's conduit and the listener's, or the reason.
fn dial(caller: &mut Gate, listener: &mut Gate, to: &Contact) -> Result<[AuthStream; 2], String> {
    caller.dial(7, to, b"a note".to_vec());
    let mut accepted = Vec::new();
    let outcome = until(|| {
        accepted.extend(turn(listener));
        turn(caller).pop()
    });
    accepted.extend(turn(listener));
    match (outcome, accepted.pop(), accepted.len()) {
        (Arrival::Failed { token: 7, reason, .. }, None, _) => Err(reason),
        (
            Arrival::Connected { token: 7, auth_stream: near },
            Some(Arrival::Accepted { auth_stream, note, key }),
            0,
        ) => {
            assert_eq!(note, b"a note");
            assert!(caller.contact().accepts_signer(key));
            Ok([near, auth_stream])
        }
        _ => panic!("the two ends disagree"),
    }
}

fn connect(caller: &mut Gate, listener: &mut Gate) -> Result<[AuthStream; 2], String> {
    let contact = listener.contact();
    dial(caller, listener, &contact)
}

pub(crate) fn pair(uses_tls: bool) -> [AuthStream; 2] {
    connect(&mut gate(None, uses_tls), &mut gate(None, uses_tls)).unwrap()
}

#[track_caller]
fn assert_fails(outcome: Result<[AuthStream; 2], String>, words: &[&str]) {
    let reason = outcome.err().expect("the dial got through");
    assert!(words.iter().all(|word| reason.contains(word)), "{reason}");
}
