//! The state machine that takes one rank through a one-host collective. It never blocks.

use std::time::Duration;

use allfold_proto::call::{Checked, Collective, Posted, blocks_agree};
use allfold_proto::shm::tuning::{CELL_BYTES, DEPTH, INLINE_BYTES, LONGEST_PIECE, PAGE};
use allfold_proto::shm::{Next, Pipeline, Plan, Returns, SliceStage, Slots, tuning};

use super::cells::{PeerProgress, PostedCalls};
use super::cuda_executor::{CudaExecutor, CudaState};
use super::executor::{Executor, MatchedCall};
use super::route::{Exposed, Route, Window};
use super::{export, quick};
use crate::collective::{Algorithm, CallContext};
use crate::device::CudaEvent;
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::polling::Advance;
use crate::memory::operands::DeviceOperands;
use crate::memory::task::Task;
use crate::memory::{BadRange, FoldScratch, Span, StagingLease};
use crate::transport::{MailboxCell, TrafficClass};

/// A killed rank's GPU may write to our slots for this long, if a forked child keeps its CUDA
/// context alive.
const DEVICE_QUARANTINE: Duration = Duration::from_secs(1);

/// The algorithm for a group on one host.
pub(crate) struct ShmAlgorithm {
    run: ShmRun,
    /// Present during a call on CUDA memory.
    cuda_state: Option<CudaState>,
}

impl ShmAlgorithm {
    pub fn new(group: &GroupState) -> Self {
        Self { run: ShmRun::new(group.rank, group.size()), cuda_state: None }
    }
}

impl Algorithm for ShmAlgorithm {
    #[inline(always)]
    fn start(
        &mut self,
        CallContext { group, seq, call, operands, task, spins }: CallContext<'_>,
        tables: impl Iterator<Item = u64>,
    ) -> Result<Advance, Failed> {
        if let Some(DeviceOperands { device, input, .. }) = task.and_then(Task::on_device) {
            let state = self.cuda_state.get_or_insert_with(|| CudaState::new(group, device));
            if !group.must_fail(seq) && state.awaits_device_pool(group) {
                return Ok(Advance::Stuck);
            }
            self.run.enter_on_device(group, (seq, call), tables, (state, input.len()))?;
            return Ok(Advance::Moved);
        }
        let exposed = task.and_then(|task| export::expose(group, call, task));
        // A call on its caller's thread has had its chance at the short cut.
        let may_be_quick = spins.is_none() && exposed.is_none();
        if may_be_quick && quick::collective(group, seq, call, operands).is_some() {
            return Ok(Advance::Done);
        }
        self.run.enter(group, seq, call, tables, operands.input, exposed).map(|()| Advance::Moved)
    }

    #[inline(always)]
    fn poll(&mut self, mut cx: CallContext<'_>) -> Result<Advance, Failed> {
        match (cx.task.and_then(Task::on_device).zip(self.cuda_state.as_mut()), cx.spins) {
            (None, Some(spins)) => self.run.poll_spinning(cx, spins),
            (None, None) => self.run.poll(cx.group, &mut cx.operands),
            (Some((operands, cuda_state)), _) => {
                let advance =
                    self.run.poll(cx.group, &mut CudaExecutor { cuda_state, operands })?;
                self.cuda_state.take_if(|_| advance == Advance::Done);
                Ok(advance)
            }
        }
    }

    fn abort(&mut self, group: &GroupState) {
        self.run.phase = ShmPhase::Idle;
        self.run.windows.fill(Window::new(Route::Inline));
        if let Some(lease) = self.run.lease.take() {
            let least = if self.cuda_state.is_some() { DEVICE_QUARANTINE } else { Duration::ZERO };
            group.quarantine_for(least, TrafficClass::Collectives, lease);
        }
        self.cuda_state = None;
    }

    fn is_active(&self) -> bool {
        self.run.phase != ShmPhase::Idle
    }

    /// The first rank that has yet to enter the call.
    fn awaited(&self, group: &GroupState) -> Option<usize> {
        match self.run.phase {
            ShmPhase::Entering(rank) if rank != group.rank && rank < group.size() => Some(rank),
            _ => None,
        }
    }

