//! Group memory, and a pool of it for buffers that a program asks for anew in every step, as FSDP2
//! does.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use allfold::Buffer;
use pyo3::prelude::*;

use crate::array::address_space;
use crate::sync::lock;

/// Each block is a mapping in every rank of the host.
const MOST_BLOCKS: usize = 256;

/// One allocation, which stays mapped while this lives.
pub struct Block {
    address: usize,
    buffer: Buffer<u8>,
}

impl Block {
    pub fn new(py: Python<'_>, buffer: Buffer<u8>) -> Self {
        Self { address: address_space(py).lend(&buffer), buffer }
    }

    fn is_borrowed(&self, py: Python<'_>) -> bool {
        address_space(py).is_borrowed(self.address..self.address + self.buffer.len())
    }
}

/// Group memory for Python. If it is from a pool, it goes back there when it is dropped.
#[pyclass(frozen, module = "allfold._native")]
pub struct Memory {
    #[pyo3(get)]
    address: usize,
    block: Option<Block>,
    pool: Weak<Mutex<Blocks>>,
}

#[pymethods]
impl Memory {
    /// Whether a call has borrowed any of this memory. A call that failed keeps its borrow for as
    /// long as a lost peer may still touch the memory.
    #[getter]
    fn is_borrowed(&self, py: Python<'_>) -> bool {
        self.block.as_ref().is_some_and(|block| block.is_borrowed(py))
    }
}

impl From<Block> for Memory {
    fn from(block: Block) -> Self {
        Self { address: block.address, block: Some(block), pool: Weak::new() }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let (Some(pool), Some(block)) = (self.pool.upgrade(), self.block.take()) {
            let mut blocks = lock(&pool);
            blocks.lent -= 1;
            blocks.lent_bytes -= block.buffer.len();
            if !blocks.is_closed {
                blocks.idle.push_back(block);
            }
        }
    }
}

#[derive(Default)]
struct Blocks {
    /// The one that came back first is first.
    idle: VecDeque<Block>,
    lent: usize,
    lent_bytes: usize,
    most_lent_bytes: usize,
    is_closed: bool,
}

/// Lends blocks whose sizes are powers of two. Only the pages that were touched take memory.
///
/// It holds at most twice what was ever lent at once. Its lock is taken only under the GIL.
pub struct Pool {
    blocks: Arc<Mutex<Blocks>>,
    pid: u32,
}

impl Pool {
    pub fn new() -> Self {
        Self { blocks: Arc::default(), pid: std::process::id() }
    }

    /// At least `bytes`, or `None` if there is none to be had.
    pub fn take(
        &self,
        py: Python<'_>,
        bytes: usize,
        allocate: impl FnOnce(usize) -> Option<Block>,
    ) -> Option<Memory> {
        // A forked child would be handed the very bytes that its parent is.
        let size = bytes.checked_next_power_of_two().filter(|_| self.pid == std::process::id())?;
        let mut blocks = lock(&self.blocks);
        blocks.most_lent_bytes = blocks.most_lent_bytes.max(blocks.lent_bytes.saturating_add(size));
        let fits = |block: &Block| block.buffer.len() == size && !block.is_borrowed(py);
        let reused = blocks.idle.iter().rposition(fits).and_then(|index| blocks.idle.remove(index));
        let has_room = reused.is_some() || blocks.make_room(size);
        drop(blocks);
        let block = reused.or_else(|| has_room.then(|| allocate(size))?)?;
        let mut blocks = lock(&self.blocks);
        blocks.lent += 1;
        blocks.lent_bytes += size;
        Some(Memory {
            address: block.address,
            block: Some(block),
            pool: Arc::downgrade(&self.blocks),
        })
    }

    /// Frees the idle blocks, and the others when they come back.
    pub fn close(&self) {
        let mut blocks = lock(&self.blocks);
        blocks.is_closed = true;
        blocks.idle.clear();
    }
}

impl Blocks {
    /// Frees idle blocks to make room for a new one. Returns whether there is room.
    fn make_room(&mut self, size: usize) -> bool {
        let mut bytes = self.lent_bytes + self.idle.iter().map(|it| it.buffer.len()).sum::<usize>();
        while (self.lent + self.idle.len() >= MOST_BLOCKS
            || bytes.saturating_add(size) > self.most_lent_bytes.saturating_mul(2))
            && let Some(oldest) = self.idle.pop_front()
        {
            bytes -= oldest.buffer.len();
        }
        !self.is_closed && self.lent < MOST_BLOCKS
    }
}
