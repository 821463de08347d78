//! [`Queue`], which has the async calls: each borrows its buffers, joins a stream, and returns a
//! [`Work`].

use std::sync::{Arc, Weak};
use std::time::Duration;

use allfold_kernels::DType;
use allfold_proto::call::{Call, Checked, Collective};

use super::op::Op;
use super::split::Split;
use super::{Group, Source};
use crate::device;
use crate::device::{Device, MAX_SOURCES};
use crate::element::{Element, call_on};
use crate::error::{Error, Result};
use crate::memory::{Access, Borrow, Buffer, Holder, Task, View};
use crate::p2p::{Direction, Envelope};
use crate::stream::{Driver, Kind, Node, Order, Stream, Work};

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
    /// More CUDA streams whose work a call comes after.
    others: &'a [device::CudaStream],
    /// Replaces the group's time-out for a collective.
    timeout: Option<Duration>,
}

impl Group {
    /// The async calls, on the group's own stream.
    pub fn queue(&self) -> Queue<'_> {
        self.queue_on(self.stream())
    }

    /// The async calls, on another stream. Collectives still run in the order of their calls.
    pub fn queue_on<'a>(&'a self, stream: &'a Stream) -> Queue<'a> {
        Queue::new(self, stream)
    }
}

impl<'a> Queue<'a> {
    fn new(group: &'a Group, stream: &'a Stream) -> Self {
        Self { group, stream, others: &[], timeout: None }
    }

    pub(super) fn with_timeout(self, timeout: Option<Duration>) -> Self {
        Self { timeout, ..self }
    }

    /// For arrays that bring CUDA streams of their own.
    pub(super) fn after(self, others: &'a [device::CudaStream]) -> Self {
        Self { others, ..self }
    }

    /// Queues [`Group::all_reduce_into`].
    pub fn all_reduce<T: Element>(
        self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        op: Op,
    ) -> Result<Work> {
        self.typed(call_on::<T>(Collective::AllReduce).op(op.for_kernels()), input, output)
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
        self.typed(
            call_on::<T>(Collective::ReduceScatter).op(op.for_kernels()).split(split.counts()),
            input,
            output,
        )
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
        self.typed(
            call_on::<T>(Collective::Scatter).split(split.counts()).root(root),
            input,
            output,
        )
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
        self.collective(&call_on::<u8>(Collective::Barrier), [0; 2], [None; 2])
    }

    /// Queues [`Group::send`].
    pub fn send<T: Element>(self, data: &Buffer<T>, to: usize, tag: u64) -> Result<Work> {
        self.transfer(Direction::Send, data, to.into(), tag)
    }

    /// Queues [`Group::recv`]. [`Work::source`] then says who sent the message.
    pub fn recv<T: Element>(
        self,
        data: &Buffer<T>,
        from: impl Into<Source>,
        tag: u64,
    ) -> Result<Work> {
        self.transfer(Direction::Recv, data, from.into(), tag)
    }

    fn typed<T: Element>(
        self,
        call: Call<'_>,
        input: &Buffer<T>,
        output: &Buffer<T>,
    ) -> Result<Work> {
        self.collective(
            &call,
            [input.len(), output.len()],
            [Some(input.view()), Some(output.view())],
        )
    }

    pub(super) fn collective(
        self,
        call: &Call<'_>,
        lens: [usize; 2],
        views: [Option<&View>; 2],
    ) -> Result<Work> {
        let op_queue = &self.group.0.runtime.collectives;
        let group = &*op_queue.group;
        group.context.fork_guard.check()?;
        // The number is drawn under the stream's lock, so that the two orders agree.
        let mut tail = self.stream.tail()?;
        let seq = op_queue.next_seq();
        let label = group.label(call.collective.name(), Some(seq));
        let node = tail.node(label, Kind::Call(Arc::downgrade(op_queue) as Weak<dyn Driver>));
        let prepare = || {
            if group.must_fail(seq) {
                return Err(group.error(&node.label));
            }
            let mut checked = call.check(lens, group.rank, group.size())?;
            let input = views[0].filter(|_| checked.reads_input);
            let output = views[1].filter(|_| checked.writes_output);
            if device_of(call.dtype, [input, output])?.is_some() {
                if group.multi_host.is_none() && group.size() > MAX_SOURCES {
                    return Err(Error::invalid(format_args!(
                        "on one host, at most {MAX_SOURCES} ranks can use CUDA memory together"
                    )));
                }
                checked.signature = checked.signature.on_device();
            }
            let mut access = Access::Write;
            if let Some((input, output)) = input.zip(output)
                && is_in_place(call, &checked, group.size(), input, output)?
            {
                access = access_in_place(call.collective);
            }
            let output = output.map(|view| (view, access));
            Ok((checked, self.task(&node, Order::Collective, input, output)?))
        };
        match prepare() {
            Ok((checked, task)) => {
                tail.append(&node, Order::Collective);
                node.launch(None);
                op_queue.submit(seq, call, checked, task, self.timeout);
                Ok(Work::of_call(node))
            }
            Err(cause) => Err(op_queue.refuse(seq, call.collective, cause)),
        }
    }

