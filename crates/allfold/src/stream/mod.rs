//! Streams, events and work handles, which order async calls as CUDA's streams order kernels.
//! Nothing here knows of ranks.
//!
//! A stream has no thread. It links each new item to the earlier ones that it must come after,
//! and whoever ends an item releases the next.

mod cuda_marker;
mod event;
mod limit;
#[cfg(all(test, loom))]
mod models;
mod node;
mod position;
mod several;
mod work;

use std::ffi::c_void;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::device::{self, poll_until};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::{DEFAULT_TIMEOUT, Settings};
use crate::sync::{AtomicBool, Mutex, MutexGuard, Ordering};
use crate::sys::fork::ForkGuard;
use cuda_marker::CudaMarker;
use event::DeviceWait;
pub use event::Event;
pub use limit::interruptible;
pub(crate) use limit::{Limit, WaitError, is_in_interrupt_check};
use node::StreamContext;
pub use node::Waiter;
pub(crate) use node::{Driver, Kind, Label, Node};
pub(crate) use position::StreamPosition;
pub use work::Work;

/// An ordered queue of calls and closures. Clones are the same stream.
///
/// Each item starts after the one before it has ended, except that sends and receives run beside
/// other calls unless they share a buffer. When an item fails, those behind it are skipped and
/// fail with its error. Once a wait has returned that error, the stream takes new work. Calls that
/// fail side by side each have an error of their own.
///
/// A stream from a [`Device`](crate::device::Device) also has a CUDA stream. Each item then comes
/// after the device work that was queued there before it.
#[derive(Clone)]
pub struct Stream(Arc<Shared>);

struct Shared {
    ends: Mutex<Ends>,
    /// Whether `Ends::fence` is set, so that a blocking call need not lock.
    has_fence: AtomicBool,
    context: Arc<StreamContext>,
    sync_timeout: Duration,
    fork_guard: ForkGuard,
    cuda: Option<Arc<device::CudaStream>>,
}

/// The newest items of a stream. Every other item comes before one of them.
struct Ends {
    position: StreamPosition,
    /// The last closure or wait for an event. Everything comes after it.
    fence: Option<Arc<Node>>,
    collective: Option<Arc<Node>>,
    transfers: Vec<Arc<Node>>,
    /// The last event or `synchronize`. The next comes after it, so that they end in order.
    mark: Option<Arc<Node>>,
}

/// What a call comes after, besides the fence.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// The collective before it.
    Collective,
    /// Nothing.
    Transfer,
}

/// The end of a stream, held while one item is added.
pub(crate) struct Tail<'a> {
    stream: &'a Shared,
    ends: MutexGuard<'a, Ends>,
}

impl Stream {
    /// Makes an empty stream. Fails if an `ALLFOLD_*` variable has a bad value.
    pub fn new() -> Result<Self> {
        Ok(Self::with_sync_timeout(Settings::from_env()?.sync_timeout))
    }

    pub(crate) fn with_sync_timeout(sync_timeout: Duration) -> Self {
        Self::over(None, sync_timeout)
    }

    pub(crate) fn on_device(cuda: device::CudaStream) -> Result<Self> {
        Ok(Self::over(Some(Arc::new(cuda)), Settings::from_env()?.sync_timeout))
    }

    fn over(cuda: Option<Arc<device::CudaStream>>, sync_timeout: Duration) -> Self {
        Self(Arc::new(Shared {
            ends: Mutex::new(Ends {
                position: StreamPosition::on_new_stream(),
                fence: None,
                collective: None,
                transfers: Vec::new(),
                mark: None,
            }),
            has_fence: AtomicBool::new(false),
            context: Arc::default(),
            sync_timeout,
            fork_guard: ForkGuard::new(),
            cuda,
        }))
    }

    /// The `CUstream` of a stream on a GPU, for kernels of your own. Calls that have not ended do
    /// not hold such kernels back, so launch them after a wait, or in [`run`](Self::run).
    pub fn cuda_handle(&self) -> Option<*mut c_void> {
        self.cuda().map(device::CudaStream::handle)
    }

