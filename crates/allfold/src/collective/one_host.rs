//! The algorithm for a group on one host: shared memory for a call on the CPU, and programs for a
//! call on a GPU.
//!
//! Both kinds of call compare their signatures through the mailboxes' cells. So a rank that calls
//! on a GPU while another calls on the CPU finds the mismatch.

use super::algorithm::{Algorithm, CallContext};
use super::program::run::ProgramRun;
use super::shm::run::ShmRun;
use crate::device::CudaEvent;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::polling::Advance;
use crate::transport::ChannelKind;

pub(crate) struct OneHost {
    shm: ShmRun,
    /// Made for the first call on a GPU.
    program: Option<Box<ProgramRun>>,
}

impl OneHost {
    pub fn new(group: &GroupState) -> Self {
        Self { shm: ShmRun::new(group), program: None }
    }

    /// The one that the call is in.
    fn current(&self) -> &dyn Algorithm {
        match &self.program {
            Some(program) if !self.shm.is_active() => &**program,
            _ => &self.shm,
        }
    }

    #[cold]
    fn start_on_device(
        &mut self,
        cx: CallContext<'_>,
        tables: impl Iterator<Item = u64>,
    ) -> Result<Advance, Failed> {
        let new = || Box::new(ProgramRun::new(cx.group, ChannelKind::EvenCalls));
        let program = self.program.get_or_insert_with(new);
        cx.group.awaited.lock().clear();
        program.start(cx, tables)?;
        self.shm.post_signature(cx, program.tables.iter().copied()).map(|()| Advance::Moved)
    }

    #[cold]
    fn poll_on_device(&mut self, cx: CallContext<'_>) -> Result<Advance, Failed> {
        if self.shm.is_active() {
            match self.shm.poll(cx)? {
                // The ranks that entered earlier may be asleep.
                Advance::Done => cx.group.notify_all(),
                pending => return Ok(pending),
            }
        }
        self.program.as_mut().map_or(Ok(Advance::Done), |program| program.poll(cx))
    }
}

impl Algorithm for OneHost {
    #[inline(always)]
    fn start(
        &mut self,
        cx: CallContext<'_>,
        tables: impl Iterator<Item = u64>,
    ) -> Result<Advance, Failed> {
        match cx.call.signature.is_on_device() {
            true => self.start_on_device(cx, tables),
            false => self.shm.start(cx, tables),
        }
    }

    #[inline(always)]
    fn poll(&mut self, cx: CallContext<'_>) -> Result<Advance, Failed> {
        if cx.call.signature.is_on_device() { self.poll_on_device(cx) } else { self.shm.poll(cx) }
    }

    fn abort(&mut self, group: &GroupState) {
        self.shm.abort(group);
        self.program.iter_mut().for_each(|program| program.abort(group));
    }

    fn is_active(&self) -> bool {
        self.current().is_active()
    }

    fn awaited(&self, group: &GroupState) -> Option<usize> {
        self.current().awaited(group)
    }

    #[inline]
    fn take_late_rank(&mut self) -> Option<usize> {
        self.shm.take_late_rank()
    }

    fn needed_absent_rank(&self, group: &GroupState) -> Option<usize> {
        self.current().needed_absent_rank(group)
    }

    fn awaits_device(&self) -> bool {
        self.current().awaits_device()
    }

    fn device_work(&self) -> Option<Vec<CudaEvent>> {
        self.current().device_work()
    }

    fn has_exposed_buffers(&self, group: &GroupState) -> bool {
        self.current().has_exposed_buffers(group)
    }
}
