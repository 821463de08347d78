//! What an operation queue holds for an async call: its node on the stream, and its borrowed
//! buffers.

use std::sync::Arc;

use super::access::Access;
use super::borrow::{Borrow, Claim};
use super::device_span::DeviceSpan;
use super::foreign::KeptBorrows;
use super::operands::DeviceOperands;
use super::span::Span;
use super::storage::View;
use crate::device::CudaEvent;
use crate::error::Result;
use crate::stream::{Node, Order};

pub(crate) struct Task {
    pub node: Arc<Node>,
    /// `None` also if it is the very view of the output, whose borrow then serves both.
    input: Option<Borrow>,
    pub output: Option<Borrow>,
    is_in_place: bool,
    /// Events that follow the device work that the call depends on. Each is removed once it is
    /// reached.
    pub device_dependencies: Vec<CudaEvent>,
}

impl Task {
    /// Books a call's buffers. Those in `kept` stay booked after its end. The task has no device
    /// dependencies yet.
    pub fn new(
        node: &Arc<Node>,
        order: Order,
        (input, output): (Option<&View>, Option<Claim<'_>>),
        kept: Option<&mut KeptBorrows>,
    ) -> Result<Self> {
        let is_in_place =
            input.zip(output).is_some_and(|(input, (output, _))| input.is_same_as(output));
        let claims = [input.filter(|_| !is_in_place).map(|view| (view, Access::Read)), output];
        let [input, output] = Borrow::book_both(claims, node, order, kept.map(|kept| &mut kept.0))?;
        // After the booking: a cancelled call releases its buffer only once it is on the stream's list.
        let uses = |other: &View| claims.iter().flatten().any(|(view, _)| view.aliases(other));
        node.inherit_from_cancelled(|buffer| buffer.downcast_ref().is_some_and(uses));
        Ok(Self {
            node: Arc::clone(node),
            input,
            output,
            is_in_place,
            device_dependencies: Vec::new(),
        })
    }

    pub fn input_borrow(&self) -> Option<&Borrow> {
        if self.is_in_place { self.output.as_ref() } else { self.input.as_ref() }
    }

    /// Tries to start the call. Returns `None` while earlier items of the stream are running. After
    /// `Ok` the buffers may be touched, and after an error the call has to be skipped.
    pub fn start(&mut self) -> Option<Result<()>> {
        let clearance = match self.node.clearance()? {
            Ok(()) => self.poll_device_dependencies().transpose()?,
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

    /// `None` until the device has reached all the events. They are polled, and no stream of
    /// allfold's waits for them, so a user's stream that is stuck holds up no other call.
    fn poll_device_dependencies(&mut self) -> Result<Option<()>> {
        while let Some(event) = self.device_dependencies.last() {
            let skipped =
                |error: crate::Error| error.within(format_args!("{} was skipped", self.node.label));
            if !event.is_reached().map_err(skipped)? {
                return Ok(None);
            }
            self.device_dependencies.pop();
        }
        Ok(Some(()))
    }

    /// Whether the call was waiting for device work at the last poll.
    pub fn awaits_device(&self) -> bool {
        !self.device_dependencies.is_empty() && self.node.clearance().is_some()
    }

    /// Starts while `running`, the collective before it, has not ended. `None` while anything else
    /// holds it back; false if the two need the same bytes.
    pub fn start_behind(&mut self, running: &Self) -> Option<bool> {
        if !self.node.awaits_only(&running.node) || self.poll_device_dependencies() != Ok(Some(()))
        {
            return None;
        }
        Some(self.input.iter_mut().chain(&mut self.output).all(|borrow| borrow.activate().is_ok()))
    }

    pub fn input(&self) -> Span<'_> {
        self.input_borrow().map_or(Span::EMPTY, Borrow::span)
    }

    pub fn output(&self) -> Span<'_> {
        self.output.as_ref().map_or(Span::EMPTY, Borrow::span)
    }

    /// `None` for a call on the host. Otherwise `input` and `output` are empty.
    pub fn on_device(&self) -> Option<DeviceOperands<'_>> {
        let device = self.input.as_ref().or(self.output.as_ref())?.view().device()?;
        let [input, output] = [self.input_borrow(), self.output.as_ref()]
            .map(|borrow| borrow.map_or(DeviceSpan::EMPTY, Borrow::device_span));
        Some(DeviceOperands { device, input, output })
    }

    /// Takes the borrows out, so that they outlast the call.
    pub fn quarantine_borrows(&mut self) -> Vec<Borrow> {
        let mut borrows: Vec<_> = self.input.take().into_iter().chain(self.output.take()).collect();
        borrows.iter_mut().for_each(Borrow::quarantine);
        borrows
    }

    /// Ends the call. A failure is recorded first, then the buffers are released, and only then are
    /// waiters told.
    pub fn finish(self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.node.fail(error);
        }
        drop((self.input, self.output));
        self.node.finish(Ok(()));
    }
}