    fn awaits_device(&self) -> bool {
        self.cuda_state.as_ref().is_some_and(|cuda_state| !cuda_state.is_idle())
    }

    fn device_work(&self) -> Option<Vec<CudaEvent>> {
        self.cuda_state.as_ref().map(CudaState::unfinished)
    }

    fn has_exposed_buffers(&self, group: &GroupState) -> bool {
        self.is_active() && matches!(self.run.windows[group.rank].route, Route::Shared(_))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ShmPhase {
    Idle,
    /// This rank has posted the call, and so have all ranks below the one given.
    Entering(usize),
    /// The calls match, but a peer's shared buffer or device pool is not mapped here yet.
    Mapping,
    Running,
}

/// The state of a group's current collective. It is reused, so that no call allocates.
struct ShmRun {
    phase: ShmPhase,
    seq: u64,
    call: Checked,
    folds_whole: bool,
    /// Whether every signature so far is the same as ours.
    all_signatures_match: bool,
    /// Whether a flag was raised since the peers were last notified.
    owes_notification: bool,
    /// Whether anyone reads the counts of slices during this call.
    is_counted: bool,
    /// What every rank's counts were when this call began.
    base: u64,
    /// The least that the others had published and served, when we last looked.
    seen: [u64; 2],
    lease: Option<StagingLease>,
    windows: Vec<Window>,
    plan: Plan,
    pipeline: Pipeline,
    fold_scratch: FoldScratch,
}

impl ShmRun {
    fn new(rank: usize, size: usize) -> Self {
        Self {
            phase: ShmPhase::Idle,
            seq: 0,
            call: Checked::refusal(Collective::Barrier),
            folds_whole: false,
            all_signatures_match: true,
            owes_notification: false,
            is_counted: false,
            base: 0,
            seen: [0; 2],
            lease: None,
            windows: vec![Window::new(Route::Inline); size],
            plan: Plan::new(rank, size),
            pipeline: Pipeline::default(),
            fold_scratch: FoldScratch::new(size),
        }
    }

    /// Posts the call. `exposed` says where the input and output are, if peers may use them there.
    #[inline]
    fn enter(
        &mut self,
        group: &GroupState,
        seq: u64,
        call: &Checked,
        tables: impl Iterator<Item = u64>,
        input: Span<'_>,
        exposed: Option<[Exposed; 2]>,
    ) -> Result<(), Failed> {
        let (cell, size) = (Self::open_cell(group, seq, call, tables)?, group.size());
        self.folds_whole =
            tuning::folds_whole(call.collective, input.len(), size, group.is_oversubscribed);
        let route = self.choose_route(group, call, input, exposed);
        if self.gives(group, call) {
            let posted = match route {
                Route::Inline => input.copy_around(0..0, cell.inline(), false),
                // The short cut has posted the input and given up. Peers may already be reading it,
                // or overwriting it in a trade.
                Route::Cell if cell.posted().is_some() => Ok(()),
                Route::Cell => {
                    let own = call.unposted(self.folds_whole, group.rank, size);
                    let trades = tuning::is_worth_trading(input.len())
                        && call.collective.is_pairwise(size, self.folds_whole);
                    input.copy_around(own, cell.payload(), trades)
                }
                _ => Ok(()),
            };
            posted.map_err(|bad| Failed::bad_peer_data(group, bad))?;
        }
        self.post(group, seq, call, route);
        Ok(())
    }

    /// Like `enter`, for a call on a GPU whose input is `bytes` long. It always goes through slots.
    fn enter_on_device(
        &mut self,
        group: &GroupState,
        (seq, call): (u64, &Checked),
        tables: impl Iterator<Item = u64>,
        (cuda_state, bytes): (&mut CudaState, usize),
    ) -> Result<(), Failed> {
        let (cell, size) = (Self::open_cell(group, seq, call, tables)?, group.size());
        self.folds_whole = tuning::device_folds_whole(call.collective, bytes, size);
        let gives = self.gives(group, call) && bytes > 0;
        let columns = gives.then(|| Plan::columns(call.collective, self.folds_whole, size));
        cuda_state.offer(group, call, columns).post(cell);
        let route =
            if gives { self.find_slots(group, call, LONGEST_PIECE, 0) } else { Route::Inline };
        self.post(group, seq, call, route);
        Ok(())
    }

    #[inline]
    fn open_cell<'a>(
        group: &'a GroupState,
        seq: u64,
        call: &Checked,
        tables: impl Iterator<Item = u64>,
    ) -> Result<MailboxCell<'a>, Failed> {
        if group.must_fail(seq) {
            return Err(Failed);
        }
        if !call.signature.is_even() {
            PostedCalls(group, seq).post_table(call.signature, tables);
        }
        Ok(group.mailbox().cell(seq))
    }

