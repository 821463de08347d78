//! The interface to whatever moves the bytes of a one-host collective: the calling thread, or a
//! GPU.

use allfold_proto::call::Checked;
use allfold_proto::shm::tuning::LONGEST_PIECE;
use allfold_proto::shm::{Plan, SliceStage};

use super::cpu_executor::CpuStepRunner;
use super::route::Window;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::operands::Operands;
use crate::memory::{FoldScratch, StagingLease};

/// A call whose signature is the same on all ranks, with all that its stages need.
pub(crate) struct MatchedCall<'a> {
    pub group: &'a GroupState,
    pub seq: u64,
    pub call: &'a Checked,
    pub plan: &'a Plan,
    pub windows: &'a [Window],
    pub fold_scratch: &'a mut FoldScratch,
}

/// Copies and reduces data for a `ShmRun`, which decides what may run and when.
pub(crate) trait Executor {
    /// The length of a piece, in bytes, when no slot limits it.
    const LONGEST_PIECE: usize;
    /// Whether plans should be tuned for the CPU's caches.
    const IS_CPU: bool = false;

    /// Returns whether the ranks have agreed on what `reroute` will do. If not, it is called again.
    fn agree_on_routes(&mut self, group: &GroupState, seq: u64) -> Result<bool, Failed>;
    /// Replaces routes with better ones, in the same way on every rank. If this rank's route
    /// changes, so does `lease`, which holds its slots.
    fn reroute(
        &mut self,
        group: &GroupState,
        seq: u64,
        windows: &mut [Window],
        lease: &mut Option<StagingLease>,
    );
    /// Finds the memory that a rank's route refers to. Returns false while it is not yet mapped.
    fn map(
        &mut self,
        group: &GroupState,
        seq: u64,
        rank: usize,
        window: &mut Window,
    ) -> Result<bool, Failed>;
    /// Starts one stage of a slice, and returns whether the stage has already ended.
    fn start_stage(
        &mut self,
        call: MatchedCall<'_>,
        stage: SliceStage,
        slice: usize,
    ) -> Result<bool, Failed>;
    /// Returns a stage that was still running when `start_stage` returned, and has ended since.
    /// Stages of one kind end in order.
    fn next_ended(
        &mut self,
        group: &GroupState,
        seq: u64,
    ) -> Result<Option<(SliceStage, usize)>, Failed>;
    /// Whether every stage that was begun has ended.
    fn is_idle(&self) -> bool;
}

/// The CPU executor. It runs each stage to its end on the calling thread.
impl Executor for Operands<'_> {
    const LONGEST_PIECE: usize = LONGEST_PIECE;
    const IS_CPU: bool = true;

    #[inline]
    fn agree_on_routes(&mut self, _: &GroupState, _: u64) -> Result<bool, Failed> {
        Ok(true)
    }

    #[inline]
    fn reroute(&mut self, _: &GroupState, _: u64, _: &mut [Window], _: &mut Option<StagingLease>) {}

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
    fn start_stage(
        &mut self,
        call: MatchedCall<'_>,
        stage: SliceStage,
        slice: usize,
    ) -> Result<bool, Failed> {
        let MatchedCall { group, seq, call, plan, windows, fold_scratch } = call;
        let runner = CpuStepRunner { group, seq, windows, plan, operands: *self };
        let began = group.flight_recorder.begin_stage();
        let moved = match plan.swaps {
            true => runner.run_round(plan.round(stage, slice), call, fold_scratch),
            false => plan.steps(stage, slice, |step| runner.run(step, call, fold_scratch)),
        };
        moved.map_err(|bad| Failed::bad_peer_data(group, bad))?;
        if let Some(began) = began {
            group.flight_recorder.end_stage(began, (seq, stage.name()), Some(slice), None);
        }
        Ok(true)
    }

    #[inline]
    fn next_ended(
        &mut self,
        _: &GroupState,
        _: u64,
    ) -> Result<Option<(SliceStage, usize)>, Failed> {
        Ok(None)
    }

    #[inline]
    fn is_idle(&self) -> bool {
        true
    }
}
