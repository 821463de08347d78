//! The extra state of a group that spans hosts. Its ranks cannot read each other's mailboxes, so
//! they learn of failures and of each other's progress by gossip.

use std::collections::VecDeque;
use std::time::Duration;

use allfold_proto::call::Signature;
use allfold_proto::membership::{CallStatus, Epoch, Gossip, Update, Wait};
use allfold_proto::program::HostMap;

use super::context::Context;
use crate::sync::{AtomicU64, Mutex};
use crate::transport::{Peer, PeerMessage, Waker};

/// How many calls a rank remembers. The other ranks are at most two calls behind it.
const RECENT_CALLS: usize = 4;

/// A call's table of block lengths is left out of the answer to a status query if it is longer than
/// this.
const MOST_TABLE_ENTRIES: usize = 2 * 256;

/// Updates are sent in messages of about this size.
const BATCH_BYTES: usize = 32 << 10;

pub(crate) struct MultiHost {
    pub gossip: Mutex<Gossip>,
    /// The neighbours that this rank started with. They get updates even after they have left,
    /// since `shutdown` waits for some updates.
    first_neighbours: Vec<usize>,
    /// This rank's latest collectives, with their tables.
    recent_calls: Mutex<VecDeque<(u64, Signature, Vec<u64>)>>,
    /// The number of the collective that received a message which does not fit it.
    pub mismatch_seq: AtomicU64,
    /// One for each traffic class.
    pub wakers: [Waker; 2],
}

impl MultiHost {
    pub fn new(map: &HostMap, rank: usize, silence_limit: Duration, wakers: [Waker; 2]) -> Self {
        let has_local_peers =
            (0..map.size()).map(|rank| map.local_peers_of(rank).len() > 1).collect();
        Self {
            gossip: Mutex::new(
                Gossip::new(rank, has_local_peers, silence_limit)
                    .with_local_peers(map.local_peers_of(rank)),
            ),
            first_neighbours: Gossip::first_neighbours(rank, map.size()),
            recent_calls: Mutex::new(
                vec![(0, Signature::from_words([0; 3]), Vec::new()); RECENT_CALLS].into(),
            ),
            mismatch_seq: AtomicU64::new(0),
            wakers,
        }
    }

    pub fn note_entered(&self, seq: u64, signature: Signature, tables: &[u64]) {
        let mut recent_calls = self.recent_calls.lock();
        recent_calls.rotate_right(1);
        let entry = &mut recent_calls[0];
        (entry.0, entry.1) = (seq, signature);
        entry.2.clear();
        entry.2.extend(tables.iter().take_while(|_| tables.len() <= MOST_TABLE_ENTRIES));
    }

    /// This rank's signature for a collective that it has entered lately.
    pub fn signature(&self, seq: u64) -> Option<Signature> {
        self.recent_calls.lock().iter().find(|entry| entry.0 == seq).map(|entry| entry.1)
    }

    pub fn call_status(&self, asked: u64, reached: u64, waits: Vec<Wait>) -> CallStatus {
        let recent_calls = self.recent_calls.lock();
        let entered = recent_calls[0].0.min(asked);
        let entry = recent_calls.iter().find(|entry| entry.0 == entered && entered > 0);
        let call = entry.map(|(_, signature, tables)| (signature.words(), tables.clone()));
        CallStatus { asked, entered, call, reached: reached.min(asked), waits }
    }

    /// Sends each neighbour the updates that it has not had yet. If `may_dial` is set, this also
    /// requests a control connection to each neighbour that has none.
    pub fn forward_updates(
        &self,
        context: &Context,
        epoch: Epoch,
        peers: &[std::sync::Arc<Peer>],
        may_dial: bool,
    ) {
        let mut gossip = self.gossip.lock();
        let mut ranks = gossip.neighbours().to_vec();
        if may_dial {
            ranks.iter().for_each(|&rank| context.request_control_connection(&peers[rank]));
        }
        ranks.extend(&self.first_neighbours);
        // A new neighbour may have no control connection yet. Its updates must not count as sent.
        ranks.retain(|&rank| peers[rank].outbox.lock().is_open());
        for rank in ranks {
            let send = |updates| peers[rank].send(&PeerMessage::Updates(epoch, updates), None);
            let (mut batch, mut bytes) = (Vec::<Update>::new(), 0);
            for update in gossip.news_for(rank) {
                bytes += postcard::experimental::serialized_size(update).unwrap_or(0);
                batch.push(update.clone());
                if bytes >= BATCH_BYTES {
                    send(std::mem::take(&mut batch));
                    bytes = 0;
                }
            }
            if !batch.is_empty() {
                send(batch);
            }
        }
    }
}