    #[inline]
    fn post(&mut self, group: &GroupState, seq: u64, call: &Checked, route: Route) {
        route.post(group.mailbox().cell(seq), call.signature, call.factor);
        self.windows[group.rank].route = route;
        (self.seq, self.call) = (seq, call.clone());
        (self.phase, self.all_signatures_match, self.owes_notification) =
            (ShmPhase::Entering(0), true, true);
    }

    /// Whether any other rank needs some of the input.
    #[inline]
    fn gives(&self, group: &GroupState, call: &Checked) -> bool {
        call.gives(self.folds_whole) && group.size() > 1
    }

    #[inline]
    fn choose_route(
        &mut self,
        group: &GroupState,
        call: &Checked,
        input: Span<'_>,
        exposed: Option<[Exposed; 2]>,
    ) -> Route {
        let bytes = if self.gives(group, call) { input.len() } else { 0 };
        // In place, a whole all-reduce would overwrite what the others are reading.
        let may_expose = !(self.folds_whole && call.collective == Collective::AllReduce);
        match exposed {
            Some(places) if may_expose && bytes > 0 => Route::Shared(places),
            _ if bytes <= INLINE_BYTES => Route::Inline,
            _ if bytes <= CELL_BYTES => Route::Cell,
            _ => {
                let columns = Plan::columns(call.collective, self.folds_whole, group.size());
                let best =
                    tuning::best_piece(columns, group.is_oversubscribed, group.context.cache_bytes);
                self.find_slots(group, call, best, input.offset_in_page())
            }
        }
    }

    /// Leases slots, and returns the route through them. `best` is the length of piece to ask for,
    /// and `input_place` is the input's offset within its page.
    fn find_slots(
        &mut self,
        group: &GroupState,
        call: &Checked,
        best: usize,
        input_place: usize,
    ) -> Route {
        let columns = Plan::columns(call.collective, self.folds_whole, group.size());
        self.lease = group.context.pool.lease(DEPTH * columns * best + PAGE, CELL_BYTES + PAGE);
        let (pool_offset, bytes) = self.lease.as_ref().map_or((None, CELL_BYTES), |lease| {
            let skipped = tuning::stagger(lease.offset(), input_place);
            (Some(lease.offset() + skipped), lease.bytes() - skipped)
        });
        Route::Slots { pool_offset, piece: tuning::piece_within(bytes, columns).min(best) }
    }

    /// Whether every rank has entered. Cheap enough to spin on.
    #[inline]
    fn have_all_entered(&mut self, group: &GroupState) -> bool {
        let ShmPhase::Entering(first) = self.phase else {
            return true;
        };
        for rank in (first..group.size()).filter(|&rank| rank != group.rank) {
            let Some(signature) = PostedCalls(group, self.seq).signature(rank) else {
                self.phase = ShmPhase::Entering(rank);
                return false;
            };
            self.all_signatures_match &= signature == self.call.signature;
        }
        self.phase = ShmPhase::Entering(group.size());
        true
    }

    /// Polls, and spins up to `spins` times in all, so that a short call usually ends here.
    #[inline]
    fn poll_spinning(&mut self, cx: CallContext<'_>, mut spins: u32) -> Result<Advance, Failed> {
        let CallContext { group, mut operands, .. } = cx;
        loop {
            while spins > 0 && !self.have_all_entered(group) {
                spins -= 1;
                std::hint::spin_loop();
            }
            let advance = self.poll(group, &mut operands)?;
            if advance == Advance::Done || spins == 0 || self.plan.slices > 1 {
                return Ok(advance);
            }
            spins -= 1;
        }
    }

