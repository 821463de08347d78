//! What a group that spans hosts has in place of everyone's mailbox: a board of news.

use std::collections::VecDeque;
use std::time::Duration;

use allfold_proto::call::Signature;
use allfold_proto::membership::{Epoch, Gossip, Standing, Update, Wait};
use allfold_proto::program::{HostMap, Terms};

use super::context::Context;
use crate::sync::{AtomicU64, Mutex};
use crate::transport::{Message, Notice, Peer, Waker};

/// Calls that a rank remembers. The others are at most two calls behind it.
const JOURNAL_CALLS: usize = 4;

/// In larger groups, a standing leaves its tables out.
const MOST_TABLE_ENTRIES: usize = 2 * 256;

/// News goes out in messages of about this size.
const BATCH_BYTES: usize = 32 << 10;

pub(crate) struct MultiHost {
    pub terms: Terms,
    pub gossip: Mutex<Gossip>,
    /// They hear the news even after they have left, since `shutdown` waits for some.
    first_neighbours: Vec<usize>,
    /// This rank's latest collectives, with their tables.
    journal: Mutex<VecDeque<(u64, Signature, Vec<u64>)>>,
    /// The ranks for whose messages the collectives last went to sleep.
    pub awaited: Mutex<Vec<usize>>,
    /// The collective in which a message came that does not fit it.
    pub differs_in: AtomicU64,
    /// One for each channel.
    pub wakers: [Waker; 2],
}

impl MultiHost {
    pub fn new(
        map: &HostMap,
        rank: usize,
        terms: Terms,
        silence_limit: Duration,
        wakers: [Waker; 2],
    ) -> Self {
        let has_local_peers =
            (0..map.size()).map(|rank| map.local_peers_of(rank).len() > 1).collect();
        Self {
            terms,
            gossip: Mutex::new(
                Gossip::new(rank, has_local_peers, silence_limit)
                    .with_local_peers(map.local_peers_of(rank)),
            ),
            first_neighbours: Gossip::first_neighbours(rank, map.size()),
            journal: Mutex::new(
                vec![(0, Signature::from_words([0; 3]), Vec::new()); JOURNAL_CALLS].into(),
            ),
            awaited: Mutex::default(),
            differs_in: AtomicU64::new(0),
            wakers,
        }
    }

    pub fn note_entered(&self, seq: u64, signature: Signature, tables: &[u64]) {
        let mut journal = self.journal.lock();
        journal.rotate_right(1);
        let entry = &mut journal[0];
        (entry.0, entry.1) = (seq, signature);
        entry.2.clear();
        entry.2.extend(tables.iter().take_while(|_| tables.len() <= MOST_TABLE_ENTRIES));
    }

    /// This rank's signature for a collective that it has entered lately.
    pub fn signature(&self, seq: u64) -> Option<Signature> {
        self.journal.lock().iter().find(|entry| entry.0 == seq).map(|entry| entry.1)
    }

    pub fn standing(&self, asked: u64, waits: Vec<Wait>) -> Standing {
        let journal = self.journal.lock();
        let entered = journal[0].0.min(asked);
        let entry = journal.iter().find(|entry| entry.0 == entered && entered > 0);
        let call = entry.map(|(_, signature, tables)| (signature.words(), tables.clone()));
        Standing { asked, entered, call, waits }
    }

    /// Tells the neighbours what they do not know yet. Those without a line get one, if `may_dial`.
    pub fn pass_on_news(
        &self,
        context: &Context,
        epoch: Epoch,
        peers: &[std::sync::Arc<Peer>],
        may_dial: bool,
    ) {
        let mut gossip = self.gossip.lock();
        let mut ranks = gossip.neighbours().to_vec();
        if may_dial {
            ranks.iter().for_each(|&rank| context.ask_for_line(&peers[rank]));
        }
        ranks.extend(&self.first_neighbours);
        // A new neighbour may have no line yet. What it misses must not count as told.
        ranks.retain(|&rank| peers[rank].outbox.lock().is_open());
        for rank in ranks {
            let send =
                |updates| peers[rank].send(&Message::Notice(epoch, Notice::Updates(updates)), None);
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
