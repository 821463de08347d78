//! Runs the programs of one call's slices, several at a time, without ever blocking.
//!
//! Messages from one rank to another pass through a *pipe*, in chunks and in order. A rank works on
//! at most `depth` slices, starting with its oldest unfinished one.
//!
//! This cannot deadlock. If a chunk belongs to a slice that its receiver has not started, then its
//! sender has finished the receiver's oldest slice, and all messages of that slice are ahead of the
//! chunk in the pipe.

use super::instructions::{
    Batch, CallsDiffer, Compute, Extent, Instruction, PeerMessage, PipeDirection, Program,
};
use super::schedule::Schedule;
use crate::call::Signature;

/// What travels with each chunk of a message.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub slice: usize,
    /// The bytes of the message from this chunk on.
    pub left: usize,
    /// The bytes in this chunk.
    pub len: usize,
}

/// Gives an [`Interpreter`] the pipes and the memory of one call. Each slice that is under way has
/// a `slot` of scratch memory.
pub trait Port {
    type Error: From<CallsDiffer>;

    /// Gives the slot to a new slice. Returns false while a device is making room, and is then
    /// called again.
    fn open(&mut self, slot: usize, scratch_bytes: usize) -> Result<bool, Self::Error>;
    /// Sends the start of `from` as one chunk, and returns its length; `None` if there is no room.
    fn send(
        &mut self,
        peer: usize,
        slice: usize,
        slot: usize,
        from: Extent,
    ) -> Result<Option<usize>, Self::Error>;
    /// While corked, a chunk of the signature exchange may wait for the next chunk to the same
    /// peer.
    fn cork(&mut self, _is_corked: bool) {}
    /// The header of the next chunk from a peer, if it has arrived.
    fn peek(&mut self, peer: usize) -> Result<Option<Chunk>, Self::Error>;
    /// Receives that chunk into `to`. Returns false while part of it has yet to arrive, and is then
    /// called again.
    fn receive(&mut self, peer: usize, slot: usize, to: Extent) -> Result<bool, Self::Error>;
    /// Does a copy or a fold on the CPU. A fold's sources are a range of `sources`.
    fn compute(
        &mut self,
        slot: usize,
        compute: &Compute,
        sources: &[Extent],
    ) -> Result<(), Self::Error>;

    /// Returns whether the device has done the batch. If not, it is called again. Only a call on a
    /// device has any.
    fn launch(&mut self, _slot: usize, _batch: Batch<'_>) -> Result<bool, Self::Error> {
        Err(CallsDiffer.into())
    }
}

#[derive(Default)]
struct SliceState {
    program: Program,
    /// The call that `program` was written for. Writing a small call's program takes longer than
    /// running it, so repeated calls reuse it.
    reuse_key: Option<Signature>,
    /// The first instruction of the round that it is in.
    round: usize,
}

/// Runs one rank's part of a call. It is reused from call to call.
pub struct Interpreter {
    pub schedule: Schedule,
    slots: Vec<SliceState>,
    /// The slices under way are those from `oldest` up to `next`.
    oldest: usize,
    next: usize,
    pass: u64,
    /// For each peer and direction, the last pass in which its pipe had nothing more to offer.
    exhausted: Vec<[u64; 2]>,
    blocked: Vec<(usize, PipeDirection)>,
    has_moved: bool,
}

impl Interpreter {
    pub fn new(schedule: Schedule, size: usize, depth: usize) -> Self {
        Self {
            schedule,
            slots: (0..depth).map(|_| SliceState::default()).collect(),
            oldest: 0,
            next: 0,
            pass: 0,
            exhausted: vec![[0; 2]; size],
            blocked: Vec::new(),
            has_moved: false,
        }
    }

    /// Begins the call that the schedule was prepared for.
    pub fn start(&mut self) {
        (self.oldest, self.next) = (0, 0);
    }

    pub fn is_done(&self) -> bool {
        self.oldest == self.schedule.slices()
    }

    /// The pipes that the last pass was waiting for.
    pub fn blocked(&self) -> &[(usize, PipeDirection)] {
        &self.blocked
    }

    /// Takes each slice under way as far as it can go. Returns whether anything moved; if not,
    /// nothing will until one of the [`blocked`](Self::blocked) pipes does, or the device.
    pub fn poll<P: Port>(&mut self, port: &mut P) -> Result<bool, P::Error> {
        (self.pass, self.has_moved) = (self.pass + 1, false);
        self.blocked.clear();
        let (depth, is_first) = (self.slots.len(), self.next == 0);
        while self.next < self.schedule.slices().min(self.oldest + depth) {
            let slot = &mut self.slots[self.next % depth];
            let reuse_key = self.schedule.reuse_key();
            if std::mem::replace(&mut slot.reuse_key, reuse_key) == reuse_key && reuse_key.is_some()
            {
                slot.program.rewind();
            } else {
                self.schedule.write(self.next, &mut slot.program);
            }
            slot.round = 0;
            if !port.open(self.next % depth, slot.program.scratch_bytes)? {
                break;
            }
            self.next += 1;
        }
        if is_first && self.next > 1 && self.slots[1].program.sends() {
            // The signature exchange and the first data then share a system call and a packet.
            port.cork(true);
            let sent = (0..2).try_for_each(|slice| self.run(port, slice, false).map(drop));
            port.cork(false);
            sent?;
        }
        for slice in self.oldest..self.next {
            if self.run(port, slice, true)? && slice == self.oldest {
                (self.oldest, self.has_moved) = (slice + 1, true);
            }
        }
        Ok(self.has_moved)
    }