    /// After `Done` the run is idle. After an error, `abort` makes it so.
    #[inline]
    fn poll(
        &mut self,
        group: &GroupState,
        executor: &mut impl Executor,
    ) -> Result<Advance, Failed> {
        let mut advance = self.step(group, executor)?;
        if advance == Advance::Stuck && group.has_absent_member() {
            advance = self.check_absences(group, executor)?;
        }
        match advance {
            Advance::Done => self.phase = ShmPhase::Idle,
            _ if std::mem::take(&mut self.owes_notification) => {
                group.notify_all(TrafficClass::Collectives)
            }
            _ => {}
        }
        Ok(advance)
    }

    #[cold]
    fn check_absences(
        &mut self,
        group: &GroupState,
        executor: &mut impl Executor,
    ) -> Result<Advance, Failed> {
        for rank in group.others().filter(|&rank| group.is_absent(rank)) {
            // The rank may have delivered its part since the last poll, just before it went.
            match self.step(group, executor)? {
                Advance::Stuck if self.needs(group, rank) => {
                    group.declare_absent(rank);
                    return Err(Failed);
                }
                Advance::Stuck => {}
                moved => return Ok(moved),
            }
        }
        Ok(Advance::Stuck)
    }

    /// Whether the call cannot end unless `rank` does more.
    fn needs(&self, group: &GroupState, rank: usize) -> bool {
        let mailbox = &group.mailboxes[rank];
        let Ok(route) = Route::of(mailbox.cell(self.seq)) else {
            return true;
        };
        if matches!(self.phase, ShmPhase::Entering(_)) {
            // A rank has yet to enter or to agree on routes, so none has published or served.
            let is_sharded = self.call.collective == Collective::AllReduce && !self.folds_whole;
            return route.uses_slots() || is_sharded || self.windows[group.rank].route.is_a_loan();
        }
        if self.phase == ShmPhase::Mapping && !self.windows[rank].is_mapped {
            return true;
        }
        let end = self.base + self.plan.slices as u64;
        route.uses_slots() && mailbox.published().get() < end
            || self.awaits_peers(group) && mailbox.served().get() < end
    }

    fn awaits_peers(&self, group: &GroupState) -> bool {
        self.windows[group.rank].route.is_a_loan() || self.plan.returns.include(group.rank)
    }

    #[inline]
    fn step(
        &mut self,
        group: &GroupState,
        executor: &mut impl Executor,
    ) -> Result<Advance, Failed> {
        if let ShmPhase::Entering(_) = self.phase {
            if !self.have_all_entered(group) {
                return if group.must_fail(self.seq) { Err(Failed) } else { Ok(Advance::Stuck) };
            }
            let (cells, signature) = (PostedCalls(group, self.seq), self.call.signature);
            if !(self.all_signatures_match && signature.is_even()
                || blocks_agree(&cells, group.rank, signature))
                && let Some(verdict) = group.mismatch(self.seq, &cells)
            {
                group.declare(verdict);
                return Err(Failed);
            }
            if !executor.agree_on_routes(group, self.seq)? {
                return if group.must_fail(self.seq) { Err(Failed) } else { Ok(Advance::Stuck) };
            }
            if self.begin(group, executor).map_err(|bad| Failed::bad_peer_data(group, bad))? {
                return Ok(Advance::Done);
            }
        }
        if group.must_fail(self.seq) {
            return Err(Failed);
        }
        if self.phase == ShmPhase::Mapping && !self.map_windows(group, executor)? {
            return Ok(Advance::Stuck);
        }
        self.run_stages(group, executor)
    }

    /// Prepares to move data, once the signatures match. Returns true if there is none, as in a
    /// barrier.
    #[inline]
    fn begin(
        &mut self,
        group: &GroupState,
        executor: &mut impl Executor,
    ) -> Result<bool, BadRange> {
        group.mailbox().cell(self.seq + 1).claim_head();
        if self.call.factor.is_some() {
            for (factor, mailbox) in self.fold_scratch.factors.iter_mut().zip(&*group.mailboxes) {
                *factor = Route::factor_in(mailbox.cell(self.seq));
            }
        }
        match self.call.collective {
            Collective::Barrier => Ok(true),
            _ => self.make_plan(group, executor).map(|()| false),
        }
    }

