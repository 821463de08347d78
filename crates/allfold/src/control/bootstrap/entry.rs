//! What each rank contributes to bootstrap: an *entry*, with its rank and its peer info. A *log* is
//! a sequence of entries in any order, each prefixed with its length.

use std::collections::HashMap;

use allfold_proto::membership::PeerInfo;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::interfaces::network_name;
use crate::transport::PROTOCOL;

/// The longest entry, including its length prefix.
pub(super) const MAX_ENTRY_BYTES: usize = 4 << 10;

const MAX_FAILURE_CHARS: usize = 512;

#[derive(Clone)]
pub(super) struct Entry {
    pub rank: usize,
    pub size: usize,
    /// The same for ranks that share a loopback interface.
    pub network: Option<u64>,
    pub info: PeerInfo,
    /// Names and values, such as `SLURM_JOB_ID` and `7`.
    pub job_ids: Vec<(String, String)>,
    /// Why the rank cannot take part. `info` then only names its process.
    pub failure: Option<String>,
}

fn garbled() -> Error {
    Error::invalid("a rank's introduction is garbled")
}

fn differs(rank: usize, how: String) -> Error {
    Error::blaming(ErrorKind::Mismatch, vec![rank], how)
}

impl Entry {
    pub fn new(info: PeerInfo, rank: usize, size: usize) -> Self {
        Self {
            rank,
            size,
            network: network_name().map(|name| xxh3_64(name.as_bytes())),
            info,
            job_ids: Vec::new(),
            failure: None,
        }
    }

    /// The entry of a rank that cannot take part.
    pub fn failed(error: &Error, rank: usize, size: usize) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let info = PeerInfo { host, pid: std::process::id(), ..PeerInfo::default() };
        let failure = Some(error.to_string().chars().take(MAX_FAILURE_CHARS).collect());
        Self { rank, size, network: None, info, job_ids: Vec::new(), failure }
    }

    /// The verdict of the other ranks on one that cannot take part.
    pub fn verdict(&self) -> Option<Error> {
        let (who, why) = (self.info.as_rank(self.rank), self.failure.as_ref()?);
        let how = format!("{who} could not form the group: {why}");
        Some(Error::blaming(ErrorKind::Aborted, vec![self.rank], how))
    }

    /// Encodes this entry as a log of one. The protocol and the rank come first in every version.
    pub fn write(&self) -> Vec<u8> {
        let Self { rank, size, network, info, job_ids, failure } = self;
        let fields = (PROTOCOL, rank, size, network, info, job_ids, failure);
        let bytes = postcard::to_stdvec(&fields).unwrap_or_default();
        [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
    }

    /// Takes the first entry off `log`. Fails unless it has this entry's protocol and group size.
    pub fn read_next(&self, log: &mut &[u8]) -> Result<Self> {
        let (&len, rest) = log.split_first_chunk().ok_or_else(garbled)?;
        let (bytes, rest) = rest
            .split_at_checked(u32::from_le_bytes(len) as usize)
            .filter(|(bytes, _)| len.len() + bytes.len() <= MAX_ENTRY_BYTES)
            .ok_or_else(garbled)?;
        *log = rest;
        let ((protocol, rank), bytes) =
            postcard::take_from_bytes::<(u32, usize)>(bytes).map_err(|_| garbled())?;
        let Self { rank: own_rank, size: own_size, .. } = *self;
        if protocol != PROTOCOL {
            let how = format!(
                "rank {rank} speaks version {protocol} of allfold's protocol, and rank {own_rank} \
                 version {PROTOCOL}"
            );
            return Err(differs(rank, how));
        }
        let (size, network, info, job_ids, failure): (_, _, PeerInfo, _, _) =
            postcard::from_bytes(bytes).map_err(|_| garbled())?;
        if size != own_size || rank >= size {
            let who = info.as_rank(rank);
            let how = format!("{who} expects {size} ranks, and rank {own_rank} expects {own_size}");
            return Err(differs(rank, how));
        }
        Ok(Self { rank, size, network, info, job_ids, failure })
    }

    /// Puts this entry at its rank, which must be free.
    pub fn insert_into(self, by_rank: &mut [Option<Self>]) -> Result<()> {
        let Self { rank, info, .. } = &self;
        let place = &mut by_rank[*rank];
        if let Some(Self { info: first, .. }) = place {
            let how = format!("two processes are rank {rank}: ({first}) and ({info})");
            return Err(differs(*rank, how));
        }
        *place = Some(self);
        Ok(())
    }

    /// The entries by rank.
    pub fn read_log(&self, mut log: &[u8]) -> Result<Vec<Option<Self>>> {
        let mut by_rank = vec![None; self.size];
        while !log.is_empty() {
            self.read_next(&mut log)?.insert_into(&mut by_rank)?;
        }
        Ok(by_rank)
    }

    pub fn read_whole_log(&self, log: &[u8]) -> Result<Vec<Self>> {
        let lost = |rank| Error::new(ErrorKind::System, format!("the store has lost rank {rank}"));
        let by_rank = self.read_log(log)?.into_iter().enumerate();
        by_rank.map(|(rank, place)| place.ok_or_else(|| lost(rank))).collect()
    }
}

pub(super) fn missing(by_rank: &[Option<Entry>]) -> Vec<usize> {
    (0..by_rank.len()).filter(|&rank| by_rank[rank].is_none()).collect()
}

/// Fails if two ranks have different values for one id. A rank that lacks the id agrees with all.
pub(super) fn check_job_ids(entries: &[Entry]) -> Result<()> {
    let mut firsts = HashMap::new();
    for entry in entries {
        for (name, value) in &entry.job_ids {
            let (first, first_value) = *firsts.entry(name).or_insert((entry, value));
            if value != first_value {
                let [one, other] = [first, entry].map(|it| it.info.as_rank(it.rank));
                let how = format!(
                    "ranks of two jobs have met in one store: {one} has {name}={first_value}, and \
                     {other} has {name}={value}; give each job its own MASTER_PORT, or if they are \
                     one job, give all ranks the same ALLFOLD_JOB"
                );
                return Err(differs(entry.rank, how));
            }
        }
    }
    Ok(())
}