    /// Returns whether the slice has finished. Unless it `receives`, it stops at the first receive.
    fn run<P: Port>(
        &mut self,
        port: &mut P,
        slice: usize,
        receives: bool,
    ) -> Result<bool, P::Error> {
        let slot = slice % self.slots.len();
        loop {
            let round = self.slots[slot].round;
            let instructions = &self.slots[slot].program.instructions[round..];
            let messages =
                round..round + instructions.iter().take_while(|it| it.is_message()).count();
            // All sends first, since the peers are waiting for them.
            let mut is_complete = true;
            for index in messages.clone() {
                is_complete &= self.push(port, slice, index)?;
            }
            for index in messages.clone() {
                is_complete &= match self.slots[slot].program.instructions[index] {
                    Instruction::Recv(_) => receives && self.pull(port, slice, index)?,
                    _ => true,
                };
            }
            if !is_complete {
                return Ok(false);
            }
            let SliceState { program, round, .. } = &mut self.slots[slot];
            match program.instructions.get(messages.end) {
                None => return Ok(true),
                Some(Instruction::Compute(compute)) => {
                    port.compute(slot, compute, &program.sources)?
                }
                Some(Instruction::Launch(jobs)) => {
                    let (jobs, device_pool_slot) =
                        (&program.jobs[jobs.clone()], self.schedule.device_pool_slot(slice));
                    let (sources, loans) = (&program.sources[..], &program.loans[..]);
                    if !port.launch(slot, Batch { jobs, sources, loans, device_pool_slot })? {
                        return Ok(false);
                    }
                }
                Some(_) => {}
            }
            (*round, self.has_moved) = (messages.end + 1, true);
        }
    }

    fn is_exhausted(&self, peer: usize, direction: PipeDirection) -> bool {
        self.exhausted[peer][direction as usize] == self.pass
    }

    fn block(&mut self, peer: usize, direction: PipeDirection) {
        self.exhausted[peer][direction as usize] = self.pass;
        self.blocked.push((peer, direction));
    }

    /// Returns false if the instruction is a send that is not complete.
    fn push<P: Port>(
        &mut self,
        port: &mut P,
        slice: usize,
        index: usize,
    ) -> Result<bool, P::Error> {
        let slot = slice % self.slots.len();
        while let Instruction::Send(message @ PeerMessage { peer, left: Some(_), .. }) =
            self.slots[slot].program.instructions[index]
        {
            if self.is_exhausted(peer, PipeDirection::Out) {
                return Ok(false);
            }
            match port.send(peer, slice, slot, message.rest())? {
                Some(len) => {
                    self.slots[slot].program.instructions[index] =
                        Instruction::Send(message.after(len));
                    self.has_moved = true;
                }
                None => self.block(peer, PipeDirection::Out),
            }
        }
        Ok(true)
    }

    /// Returns whether the receive is complete. Chunks that are ahead of it in the pipe go to their
    /// own receives.
    fn pull<P: Port>(
        &mut self,
        port: &mut P,
        slice: usize,
        index: usize,
    ) -> Result<bool, P::Error> {
        let depth = self.slots.len();
        while let Instruction::Recv(PeerMessage { peer, left: Some(_), .. }) =
            self.slots[slice % depth].program.instructions[index]
        {
            if self.is_exhausted(peer, PipeDirection::In) {
                return Ok(false);
            }
            let Some(chunk) = port.peek(peer)? else {
                self.block(peer, PipeDirection::In);
                continue;
            };
            if chunk.slice >= self.next && chunk.slice < self.schedule.slices() {
                // The chunk has to wait until our oldest slice ends, so we are not blocked on this
                // pipe.
                self.exhausted[peer][PipeDirection::In as usize] = self.pass;
                continue;
            }
            let slot = chunk.slice % depth;
            let first = if chunk.slice == slice { index } else { self.slots[slot].round };
            let mut instructions = self.slots[slot].program.instructions[first..].iter_mut();
            let message = instructions.find_map(|instruction| match instruction {
                Instruction::Recv(message) if message.peer == peer && message.left.is_some() => {
                    Some(message)
                }
                _ => None,
            });
            let is_under_way = (self.oldest..self.next).contains(&chunk.slice);
            let fits = |message: &&mut PeerMessage| {
                message.left == Some(chunk.left) && chunk.len <= chunk.left
            };
            let message = message.filter(|_| is_under_way).filter(fits).ok_or(CallsDiffer)?;
            if port.receive(peer, slot, message.rest().part(0..chunk.len))? {
                (*message, self.has_moved) = (message.after(chunk.len), true);
            } else {
                self.block(peer, PipeDirection::In);
            }
        }
        Ok(true)
    }
}

impl PeerMessage {
    fn rest(&self) -> Extent {
        self.extent.part(self.extent.len - self.left.unwrap_or(0)..self.extent.len)
    }

    fn after(self, moved: usize) -> Self {
        Self { left: self.left.map(|left| left - moved).filter(|&left| left > 0), ..self }
    }
}