    fn make_plan<C: Executor>(
        &mut self,
        group: &GroupState,
        executor: &mut C,
    ) -> Result<(), BadRange> {
        for rank in group.others() {
            self.windows[rank].route = Route::of(group.mailboxes[rank].cell(self.seq))?;
        }
        executor.reroute(group, self.seq, &mut self.windows, &mut self.lease);
        let (mut piece, mut has_loans) = (C::LONGEST_PIECE, false);
        for window in &self.windows {
            if let Route::Slots { piece: most, .. } | Route::DevicePool { piece: most, .. } =
                window.route
            {
                piece = piece.min(most);
            }
            has_loans |= window.route.is_a_loan();
        }
        if piece == 0 || !piece.is_multiple_of(16) {
            return Err(BadRange);
        }
        let with_slots = self.windows.iter().filter(|window| window.route.uses_slots()).count();
        let slots = Slots {
            piece,
            may_swap: C::IS_CPU && with_slots == group.size(),
            overlap: C::IS_CPU && with_slots > 0 && !group.is_oversubscribed,
        };
        self.plan.prepare(&self.call, self.folds_whole, slots, &PostedCalls(group, self.seq));
        let route = self.windows[group.rank].route;
        let collects = self.plan.returns.include(group.rank) && !matches!(route, Route::Shared(_));
        self.is_counted = has_loans || self.plan.returns != Returns::None;
        self.pipeline =
            Pipeline::new(self.plan.slices, route.uses_slots(), collects, self.awaits_peers(group));
        self.seen = [0; 2];
        self.phase = if has_loans { ShmPhase::Mapping } else { ShmPhase::Running };
        Ok(())
    }

    fn map_windows(
        &mut self,
        group: &GroupState,
        executor: &mut impl Executor,
    ) -> Result<bool, Failed> {
        for (rank, window) in self.windows.iter_mut().enumerate() {
            window.is_mapped = executor.map(group, self.seq, rank, window)?;
        }
        let are_all_mapped = self.windows.iter().all(|window| window.is_mapped);
        if are_all_mapped {
            self.phase = ShmPhase::Running;
        }
        Ok(are_all_mapped)
    }

    /// Runs stages until it has to wait, or has done a fair share of work.
    fn run_stages(
        &mut self,
        group: &GroupState,
        executor: &mut impl Executor,
    ) -> Result<Advance, Failed> {
        let mut advance = Advance::Stuck;
        while let Some((stage, slice)) = executor.next_ended(group, self.seq)? {
            self.count(group, stage, slice);
            advance = Advance::Moved;
        }
        for _ in 0..3 {
            let mut counts = PeerProgress {
                group,
                windows: &self.windows,
                base: self.base,
                seen: &mut self.seen,
            };
            let (stage, slice) = match self.pipeline.next(&mut counts) {
                Next::Run(stage, slice) => (stage, slice),
                Next::Done if executor.is_idle() => {
                    self.base += if self.is_counted { self.plan.slices as u64 } else { 0 };
                    self.windows.iter_mut().for_each(|window| window.imports = [None, None]);
                    self.lease = None;
                    return Ok(Advance::Done);
                }
                Next::Wait | Next::Done => break,
            };
            let Self { seq, ref call, ref plan, ref windows, ref mut fold_scratch, .. } = *self;
            if executor.start_stage(
                MatchedCall { group, seq, call, plan, windows, fold_scratch },
                stage,
                slice,
            )? {
                self.count(group, stage, slice);
            }
            advance = Advance::Moved;
        }
        Ok(advance)
    }

    /// Tells the peers that a stage has ended.
    #[inline]
    fn count(&mut self, group: &GroupState, stage: SliceStage, slice: usize) {
        let (flag, slice) = match stage {
            SliceStage::Publish => (group.mailbox().published(), slice),
            SliceStage::Refill => (group.mailbox().published(), slice + DEPTH),
            SliceStage::Serve if self.is_counted => (group.mailbox().served(), slice),
            _ => return,
        };
        flag.raise(self.base + slice as u64 + 1);
        self.owes_notification = true;
    }
}
