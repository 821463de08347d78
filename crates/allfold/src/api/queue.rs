//! [`Queue`], which has the async calls: each borrows its buffers, joins a stream, and returns a
//! [`Work`].

use std::sync::{Arc, Weak};
use std::time::Duration;

use allfold_proto::call::{Call, Collective, Variant};

use super::blocking::scan_on;
use super::op::Op;
use super::request::{Operand, Request, device_of};
use super::split::Split;
use super::{Group, Source, Tag};
use crate::device::{CudaEvent, CudaStream};
use crate::element::{Element, call_on};
use crate::error::{Error, Result};
use crate::memory::foreign::KeptBorrows;
use crate::memory::{Access, Buffer, Task, View};
use crate::p2p::{Direction, Envelope};
use crate::stream::{Driver, Kind, Label, Order, Stream, Work};

/// Queues a group's calls on a stream. It comes from [`Group::queue`] or [`Group::queue_on`].
///
/// Each method does what the `_into` method of [`Group`] does, but returns at once. The call
/// borrows its buffers until it ends. Another call may use them meanwhile only if the same stream,
/// or an event, orders the two.
///
/// For a call in place, pass the same view twice. Where one operand is a single block, pass this
/// rank's [`slice`](Buffer::slice) of the other. Any other overlap is refused.
///
/// The buffers of a collective are on the host on all ranks, or on a [GPU](crate::api::cuda) on
/// all.
#[derive(Clone, Copy, Debug)]
pub struct Queue<'a> {
    group: &'a Group,
    stream: &'a Stream,
}

impl Group {
    /// The async calls, on the group's own stream.
    pub fn queue(&self) -> Queue<'_> {
        self.queue_on(self.stream())
    }

    /// The async calls, on another stream. Collectives still run in the order of their calls.
    pub fn queue_on<'a>(&'a self, stream: &'a Stream) -> Queue<'a> {
        Queue { group: self, stream }
    }
}

