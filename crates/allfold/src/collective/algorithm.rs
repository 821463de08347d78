//! [`Algorithm`], the interface through which the runtime drives a collective.

use allfold_proto::call::Checked;

use crate::device::CudaEvent;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::polling::Advance;
use crate::memory::operands::Operands;
use crate::memory::task::Task;
use crate::sync::Ordering;

/// The call that an [`Algorithm`] is to start or poll.
#[derive(Clone, Copy)]
pub(crate) struct CallContext<'a> {
    pub group: &'a GroupState,
    pub seq: u64,
    pub call: &'a Checked,
    /// Empty for a call on a GPU, whose operands are in `task`.
    pub operands: Operands<'a>,
    /// The borrowed buffers of an async call.
    pub task: Option<&'a Task>,
    /// How often a poll may spin for its peers. `None` for a call from the queue, which never does.
    pub spins: Option<u32>,
}

impl CallContext<'_> {
    /// Whether every earlier collective has ended. If not, this one is running ahead.
    #[inline]
    pub fn has_its_turn(&self) -> bool {
        self.group.finished.load(Ordering::Acquire) + 1 == self.seq
    }
}

/// Takes this rank through one collective after another. No method blocks.
pub(crate) trait Algorithm {
    /// Returns `Moved` once the call has started, or `Done` if it has already ended. `tables` holds
    /// the lengths of uneven blocks.
    fn start(
        &mut self,
        cx: CallContext<'_>,
        tables: impl Iterator<Item = u64>,
    ) -> Result<Advance, Failed>
    where
        Self: Sized;
    /// Does what is possible now. After `Done` the algorithm is idle.
    fn poll(&mut self, cx: CallContext<'_>) -> Result<Advance, Failed>;
    /// Makes the algorithm idle after an error, and quarantines slots that peers may still use.
    fn abort(&mut self, group: &GroupState);

    fn is_active(&self) -> bool;
    /// The rank that the last poll was waiting for, if that is known.
    fn awaited(&self, group: &GroupState) -> Option<usize>;
    /// Where a call learns only afterwards which rank it has been waiting for: that rank, once.
    fn take_late_rank(&mut self) -> Option<usize> {
        None
    }
    /// After a poll that was `Stuck`: an absent rank without which the call cannot end.
    fn needed_absent_rank(&self, group: &GroupState) -> Option<usize>;
    /// Whether peers may write to the call's own buffers.
    fn has_exposed_buffers(&self, _group: &GroupState) -> bool {
        false
    }
    /// Whether the last poll found work under way on the GPU.
    fn awaits_device(&self) -> bool {
        false
    }
    /// For a call on a GPU: the events that must be reached before its memory is released.
    fn device_work(&self) -> Option<Vec<CudaEvent>> {
        None
    }
    /// Asks the connections that block the call to wake the thread, which is about to sleep.
    /// Returns whether the sleep must be brief.
    fn listen(&self, _group: &GroupState) -> bool {
        false
    }
}
