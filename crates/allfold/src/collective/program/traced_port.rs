//! Wraps a port so that the flight recorder gets the time of each send, receive, copy and fold, if
//! `ALLFOLD_TRACE` is on.

use allfold_proto::program::{Batch, Chunk, Compute, Extent, Port};

use crate::record::FlightRecorder;

pub(crate) struct TracedPort<'a, P> {
    port: P,
    flight_recorder: &'a FlightRecorder,
    seq: u64,
    /// The slice of the chunk that a receive would take.
    peeked: Option<usize>,
}

impl<'a, P> TracedPort<'a, P> {
    pub fn new(port: P, flight_recorder: &'a FlightRecorder, seq: u64) -> Self {
        Self { port, flight_recorder, seq, peeked: None }
    }
}

impl<P: Port> Port for TracedPort<'_, P> {
    type Error = P::Error;

    fn open(&mut self, slot: usize, scratch_bytes: usize) -> Result<bool, P::Error> {
        self.port.open(slot, scratch_bytes)
    }

    fn send(
        &mut self,
        peer: usize,
        slice: usize,
        slot: usize,
        from: Extent,
    ) -> Result<Option<usize>, P::Error> {
        let began = self.flight_recorder.begin_stage();
        let sent = self.port.send(peer, slice, slot, from)?;
        if let (Some(began), Some(_)) = (began, sent) {
            self.flight_recorder.end_stage(began, (self.seq, "send"), Some(slice), Some(peer));
        }
        Ok(sent)
    }

    fn cork(&mut self, is_corked: bool) {
        self.port.cork(is_corked);
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Chunk>, P::Error> {
        let chunk = self.port.peek(peer)?;
        self.peeked = chunk.map(|chunk| chunk.slice);
        Ok(chunk)
    }

    fn receive(&mut self, peer: usize, slot: usize, to: Extent) -> Result<bool, P::Error> {
        let began = self.flight_recorder.begin_stage();
        let is_whole = self.port.receive(peer, slot, to)?;
        if let (Some(began), true) = (began, is_whole) {
            self.flight_recorder.end_stage(began, (self.seq, "receive"), self.peeked, Some(peer));
        }
        Ok(is_whole)
    }

    fn compute(
        &mut self,
        slot: usize,
        compute: &Compute,
        sources: &[Extent],
    ) -> Result<(), P::Error> {
        let began = self.flight_recorder.begin_stage();
        self.port.compute(slot, compute, sources)?;
        let name = match compute {
            Compute::Fold { .. } => "fold",
            Compute::Copy { .. } => "copy",
            _ => return Ok(()),
        };
        if let Some(began) = began {
            self.flight_recorder.end_stage(began, (self.seq, name), None, None);
        }
        Ok(())
    }

    fn launch(&mut self, slot: usize, batch: Batch<'_>) -> Result<bool, P::Error> {
        self.port.launch(slot, batch)
    }
}
