//! Identifies a GPU across processes, so that ranks can tell whether their GPUs have peer access.

use xxhash_rust::xxh3::xxh3_64;

/// The identity of a GPU, as one process sends it to another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GpuId {
    /// A hash of its UUID.
    gpu: u64,
    /// A hash of all the GPUs that the process can see, with the ordinal in the low bits.
    topology_and_ordinal: u64,
}

const ORDINAL_MASK: u64 = 0xffff;

impl GpuId {
    /// `visible` has a hash of the UUID of each GPU that this process can see.
    pub fn new(visible: &[u64], ordinal: usize) -> Self {
        let topology = xxh3_64(bytemuck::cast_slice(visible)) & !ORDINAL_MASK;
        Self { gpu: visible[ordinal], topology_and_ordinal: topology | ordinal as u64 }
    }

    pub fn from_words([gpu, topology_and_ordinal]: [u64; 2]) -> Self {
        Self { gpu, topology_and_ordinal }
    }

    pub fn words(self) -> [u64; 2] {
        [self.gpu, self.topology_and_ordinal]
    }

    /// The GPU's number in its own process.
    pub fn ordinal(self) -> usize {
        (self.topology_and_ordinal & ORDINAL_MASK) as usize
    }

    pub fn is_same_gpu(self, other: Self) -> bool {
        self.gpu == other.gpu
    }

    /// Whether the two processes see the same GPUs, by the same numbers.
    pub fn sees_same_gpus(self, other: Self) -> bool {
        (self.topology_and_ordinal ^ other.topology_and_ordinal) & !ORDINAL_MASK == 0
    }
}