    fn transfer<T: Element>(
        self,
        direction: Direction,
        data: &Buffer<T>,
        peer: Source,
        tag: u64,
    ) -> Result<Work> {
        self.post(self.group.envelope::<T>(direction, peer, tag)?, data.view())
    }

    pub(super) fn post(self, envelope: Envelope, view: &View) -> Result<Work> {
        let op_queue = &self.group.0.runtime.transfers;
        let mut tail = self.stream.tail()?;
        let driver = Arc::downgrade(op_queue) as Weak<dyn Driver>;
        let node = tail.node(envelope.label(&op_queue.group), Kind::Call(driver));
        let (input, output) = match envelope.direction {
            Direction::Send => (Some(view), None),
            Direction::Recv => (None, Some((view, Access::Write))),
        };
        let task = device_of(envelope.dtype, [Some(view), None])
            .and_then(|_| self.task(&node, Order::Transfer, input, output));
        let task =
            task.map_err(|error| error.within(format_args!("{} was refused", node.label)))?;
        tail.append(&node, Order::Transfer);
        node.launch(None);
        op_queue.submit(envelope, task);
        Ok(Work::of_call(node))
    }

    fn task(
        self,
        node: &Arc<Node>,
        order: Order,
        input: Option<&View>,
        output: Option<(&View, Access)>,
    ) -> Result<Task> {
        let record = |cuda: &device::CudaStream| cuda.refuse_capture().and_then(|()| cuda.record());
        let device_dependencies =
            self.stream.cuda().into_iter().chain(self.others).map(record).collect::<Result<_>>()?;
        let claims = [input.map(|view| (view, Access::Read)), output];
        let claims: Vec<_> = claims.into_iter().flatten().collect();
        let mut borrows = Borrow::take_all(&claims, &Holder::Call(Arc::clone(node), order))?;
        let output = output.and_then(|_| borrows.pop());
        Ok(Task { node: Arc::clone(node), input: borrows.pop(), output, device_dependencies })
    }
}

/// The GPU that has both operands, or `None` if the host has.
fn device_of(dtype: DType, views: [Option<&View>; 2]) -> Result<Option<Device>> {
    let [input, output] = views.map(|view| view.map(View::device));
    if let Some(places) = input.zip(output).filter(|(input, output)| input != output) {
        let name = |place: Option<Device>| place.map_or("the host".to_owned(), |it| it.to_string());
        let (input, output) = (name(places.0), name(places.1));
        return Err(Error::invalid(format_args!(
            "the input is on {input}, but the output on {output}"
        )));
    }
    let device = input.or(output).flatten();
    if device.is_some() {
        views.into_iter().flatten().try_for_each(|view| view.check_for_kernels(dtype))?;
    }
    Ok(device)
}

/// The access that a call in place needs to its output. The root of a broadcast or a scatter has
/// its own block already, so it only reads.
pub(super) fn access_in_place(collective: Collective) -> Access {
    match collective {
        Collective::Broadcast | Collective::Scatter => Access::Read,
        _ => Access::Write,
    }
}

/// Whether the operands have the call's in-place form. Any other overlap is an error.
pub(super) fn is_in_place(
    call: &Call<'_>,
    checked: &Checked,
    size: usize,
    input: &View,
    output: &View,
) -> Result<bool> {
    let is_same = || input.bytes() == output.bytes() && input.is_part_of(output, 0);
    let (is_in_place, form) = match call.collective {
        Collective::AllGather | Collective::Gather => (
            input.is_part_of(output, checked.own_block_at[1]),
            "the input must be this rank's block of the output",
        ),
        Collective::ReduceScatter | Collective::Scatter => (
            output.is_part_of(input, checked.own_block_at[0]),
            "the output must be this rank's block of the input",
        ),
        Collective::AllToAll => {
            let tables = || call.tables(checked, size);
            let has_one_split = tables().take(size).eq(tables().skip(size));
            (is_same() && has_one_split, "they must be the same view, with the same split")
        }
        _ => (is_same(), "they must be the same view"),
    };
    if !is_in_place && input.aliases(output) {
        return Err(Error::invalid(format_args!(
            "the input and the output overlap; in place, {form}"
        )));
    }
    Ok(is_in_place)
}
