//! A pipe from one rank to another: bounded, in order, and late by whatever the seed says.

use std::collections::VecDeque;

use allfold_proto::program::Chunk;
use fastrand::Rng;

use crate::sim::seeds::any_magnitude;

/// The capacity and delay of all pipes.
#[derive(Clone, Copy, Debug)]
pub(super) struct PipeLimits {
    pub chunk_bytes: usize,
    /// How many chunks a pipe holds.
    pub chunks: usize,
    pub delay: usize,
    /// Whether a chunk may arrive in two parts.
    pub splits_chunks: bool,
}

impl PipeLimits {
    pub const ROOMY: Self =
        Self { chunk_bytes: 64 << 10, chunks: 4, delay: 10, splits_chunks: false };

    pub fn random(rng: &mut Rng, least_chunk_bytes: usize) -> Self {
        Self {
            chunk_bytes: least_chunk_bytes * any_magnitude(rng, 1000),
            chunks: if rng.bool() { 1 } else { any_magnitude(rng, 100) },
            delay: any_magnitude(rng, 10_000),
            splits_chunks: rng.bool(),
        }
    }
}

pub(super) struct Packet {
    pub chunk: Chunk,
    pub digest: u64,
    pub bytes: Vec<u8>,
    /// The header and this many bytes arrive at the first time, and the rest at the second.
    pub early_bytes: usize,
    pub arrives: [u64; 2],
}

#[derive(Default)]
pub(super) struct Pipe {
    pub packets: VecDeque<Packet>,
    /// The chunks that the sender does not yet know to have been taken.
    pub unacknowledged: usize,
    /// All the bytes that were put into it.
    pub carried_bytes: usize,
}

impl Pipe {
    /// Takes the start of `message`, unless the pipe is full.
    pub fn put(
        &mut self,
        (slice, digest): (usize, u64),
        message: &[u8],
        limits: PipeLimits,
        now: u64,
        rng: &mut Rng,
    ) -> Option<&Packet> {
        if self.unacknowledged == limits.chunks {
            return None;
        }
        let len = message.len().min(rng.usize(limits.chunk_bytes.div_ceil(2)..=limits.chunk_bytes));
        let clear = self.packets.back().map_or(0, |last| last.arrives[1]);
        let first = clear.max(now + any_magnitude(rng, limits.delay) as u64);
        let rest = if limits.splits_chunks { rng.usize(..=limits.delay) } else { 0 };
        self.packets.push_back(Packet {
            chunk: Chunk { slice, left: message.len(), len },
            digest,
            bytes: message[..len].to_vec(),
            early_bytes: rng.usize(..=len),
            arrives: [first, first + rest as u64],
        });
        self.unacknowledged += 1;
        self.carried_bytes += len;
        self.packets.back()
    }
}
