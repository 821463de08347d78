//! Lists the GPUs that this process can see, and the peer access between them.

use xxhash_rust::xxh3::xxh3_64;

use super::driver::{call, sys};
use crate::error::Result;

/// The GPUs that this process can see, by ordinal.
pub(super) struct Topology {
    pub handles: Vec<sys::CUdevice>,
    /// Hashes of their UUIDs.
    pub ids: Vec<u64>,
    /// For each, which of them it has peer access to.
    pub reach: Vec<Vec<bool>>,
}

impl Topology {
    pub fn query(count: usize) -> Result<Self> {
        let (mut handles, mut ids) = (vec![0; count], Vec::new());
        for (ordinal, handle) in handles.iter_mut().enumerate() {
            let mut uuid = sys::CUuuid { bytes: [0; 16] };
            // SAFETY: there is room for both answers.
            unsafe {
                call!(cuDeviceGet(handle, ordinal as i32))?;
                call!(cuDeviceGetUuid_v2(&raw mut uuid, *handle))?;
            }
            ids.push(xxh3_64(bytemuck::bytes_of(&uuid.bytes)));
        }
        let can_access = |from, to| {
            let mut answer = 1;
            if from != to {
                // SAFETY: there is room for the answer.
                unsafe { call!(cuDeviceCanAccessPeer(&raw mut answer, from, to)) }?;
            }
            Ok(answer != 0)
        };
        let row = |&from| handles.iter().map(|&to| can_access(from, to)).collect();
        let reach = handles.iter().map(row).collect::<Result<_>>()?;
        Ok(Self { handles, ids, reach })
    }
}