    pub(crate) fn cuda(&self) -> Option<&device::CudaStream> {
        self.0.cuda.as_deref()
    }

    /// Queues a closure. It runs on another thread, and may borrow the buffers of calls that are
    /// queued behind it. An error or a panic in it fails its [`Work`] as [`ErrorKind::Closure`].
    ///
    /// On a CUDA stream, it ends once the device has run what it launched there.
    pub fn run(
        &self,
        closure: impl FnOnce() -> Result<(), Box<dyn std::error::Error + Send + Sync>> + Send + 'static,
    ) -> Result<Work> {
        // The marker may be the last to hold its event, so it has to outlive the lock.
        let (mut tail, _on_device) = self.tail_behind_device()?;
        let node = tail.node(Label::plain("a closure"), Kind::Closure);
        tail.ends.all().for_each(|end| node.come_after(end));
        tail.ends.collective = None;
        tail.ends.transfers.clear();
        tail.set_fence(Some(Arc::clone(&node)));
        drop(tail);

        let (own, cuda) = (Arc::clone(&node), self.0.cuda.clone());
        node.launch(Some(Box::new(move || {
            let is_cleared = matches!(own.clearance(), Some(Ok(())));
            // A skipped closure is dropped in here too, since that also runs the user's code.
            let body = AssertUnwindSafe(move || match is_cleared {
                true => closure().map_err(|cause| format!("failed: {cause}")),
                false => Ok(()),
            });
            let outcome = own.position.run_closure(|| catch_unwind(body));
            let outcome = outcome.unwrap_or_else(|panic| Err(describe_panic(&*panic)));
            let outcome = outcome.map_err(|how| {
                Error::new(ErrorKind::Closure, format!("a closure on the stream {how}"))
            });
            own.finish(outcome.and(cuda.filter(|_| is_cleared).map_or(Ok(()), |it| drain(&it))));
        })));
        Ok(Work::new(node, DEFAULT_TIMEOUT))
    }

    /// Makes an event that is reached when everything queued so far has ended.
    pub fn record(&self) -> Result<Event> {
        self.mark("the work before an event")
    }

    /// Makes everything that is queued from now on wait for `event`. Returns at once.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        let marker = &event.hand_over().node;
        marker.fork_guard.check()?;
        if let Some((cuda, cuda_marker)) = self.cuda().zip(event.cuda_marker()) {
            self.0.fork_guard.check()?;
            cuda.refuse_capture()?;
            cuda.wait(&cuda_marker.event)?;
        }
        let mut tail = self.tail()?;
        tail.ends.position.follow(&marker.position);
        let node = tail.marker("the wait for an event");
        for earlier in tail.ends.fence.iter().chain([marker]) {
            node.come_after(earlier);
        }
        tail.set_fence(Some(Arc::clone(&node)));
        drop(tail);
        node.launch(None);
        Ok(())
    }

    /// Waits for everything queued so far, and returns the first error among it.
    ///
    /// After `ALLFOLD_SYNC_TIMEOUT` (30 s) it returns [`ErrorKind::TimedOut`], and says which call
    /// is stuck on whom. The calls go on.
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_timeout(self.0.sync_timeout)
    }

    /// Like [`synchronize`](Self::synchronize), with a time-out of the caller's.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        let event = self.mark("the work on the stream")?;
        refuse_to_wait_for_itself(&event.hand_over().node)?;
        event.synchronize_timeout(timeout)
    }

    /// Whether there may be closures or events that a blocking collective comes after.
    #[inline]
    pub(crate) fn has_fence(&self) -> bool {
        self.0.has_fence.load(Ordering::Acquire)
    }

    /// Waits for the closures and events that a blocking collective comes after.
    pub(crate) fn wait_for_fence(&self, deadline: Duration) -> Result<()> {
        let Some(node) = self.tail()?.ends.fence.clone() else {
            return Ok(());
        };
        refuse_to_wait_for_itself(&node)?;
        Work::new(node, deadline).wait()
    }

    fn mark(&self, what: &'static str) -> Result<Event> {
        let (mut tail, on_device) = self.tail_behind_device()?;
        let node = tail.marker(what);
        tail.ends.all().for_each(|end| node.come_after(end));
        tail.ends.mark = Some(Arc::clone(&node));
        drop(tail);
        node.launch(None);
        let deadline = self.0.sync_timeout;
        Ok(Event::new(Work::new(node, deadline), on_device))
    }

    /// On a CUDA stream, this first adds an item that ends once the device has run what is queued
    /// there now.
    fn tail_behind_device(&self) -> Result<(Tail<'_>, Option<DeviceWait>)> {
        self.0.fork_guard.check()?;
        let cuda_marker = self.cuda().map(CudaMarker::new).transpose()?;
        let mut tail = self.tail()?;
        let Some(cuda_marker) = cuda_marker else { return Ok((tail, None)) };
        let cuda_marker = cuda_marker.place(tail.ends.all().any(|end| !end.is_done()));
        let node = tail.node(Label::plain("earlier work on the CUDA stream"), Kind::DeviceWait);
        tail.ends.all().for_each(|end| node.come_after(end));
        tail.ends.mark = Some(Arc::clone(&node));
        let (own, awaited) = (Arc::clone(&node), Arc::clone(&cuda_marker));
        node.launch(Some(Box::new(move || own.finish(poll_until(|| awaited.is_passed())))));
        Ok((tail, Some((node, cuda_marker))))
    }

    pub(crate) fn tail(&self) -> Result<Tail<'_>> {
        self.0.fork_guard.check()?;
        let mut tail = Tail { stream: &self.0, ends: self.0.ends.lock() };
        if tail.ends.fence.as_deref().is_some_and(Node::is_settled) {
            tail.set_fence(None);
            tail.ends.position.forget_awaited();
        }
        Ok(tail)
    }
}

