//! What a lane holds for an async call: its node on the stream, and its borrowed buffers.

use std::sync::Arc;

use super::{Borrow, DeviceSpan, Span};
use crate::collective::shm::cuda_executor::DeviceOperands;
use crate::device::Event;
use crate::error::Result;
use crate::stream::Node;

pub(crate) struct Task {
    pub node: Arc<Node>,
    pub input: Option<Borrow>,
    pub output: Option<Borrow>,
    /// After the device work that the call comes behind, until that has run.
    pub entries: Vec<Event>,
}

impl Task {
    /// `None` while earlier items of the stream are running. Then either the buffers may be
    /// touched, or the call has to be skipped.
    pub fn start(&mut self) -> Option<Result<()>> {
        let clearance = match self.node.clearance()? {
            Ok(()) => self.pass_entries().transpose()?,
            skipped => skipped,
        };
        let mut borrows = self.input.iter_mut().chain(&mut self.output);
        let activate = |borrow: &mut Borrow| {
            let refused =
                |error: crate::Error| error.within(format_args!("{} was skipped", self.node.label));
            borrow.activate().map_err(refused)
        };
        Some(clearance.and_then(|()| borrows.try_for_each(activate)))
    }

    /// `None` while the device has not got there. It is polled, and no stream of ours waits for it,
    /// so a stream of the user's that is stuck holds up no other call.
    fn pass_entries(&mut self) -> Result<Option<()>> {
        while let Some(entry) = self.entries.last() {
            let skipped =
                |error: crate::Error| error.within(format_args!("{} was skipped", self.node.label));
            if !entry.is_reached().map_err(skipped)? {
                return Ok(None);
            }
            self.entries.pop();
        }
        Ok(Some(()))
    }

    /// Whether the last look found it behind device work.
    pub fn awaits_device(&self) -> bool {
        !self.entries.is_empty() && self.node.clearance().is_some()
    }

    /// Starts while `running`, the collective before it, has not ended. `None` while anything else
    /// holds it back; false if the two need the same bytes.
    pub fn start_behind(&mut self, running: &Self) -> Option<bool> {
        if !self.node.awaits_only(&running.node) || self.pass_entries() != Ok(Some(())) {
            return None;
        }
        Some(self.input.iter_mut().chain(&mut self.output).all(|borrow| borrow.activate().is_ok()))
    }

    pub fn input(&self) -> Span<'_> {
        self.input.as_ref().map_or(Span::EMPTY, Borrow::span)
    }

    pub fn output(&self) -> Span<'_> {
        self.output.as_ref().map_or(Span::EMPTY, Borrow::span)
    }

    /// `None` for a call on the host. Otherwise `input` and `output` are empty.
    pub fn on_device(&self) -> Option<DeviceOperands<'_>> {
        let device = self.input.as_ref().or(self.output.as_ref())?.view().device()?;
        let [input, output] = [&self.input, &self.output]
            .map(|borrow| borrow.as_ref().map_or(DeviceSpan::EMPTY, Borrow::device_span));
        Some(DeviceOperands { device, input, output })
    }

    /// Takes the borrows out, so that they outlast the call.
    pub fn quarantine_borrows(&mut self) -> Vec<Borrow> {
        let borrows: Vec<_> = self.input.take().into_iter().chain(self.output.take()).collect();
        borrows.iter().for_each(Borrow::quarantine);
        borrows
    }

    /// The buffers are free before anyone hears of the end, but not before a failure is on record.
    pub fn finish(self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.node.fail(error);
        }
        drop((self.input, self.output));
        self.node.finish(Ok(()));
    }
}
