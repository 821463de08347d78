//! The state machine that takes one rank through a one-host collective. It never blocks.

use allfold_proto::call::{Checked, Collective, Posted, blocks_agree};
use allfold_proto::shm::tuning::{
    CELL_BYTES, DEPTH, INLINE_BYTES, LEAST_SHARED_BYTES, LONGEST_PIECE, PAGE,
};
use allfold_proto::shm::{Next, Pipeline, Plan, Returns, SliceStage, Slots, tuning};

use super::cells::{PeerProgress, PostedCalls};
use super::quick;
use super::route::{Route, Window};
use super::steps::{StepRunner, Workspace, threads_for};
use super::tree::{self, Root, Tree, folded_by_tree};
use crate::collective::export::{self, Exposed};
use crate::collective::{Algorithm, CallContext};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::group::polling::Advance;
use crate::memory::operands::Operands;
use crate::memory::task::Task;
use crate::memory::{BadRange, StagingLease};
use crate::transport::{MailboxCell, TrafficClass};

#[derive(Clone, Copy, PartialEq, Eq)]
enum ShmPhase {
    Idle,
    /// This rank has posted the call, and watches only the root of the tree.
    Climbing,
    /// This rank has posted the call, and so have all ranks below the one given.
    Entering(usize),
    /// The calls match, but a peer's shared buffer is not mapped here yet.
    Mapping,
    Running,
    /// This rank gave up on the call while we were reading its buffer. Its verdict is on the way.
    Recalled(usize),
}

/// The state of a group's current collective. It is reused, so that no call allocates.
pub(crate) struct ShmRun {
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
    workspace: Workspace,
    tree: Option<Tree>,
    /// Whether the tree has found all calls alike: see [`Root::Complete`].
    are_alike: bool,
    /// See [`Algorithm::take_late_rank`].
    late_rank: Option<usize>,
}

impl Algorithm for ShmRun {
    #[inline(always)]
    fn start(
        &mut self,
        CallContext { group, seq, call, operands, task, spins }: CallContext<'_>,
        tables: impl Iterator<Item = u64>,
    ) -> Result<Advance, Failed> {
        let exposed = task.and_then(|task| expose(group, call, task));
        // A call on its caller's thread has had its chance at the short cut.
        let may_be_quick = spins.is_none() && exposed.is_none();
        if may_be_quick && quick::collective(group, seq, call, operands).is_some() {
            return Ok(Advance::Done);
        }
        self.enter(group, seq, call, tables, operands, exposed).map(|()| Advance::Moved)
    }

    /// It spins up to `cx.spins` times in all, so that a short call usually ends here.
    #[inline(always)]
    fn poll(&mut self, cx: CallContext<'_>) -> Result<Advance, Failed> {
        let (group, mut spins) = (cx.group, cx.spins.unwrap_or(0));
        loop {
            while spins > 0 && !self.have_all_entered(group) {
                spins -= 1;
                std::hint::spin_loop();
            }
            let advance = self.step(group, cx.operands)?;
            if advance == Advance::Done {
                self.phase = ShmPhase::Idle;
            } else if std::mem::take(&mut self.owes_notification) {
                group.notify_all();
            }
            if advance == Advance::Done || spins == 0 || self.plan.slices > 1 {
                return Ok(advance);
            }
            spins -= 1;
        }
    }

    fn abort(&mut self, group: &GroupState) {
        self.phase = ShmPhase::Idle;
        self.windows.fill(Window::new(Route::Inline));
        if let Some(lease) = self.lease.take() {
            group.quarantine(TrafficClass::Collectives, lease);
        }
    }

    fn is_active(&self) -> bool {
        self.phase != ShmPhase::Idle
    }

    #[inline]
    fn take_late_rank(&mut self) -> Option<usize> {
        self.late_rank.take()
    }

    /// The first rank that has yet to enter the call.
    fn awaited(&self, group: &GroupState) -> Option<usize> {
        match self.phase {
            ShmPhase::Climbing => None,
            ShmPhase::Entering(rank) if rank != group.rank && rank < group.size() => Some(rank),
            _ => None,
        }
    }

    fn needed_absent_rank(&self, group: &GroupState) -> Option<usize> {
        group.others().find(|&rank| group.is_absent(rank) && self.needs(group, rank))
    }

    fn has_exposed_buffers(&self, group: &GroupState) -> bool {
        self.is_active() && matches!(self.windows[group.rank].route, Route::Shared(_))
    }
}

/// Where the call's input and output are, if all members have them mapped and may use them there.
fn expose(group: &GroupState, call: &Checked, task: &Task) -> Option<[Exposed; 2]> {
    let input = task.input_borrow().filter(|_| task.input().len() >= LEAST_SHARED_BYTES)?;
    let place = export::locate(group, input)?;
    match (call.collective, &task.output) {
        (Collective::AllReduce | Collective::Reduce, Some(output)) => {
            Some([place, export::locate(group, output)?])
        }
        // In place, this rank would overwrite blocks that others have yet to read.
        (Collective::AllToAll, Some(output)) if output.view().aliases(input.view()) => None,
        // No peer writes to the output.
        _ => Some([place, place]),
    }
}