impl Tail<'_> {
    /// Makes the next item. It is not on the stream until `append`.
    pub fn node(&mut self, label: Label, kind: Kind) -> Arc<Node> {
        let context = Arc::clone(&self.stream.context);
        Node::new(label, self.ends.position.advance(), kind, context)
    }

    pub fn append(&mut self, node: &Arc<Node>, order: Order) {
        let ends = &mut *self.ends;
        node.inherit_from_stream();
        if let Some(fence) = &ends.fence {
            node.come_after(fence);
        }
        match order {
            Order::Collective => {
                if let Some(previous) = ends.collective.replace(Arc::clone(node)) {
                    node.come_after(&previous);
                }
            }
            Order::Transfer => {
                // Only when full, which keeps the cost for each call constant.
                if ends.transfers.len() == ends.transfers.capacity() {
                    ends.transfers.retain(|node| !node.is_settled());
                    ends.transfers.reserve(ends.transfers.len());
                }
                ends.transfers.push(Arc::clone(node));
            }
        }
    }

    pub fn marker(&mut self, what: &'static str) -> Arc<Node> {
        self.node(Label::plain(what), Kind::Marker(OnceLock::new()))
    }

    fn set_fence(&mut self, fence: Option<Arc<Node>>) {
        let has_fence = &self.stream.has_fence;
        has_fence.store(fence.is_some(), Ordering::Release);
        self.ends.fence = fence;
    }
}

impl Ends {
    fn all(&self) -> impl Iterator<Item = &Arc<Node>> {
        let ordered = self.fence.iter().chain(&self.collective);
        ordered.chain(&self.transfers).chain(&self.mark)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}

fn drain(cuda: &device::CudaStream) -> Result<()> {
    cuda.refuse_capture()?;
    let launched = cuda.record()?;
    poll_until(|| launched.is_reached())
}

fn refuse_to_wait_for_itself(node: &Node) -> Result<()> {
    match StreamPosition::of_running_closure() {
        Some(closure) if closure.shares_stream_with(&node.position) => {
            Err(Error::invalid("a closure cannot wait for the stream that it runs on"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn describe_panic(panic: &(dyn std::any::Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    match text.or_else(|| panic.downcast_ref::<&str>().copied()) {
        Some(text) => format!("panicked: {text}"),
        None => "panicked".to_owned(),
    }
}
