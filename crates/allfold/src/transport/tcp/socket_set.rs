//! The data sockets of an endpoint, as a whole: their poller, their count, and requests for more.

use std::io;
use std::sync::Arc;

use allfold_proto::membership::MemberId;

use crate::net::AuthStream;
use crate::sync::{AtomicUsize, Mutex, Ordering};
use crate::sys::wake::{Doorbell, Poller};
use crate::transport::message::Purpose;

/// Shared by the reactor and all of its data connections.
pub(super) struct SocketSet {
    /// Readable when a socket that a sleeping thread waits for is ready.
    pub poller: Poller,
    /// The most sockets that this end dials for one data connection.
    pub most_sockets: usize,
    open_sockets: AtomicUsize,
    /// The sockets and control connections that the watch thread is to dial.
    requests: Mutex<Vec<(MemberId, Purpose)>>,
    watch_notifier: Arc<Doorbell>,
}

impl SocketSet {
    pub fn new(watch_notifier: Arc<Doorbell>, most_sockets: usize) -> io::Result<Self> {
        Ok(Self {
            poller: Poller::new()?,
            most_sockets,
            open_sockets: AtomicUsize::new(0),
            requests: Mutex::default(),
            watch_notifier,
        })
    }

    pub fn request(&self, peer: MemberId, purpose: Purpose) {
        self.requests.lock().push((peer, purpose));
        self.watch_notifier.notify();
    }

    pub fn take_requests(&self) -> Vec<(MemberId, Purpose)> {
        std::mem::take(&mut self.requests.lock())
    }

    /// Adds a socket to the poller, which reports it by `token` once it has been armed.
    pub fn add(&self, auth_stream: &AuthStream, token: u64) -> io::Result<()> {
        self.poller.add_unarmed(auth_stream, token)?;
        self.open_sockets.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    pub fn note_closed(&self, sockets: usize) {
        self.open_sockets.fetch_sub(sockets, Ordering::Relaxed);
    }

    pub fn open_sockets(&self) -> usize {
        self.open_sockets.load(Ordering::Relaxed)
    }
}
