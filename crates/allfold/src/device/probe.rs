//! Tests whether a mapping of another process's GPU memory works.
//!
//! Two GPUs may report peer access while their traffic goes nowhere, as under an IOMMU. No call
//! fails then: reads give garbage, and writes are lost. So the owner of the memory writes a random
//! *marker* at its start. Whoever maps it must find that marker, and read back a word that it
//! writes itself. All of this waits for the device, so it belongs in a
//! [`BackgroundAllocation`](super::BackgroundAllocation).

use allfold_kernels::{DType, Op};
use rustix::rand::{GetRandomFlags, getrandom};

use super::context::Device;
use super::driver::failure;
use super::memory::Extent;
use super::pinned::PinnedBlock;
use super::poll::poll_until;
use super::reaper::release_after;
use super::stream::CudaStream;
use super::types::{Operand, StreamRole, Strides};
use crate::error::{OsContext, Result};

const WORD_BYTES: usize = size_of::<u64>();

impl Device {
    /// Writes a new marker to the first word of this device's own `memory`, and returns it.
    pub(crate) fn write_marker(self, memory: &Extent) -> Result<u64> {
        let (marker, first) = (random_word()?, word_of(memory, 0)?);
        // SAFETY: both are words of memory that `run` keeps until the copy has ended.
        self.run(memory, [marker], |stream, [pinned]| unsafe {
            stream.copy(pinned, first, WORD_BYTES)
        })?;
        Ok(marker)
    }

    /// Whether this device reads the owner's `marker` in `memory`, and its writes arrive there. It
    /// overwrites the word at `index`.
    pub(crate) fn reaches(self, memory: &Extent, marker: u64, index: usize) -> Result<bool> {
        let (word, first, own) = (random_word()?, word_of(memory, 0)?, word_of(memory, index)?);
        let found = self.run(memory, [word, !word, !marker], |stream, [given, echo, seen]| {
            // Kernels, as in a fold. The driver may serve a copy without any peer traffic.
            [(given, own), (own, echo), (first, seen)].into_iter().try_for_each(|(from, to)| {
                // SAFETY: both are words of memory that `run` keeps until the kernel has ended.
                unsafe { stream.fold((DType::U64, Op::Sum), (&[from], to), &[], WORD_BYTES, false) }
            })
        })?;
        Ok(found == [word, word, marker])
    }

    /// Pins `words`, has `queue` work on them and on `memory`, and returns what they then are.
    fn run<const N: usize>(
        self,
        memory: &Extent,
        words: [u64; N],
        queue: impl FnOnce(&CudaStream, [Operand; N]) -> Result<()>,
    ) -> Result<[u64; N]> {
        let (block, stream) =
            (PinnedBlock::get_now(self, size_of_val(&words))?, self.stream_for(StreamRole::Spare));
        let pinned = block.start().cast::<[u64; N]>();
        // SAFETY: the block is long enough, begins on a page, and has no other user.
        unsafe { pinned.write(words) };
        let operand = |index| adjacent(block.address() + (index * WORD_BYTES) as u64);
        let queued = queue(&stream, std::array::from_fn(operand));
        // Also after an error, since earlier work is under way.
        let event = stream.record_or_drain()?;
        if let Err(error) = queued.and_then(|()| poll_until(|| event.is_reached())) {
            release_after(vec![event], (block, memory.clone()));
            return Err(error);
        }
        // SAFETY: as above, and the device has finished.
        Ok(unsafe { pinned.read() })
    }
}

fn adjacent(address: u64) -> Operand {
    Operand { address, strides: Strides::default() }
}

fn word_of(memory: &Extent, index: usize) -> Result<Operand> {
    let word = memory.part(index.saturating_mul(WORD_BYTES), WORD_BYTES);
    word.map(|word| adjacent(word.address()))
        .ok_or_else(|| failure("the word to test is out of range"))
}

fn random_word() -> Result<u64> {
    let mut bytes = [0; WORD_BYTES];
    getrandom(&mut bytes, GetRandomFlags::empty()).trying_to("draw a random word")?;
    Ok(u64::from_ne_bytes(bytes))
}
