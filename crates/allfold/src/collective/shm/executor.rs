//! What moves the bytes of a collective on one host: the calling thread, or a GPU.

use allfold_proto::call::Checked;
use allfold_proto::shm::tuning::LONGEST_PIECE;
use allfold_proto::shm::{Plan, Stage};

use super::cpu_executor::{Mover, Operands};
use super::route::Window;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::{Folder, Lease};

/// A call whose signatures match.
pub(crate) struct Matched<'a> {
    pub group: &'a GroupState,
    pub seq: u64,
    pub call: &'a Checked,
    pub plan: &'a Plan,
    pub windows: &'a [Window],
    pub folder: &'a mut Folder,
}

pub(crate) trait Carrier {
    /// The piece where no slot limits it.
    const LONGEST_PIECE: usize;
    /// Whether plans should mind the CPU's caches.
    const IS_CPU: bool = false;

    /// Returns whether the ranks have settled what `reroute` will do. If not, it is called again.
    fn agree_on_routes(&mut self, group: &GroupState, seq: u64) -> Result<bool, Failed>;
    /// Replaces routes with better ones, in the same way on every rank. `lease` is for this rank's.
    fn reroute(
        &mut self,
        group: &GroupState,
        seq: u64,
        windows: &mut [Window],
        lease: &mut Option<Lease>,
    );
    /// Finds the memory behind a rank's route. Returns false while it is on its way.
    fn map(
        &mut self,
        group: &GroupState,
        seq: u64,
        rank: usize,
        window: &mut Window,
    ) -> Result<bool, Failed>;
    /// Begins a stage of a slice, and returns whether it has ended too.
    fn carry(&mut self, call: Matched<'_>, stage: Stage, slice: usize) -> Result<bool, Failed>;
    /// A stage that has ended since `carry` returned. Those of one kind end in order.
    fn next_ended(
        &mut self,
        group: &GroupState,
        seq: u64,
    ) -> Result<Option<(Stage, usize)>, Failed>;
    /// Whether every stage that was begun has ended.
    fn is_idle(&self) -> bool;
}

/// The calling thread, which ends each stage at once.
impl Carrier for Operands<'_> {
    const LONGEST_PIECE: usize = LONGEST_PIECE;
    const IS_CPU: bool = true;

    #[inline]
    fn agree_on_routes(&mut self, _: &GroupState, _: u64) -> Result<bool, Failed> {
        Ok(true)
    }

    #[inline]
    fn reroute(&mut self, _: &GroupState, _: u64, _: &mut [Window], _: &mut Option<Lease>) {}

    fn map(
        &mut self,
        group: &GroupState,
        _: u64,
        rank: usize,
        window: &mut Window,
    ) -> Result<bool, Failed> {
        if rank == group.rank {
            return Ok(true);
        }
        window.map(group, rank).map_err(|cause| {
            group.abort(&format!("could not map a shared buffer of rank {rank}: {cause}"));
            Failed
        })
    }

    #[inline]
    fn carry(&mut self, call: Matched<'_>, stage: Stage, slice: usize) -> Result<bool, Failed> {
        let Matched { group, seq, call, plan, windows, folder } = call;
        let mover = Mover { group, seq, windows, plan, operands: *self };
        let began = group.flight_recorder.begin_stage();
        let moved = match plan.swaps {
            true => mover.run_round(plan.round(stage, slice), call, folder),
            false => plan.steps(stage, slice, |step| mover.run(step, call, folder)),
        };
        moved.map_err(|bad| Failed::rejecting(group, bad))?;
        if let Some(began) = began {
            group.flight_recorder.end_stage(began, (seq, stage.name()), Some(slice), None);
        }
        Ok(true)
    }

    #[inline]
    fn next_ended(&mut self, _: &GroupState, _: u64) -> Result<Option<(Stage, usize)>, Failed> {
        Ok(None)
    }

    #[inline]
    fn is_idle(&self) -> bool {
        true
    }
}
