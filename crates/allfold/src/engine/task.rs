//! What a lane holds for an async call: its node on the stream, and its borrowed buffers.

use std::sync::Arc;

use crate::buffer::{Borrow, Span};
use crate::error::Result;
use crate::stream::Node;

pub(crate) struct Task {
    pub node: Arc<Node>,
    pub input: Option<Borrow>,
    pub output: Option<Borrow>,
}

impl Task {
    /// `None` while earlier items of the stream are running. Then either the buffers may be
    /// touched, or the call has to be skipped.
    pub fn start(&mut self) -> Option<Result<()>> {
        let clearance = self.node.clearance()?;
        let mut borrows = self.input.iter_mut().chain(&mut self.output);
        let activate = |borrow: &mut Borrow| {
            let refused =
                |error: crate::Error| error.within(format_args!("{} was skipped", self.node.label));
            borrow.activate().map_err(refused)
        };
        Some(clearance.and_then(|()| borrows.try_for_each(activate)))
    }

    /// Starts while `running`, the collective before it, has not ended. `None` while anything else
    /// holds it back; false if the two need the same bytes.
    pub fn start_behind(&mut self, running: &Self) -> Option<bool> {
        let mut borrows = self.input.iter_mut().chain(&mut self.output);
        self.node
            .awaits_only(&running.node)
            .then(|| borrows.all(|borrow| borrow.activate().is_ok()))
    }

    pub fn input(&self) -> Span<'_> {
        self.input.as_ref().map_or(Span::EMPTY, Borrow::span)
    }

    pub fn output(&self) -> Span<'_> {
        self.output.as_ref().map_or(Span::EMPTY, Borrow::span)
    }

    /// Takes the borrows out, so that they outlast the call.
    pub fn detain_borrows(&mut self) -> Vec<Borrow> {
        let borrows: Vec<_> = self.input.take().into_iter().chain(self.output.take()).collect();
        borrows.iter().for_each(Borrow::detain);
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