impl ShmRun {
    pub fn new(group: &GroupState) -> Self {
        let (rank, size) = (group.rank, group.size());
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
            workspace: Workspace::new(group),
            tree: Tree::of(group),
            are_alike: false,
            late_rank: None,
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
        operands @ Operands { input, .. }: Operands<'_>,
        exposed: Option<[Exposed; 2]>,
    ) -> Result<(), Failed> {
        let (cell, size) = (Self::open_cell(group, seq, call, tables)?, group.size());
        self.folds_whole =
            tuning::folds_whole(call.collective, input.len(), size, group.is_oversubscribed)
                || self.tree.is_some() && folded_by_tree(group, call).is_some();
        let route = self.choose_route(group, call, operands, exposed);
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

    /// Posts a call on a GPU. It is `Done` once the signatures match, and moves no data here.
    pub fn post_signature(
        &mut self,
        CallContext { group, seq, call, .. }: CallContext<'_>,
        tables: impl Iterator<Item = u64>,
    ) -> Result<(), Failed> {
        Self::open_cell(group, seq, call, tables)?;
        self.post(group, seq, call, Route::Inline);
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
        if let Some(tree) = &mut self.tree {
            (self.phase, self.are_alike) = (ShmPhase::Climbing, false);
            self.owes_notification = tree.climb(group, seq, call) || group.has_absent_member();
        }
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
        operands @ Operands { input, .. }: Operands<'_>,
        exposed: Option<[Exposed; 2]>,
    ) -> Route {
        let bytes = if self.gives(group, call) { input.len() } else { 0 };
        // In place, a whole all-reduce would overwrite what the others are reading.
        let may_expose = !(self.folds_whole && call.collective == Collective::AllReduce);
        match exposed {
            Some(places) if may_expose && bytes > 0 => Route::Shared(places),
            _ if bytes <= INLINE_BYTES => Route::Inline,
            _ if bytes <= CELL_BYTES => Route::Cell,
            _ => self.find_slots(group, call, operands),
        }
    }

    /// Leases slots, and returns the route through them.
    fn find_slots(&mut self, group: &GroupState, call: &Checked, operands: Operands<'_>) -> Route {
        let columns = Plan::columns(call.collective, self.folds_whole, group.size());
        let best = tuning::best_piece(columns, group.is_oversubscribed, group.context.cache_bytes)
            * threads_for(group, operands);
        self.lease = group.context.pool.lease(DEPTH * columns * best + PAGE, CELL_BYTES + PAGE);
        let (pool_offset, bytes) = self.lease.as_ref().map_or((None, CELL_BYTES), |lease| {
            let skipped = tuning::stagger(lease.offset(), operands.input.offset_in_page());
            (Some(lease.offset() + skipped), lease.bytes() - skipped)
        });
        Route::Slots { pool_offset, piece: tuning::piece_within(bytes, columns).min(best) }
    }

    /// Whether every rank has entered. Cheap enough to spin on.
    #[inline]
    fn have_all_entered(&mut self, group: &GroupState) -> bool {
        if self.tree.is_some() && self.is_entering() {
            self.poll_tree(group);
        }
        let ShmPhase::Entering(first) = self.phase else {
            return self.phase != ShmPhase::Climbing;
        };
        for rank in (first..group.size()).filter(|&rank| rank != group.rank) {
            let Some(signature) = PostedCalls(group, self.seq).signature(rank) else {
                self.phase = ShmPhase::Entering(rank);
                self.late_rank = self.tree.as_ref().map(|_| rank);
                return false;
            };
            self.all_signatures_match &= signature == self.call.signature;
        }
        self.phase = ShmPhase::Entering(group.size());
        true
    }

    fn is_entering(&self) -> bool {
        matches!(self.phase, ShmPhase::Climbing | ShmPhase::Entering(_))
    }

    #[inline(never)]
    fn poll_tree(&mut self, group: &GroupState) {
        let Some(tree) = &mut self.tree else { return };
        match tree.poll(group, self.seq, self.call.signature) {
            Root::Pending => return,
            Root::Overdue => {}
            Root::Complete { are_alike, last_rank } => {
                self.late_rank =
                    Some(last_rank).filter(|&it| it != group.rank && it < group.size());
                if are_alike {
                    (self.phase, self.are_alike) = (ShmPhase::Entering(group.size()), true);
                }
            }
        }
        if self.phase == ShmPhase::Climbing {
            self.phase = ShmPhase::Entering(0);
        }
    }

    /// Whether the call cannot end unless `rank` does more.
    fn needs(&self, group: &GroupState, rank: usize) -> bool {
        let mailbox = &group.mailboxes[rank];
        let Ok(route) = Route::of(mailbox.cell(self.seq)) else {
            return true;
        };
        if self.is_entering() {
            // A rank has yet to enter, so none has published or served.
            let is_sharded = self.call.collective == Collective::AllReduce && !self.folds_whole;
            let has_more_to_do = is_sharded || self.call.signature.is_on_device();
            return route.uses_slots()
                || has_more_to_do
                || self.windows[group.rank].route.is_a_loan();
        }
        if self.phase == ShmPhase::Mapping && !self.windows[rank].is_mapped()
            || self.phase == ShmPhase::Recalled(rank)
        {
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
    fn step(&mut self, group: &GroupState, operands: Operands<'_>) -> Result<Advance, Failed> {
        if self.is_entering() {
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
            if self.begin(group, operands).map_err(|bad| Failed::bad_peer_data(group, bad))? {
                return Ok(Advance::Done);
            }
        }
        if group.must_fail(self.seq) {
            return Err(Failed);
        }
        let phase = self.phase;
        match phase {
            ShmPhase::Recalled(_) => Ok(Advance::Stuck),
            ShmPhase::Mapping if !self.map_windows(group)? => Ok(Advance::Stuck),
            _ => self.run_stages(group, operands),
        }
    }

    /// Prepares to move data, once the signatures match. Returns true if the call has ended, as a
    /// barrier has.
    #[inline]
    fn begin(&mut self, group: &GroupState, operands: Operands<'_>) -> Result<bool, BadRange> {
        let Self { seq, ref call, .. } = *self;
        group.mailbox().cell(seq + 1).claim_head();
        if call.factor.is_some() {
            self.workspace.set_factors(|rank| Route::factor_in(group.mailboxes[rank].cell(seq)));
        }
        let is_small = self.are_alike && call.signature.is_even();
        match call.collective {
            _ if call.signature.is_on_device() => {}
            Collective::Barrier => {}
            Collective::AllReduce if is_small && folded_by_tree(group, call).is_some() => {
                tree::fetch_result(group, seq, operands.output)?
            }
            Collective::Broadcast | Collective::Scatter if is_small => {
                quick::fetch_from_root(group, seq, call, operands)?
            }
            _ => return self.make_plan(group).map(|()| false),
        }
        Ok(true)
    }

    fn make_plan(&mut self, group: &GroupState) -> Result<(), BadRange> {
        for rank in group.others() {
            self.windows[rank].route = Route::of(group.mailboxes[rank].cell(self.seq))?;
        }
        let (mut piece, mut has_loans) = (LONGEST_PIECE, false);
        for window in &self.windows {
            if let Route::Slots { piece: most, .. } = window.route {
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
            may_swap: with_slots == group.size(),
            overlap: with_slots > 0 && !group.is_oversubscribed,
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

    fn map_windows(&mut self, group: &GroupState) -> Result<bool, Failed> {
        group.others().try_for_each(|rank| self.windows[rank].map(group, rank))?;
        let are_all_mapped = group.others().all(|rank| self.windows[rank].is_mapped());
        if are_all_mapped {
            self.phase = ShmPhase::Running;
        }
        Ok(are_all_mapped)
    }

    /// Runs stages until it has to wait, or has done a fair share of work.
    fn run_stages(
        &mut self,
        group: &GroupState,
        operands: Operands<'_>,
    ) -> Result<Advance, Failed> {
        let mut advance = Advance::Stuck;
        for _ in 0..3 {
            let mut counts = PeerProgress {
                group,
                windows: &self.windows,
                base: self.base,
                seen: &mut self.seen,
            };
            let (stage, slice) = match self.pipeline.next(&mut counts) {
                Next::Run(stage, slice) => (stage, slice),
                Next::Done => {
                    self.base += if self.is_counted { self.plan.slices as u64 } else { 0 };
                    self.windows.iter_mut().for_each(|window| window.imports = [None, None]);
                    self.lease = None;
                    return Ok(Advance::Done);
                }
                Next::Wait => break,
            };
            let Self { seq, ref call, ref plan, ref windows, ref mut workspace, .. } = *self;
            StepRunner::new((group, seq), windows, plan, operands)
                .run_stage((stage, slice), call, workspace)
                .map_err(|bad| Failed::bad_peer_data(group, bad))?;
            let has_recalled = |&rank: &usize| {
                matches!(self.windows[rank].route, Route::Shared(_))
                    && group.has_recalled_loans(rank)
            };
            if stage == SliceStage::Serve
                && let Some(rank) = group.others().find(has_recalled)
            {
                self.phase = ShmPhase::Recalled(rank);
                return Ok(Advance::Moved);
            }
            self.count(group, stage, slice);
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