impl Queue<'_> {
    /// Queues [`Group::all_reduce_into`].
    pub fn all_reduce<T: Element>(
        self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        op: Op,
    ) -> Result<Work> {
        self.typed(call_on::<T>(Collective::AllReduce).op(op.for_kernels()), input, output)
    }

    /// Queues [`Group::scan_into`], on buffers of the host.
    pub fn scan<T: Element>(self, input: &Buffer<T>, output: &Buffer<T>, op: Op) -> Result<Work> {
        self.typed(scan_on::<T>(Variant::Scan, op), input, output)
    }

    /// Queues [`Group::exclusive_scan_into`], on buffers of the host.
    pub fn exclusive_scan<T: Element>(
        self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        op: Op,
    ) -> Result<Work> {
        self.typed(scan_on::<T>(Variant::ExclusiveScan, op), input, output)
    }

    /// Queues [`Group::reduce_into`].
    pub fn reduce<T: Element>(
        self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        op: Op,
        root: usize,
    ) -> Result<Work> {
        self.typed(call_on::<T>(Collective::Reduce).op(op.for_kernels()).root(root), input, output)
    }

    /// Queues [`Group::reduce_scatter_into`].
    pub fn reduce_scatter<T: Element>(
        self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        op: Op,
        split: Split<'_>,
    ) -> Result<Work> {
        let call = call_on::<T>(Collective::ReduceScatter).op(op.for_kernels());
        self.typed(call.split(split.counts()), input, output)
    }

    /// Queues [`Group::all_gather_into`].
    pub fn all_gather<T: Element>(
        self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        split: Split<'_>,
    ) -> Result<Work> {
        self.typed(call_on::<T>(Collective::AllGather).split(split.counts()), input, output)
    }

    /// Queues [`Group::broadcast_into`].
    pub fn broadcast<T: Element>(
        self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        root: usize,
    ) -> Result<Work> {
        self.typed(call_on::<T>(Collective::Broadcast).root(root), input, output)
    }

    /// Queues [`Group::gather_into`].
    pub fn gather<T: Element>(
        self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        split: Split<'_>,
        root: usize,
    ) -> Result<Work> {
        self.typed(call_on::<T>(Collective::Gather).split(split.counts()).root(root), input, output)
    }

    /// Queues [`Group::scatter_into`].
    pub fn scatter<T: Element>(
        self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        split: Split<'_>,
        root: usize,
    ) -> Result<Work> {
        let call = call_on::<T>(Collective::Scatter).split(split.counts());
        self.typed(call.root(root), input, output)
    }

    /// Queues [`Group::all_to_all_into`]. In place, the two splits must be the same.
    pub fn all_to_all<T: Element>(
        self,
        input: &Buffer<T>,
        input_split: Split<'_>,
        output: &Buffer<T>,
        output_split: Split<'_>,
    ) -> Result<Work> {
        let call =
            call_on::<T>(Collective::AllToAll).splits(input_split.counts(), output_split.counts());
        self.typed(call, input, output)
    }

    /// Queues [`Group::barrier`].
    pub fn barrier(self) -> Result<Work> {
        self.collective(&call_on::<u8>(Collective::Barrier), [None; 2])
    }

    /// Queues [`Group::send`].
    pub fn send<T: Element>(self, data: &Buffer<T>, to: usize, tag: u64) -> Result<Work> {
        let envelope = self.group.send_envelope(T::dtype(), to, tag)?;
        self.post(envelope, data.view(), &[], None)
    }

    /// Queues [`Group::recv`]. [`Work::source`] then says who sent the message.
    pub fn recv<T: Element>(
        self,
        data: &Buffer<T>,
        from: impl Into<Source>,
        tag: u64,
    ) -> Result<Work> {
        let envelope = self.group.recv_envelope(T::dtype(), from.into(), tag.into())?;
        self.post(envelope, data.view(), &[], None)
    }

    /// Queues [`Group::recv_any_tag`]. [`Work::source`] and [`Work::tag`] then describe the message.
    pub fn recv_any_tag<T: Element>(
        self,
        data: &Buffer<T>,
        from: impl Into<Source>,
    ) -> Result<Work> {
        let envelope = self.group.recv_envelope(T::dtype(), from.into(), Tag::Any)?;
        self.post(envelope, data.view(), &[], None)
    }

    fn typed<T: Element>(
        self,
        call: Call<'_>,
        input: &Buffer<T>,
        output: &Buffer<T>,
    ) -> Result<Work> {
        let operands = [input, output]
            .map(|it| Some(Operand { view: it.view(), len: it.len(), region: None }));
        self.collective(&call, operands)
    }

    fn collective(self, call: &Call<'_>, operands: [Option<Operand<'_>>; 2]) -> Result<Work> {
        let request = Request::on_views(&self.group.0.runtime.group, call, operands);
        let request = request.map_err(|cause| self.group.refuse(call.name(), cause))?;
        self.submit(request, None, None)
    }

    /// Numbers a collective, borrows its operands and queues it. `timeout` replaces the group's.
    pub(super) fn submit(
        self,
        request: Request<'_>,
        timeout: Option<Duration>,
        kept: Option<&mut KeptBorrows>,
    ) -> Result<Work> {
        let op_queue = &self.group.0.runtime.collectives;
        let (group, call) = (&*op_queue.group, request.call);
        group.context.fork_guard.check()?;
        let events = self.record_events(&request.cuda_streams());
        let events = events.map_err(|cause| self.group.refuse(call.name(), cause))?;
        // The number is drawn under the stream's lock, so that the two orders agree.
        let mut tail = self.stream.tail()?;
        let seq = op_queue.next_seq();
        let label = group.label(call.name().as_str(), Some(seq));
        let node = tail.node(label, Kind::Call(Arc::downgrade(op_queue) as Weak<dyn Driver>));
        let [input, output] = request.views();
        let output = output.map(|view| (view, request.output_access()));
        let task = match group.must_fail(seq) {
            true => Err(group.error(&node.label)),
            false => Task::new(&node, Order::Collective, (input, output), kept),
        };
        let mut task = match task {
            Ok(task) => task,
            Err(cause) => {
                drop(tail);
                return Err(op_queue.refuse(seq, call.name(), cause));
            }
        };
        task.device_dependencies = events;
        tail.append(&node, Order::Collective);
        node.launch(None);
        op_queue.submit(seq, call, request.checked, task, timeout);
        Ok(Work::of_call(node))
    }

    pub(super) fn post(
        self,
        envelope: Envelope,
        view: &View,
        after: &[CudaStream],
        kept: Option<&mut KeptBorrows>,
    ) -> Result<Work> {
        let op_queue = &self.group.0.runtime.transfers;
        let label = envelope.label(&op_queue.group);
        let refused =
            |label: &Label, error: Error| error.within(format_args!("{label} was refused"));
        let events =
            device_of(envelope.dtype, [Some(view), None]).and_then(|_| self.record_events(after));
        let events = events.map_err(|error| refused(&label, error))?;
        let mut tail = self.stream.tail()?;
        let node = tail.node(label, Kind::Call(Arc::downgrade(op_queue) as Weak<dyn Driver>));
        let (input, output) = match envelope.direction {
            Direction::Send => (Some(view), None),
            Direction::Recv => (None, Some((view, Access::Write))),
        };
        let mut task = Task::new(&node, Order::Transfer, (input, output), kept)
            .map_err(|error| refused(&node.label, error))?;
        task.device_dependencies = events;
        tail.append(&node, Order::Transfer);
        node.launch(None);
        op_queue.submit(envelope, task);
        Ok(Work::of_call(node))
    }

    /// The events that a call comes after: one on its own CUDA stream, and one on each in `after`.
    fn record_events(self, after: &[CudaStream]) -> Result<Vec<CudaEvent>> {
        let record = |cuda: &CudaStream| cuda.refuse_capture().and_then(|()| cuda.record());
        self.stream.cuda().into_iter().chain(after).map(record).collect()
    }
}
