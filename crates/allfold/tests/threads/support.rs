//! Groups, threads and assertions that the topics share.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use allfold::{Buffer, Builder, Element, Error, ErrorKind, Group, Result, Stream};

/// Turns a hang into a failure. No passing test waits this long.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// For a wait that is meant to run out.
pub const MOMENT: Duration = Duration::from_millis(20);

pub fn seed() -> u64 {
    std::env::var("TEST_SEED").map_or(1, |text| text.parse().expect("TEST_SEED is a number"))
}

pub fn builder<'a>() -> Builder<'a> {
    Group::builder().timeout(DEFAULT_TIMEOUT)
}

pub fn world(size: usize) -> Vec<Group> {
    builder().threads(size).unwrap()
}

/// Two ranks, for a test that drives both from one thread.
pub fn pair() -> [Group; 2] {
    world(2).try_into().unwrap()
}

/// Runs `body` for `0..count` at once, and returns the results in order.
pub fn in_threads<R: Send>(count: usize, body: impl Fn(usize) -> R + Sync) -> Vec<R> {
    let body = &body;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes.map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

/// Runs `body` on every rank. One that panics aborts the group, so that the others do not wait.
pub fn on_each(groups: &[Group], body: impl Fn(&Group) + Sync) {
    let body: &(dyn Fn(&Group) + Sync) = &body;
    in_threads(groups.len(), |index| {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(&groups[index]))) {
            groups[index].abort("its test failed");
            resume_unwind(panic);
        }
    });
}

pub fn read<T: Element>(buffer: &Buffer<T>) -> Vec<T> {
    buffer.try_borrow().unwrap().to_vec()
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, phrases: &[&str]) -> Error {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "{phrase:?} is not in: {error}");
    }
    error
}

#[track_caller]
pub fn receive<T>(receiver: &Receiver<T>) -> T {
    receiver.recv_timeout(DEFAULT_TIMEOUT).unwrap()
}

/// Holds up what is queued on `stream` from now on, until the result is dropped.
pub fn hold(stream: &Stream) -> Sender<()> {
    let (blocker, released) = channel();
    let wait = move || {
        let _ = released.recv();
        Ok(())
    };
    stream.run(wait).unwrap();
    blocker
}
