//! Orders the copies of operands that the core cannot use in place.
//!
//! Torch makes those copies, before the call and after its end, and the core sees only the flat
//! tensors. So a staged call first waits for earlier calls on its tensors, and later calls wait for
//! its copy back. Few calls are staged, so a list of them is enough.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use allfold::Work;
use allfold::bindings::{Region, label};
use pyo3::prelude::*;

use super::operands::{Memory, StepMemory};
use super::plan::Plan;
use super::tensor::Tensor;
use crate::array::Array;
use crate::errors::ConflictError;
use crate::group::Group;
use crate::sync::lock;
use crate::waiting::wait_whatever_the_outcome;

/// The staged async calls of all groups. The lock is taken only under the GIL.
static OPEN: Mutex<Vec<Weak<Staged>>> = Mutex::new(Vec::new());
/// Whether that has any entry, which every call asks.
static ANY_IS_OPEN: AtomicBool = AtomicBool::new(false);

/// The copies of one call. It wraps Python's `Staging`.
pub(super) struct Copies(Py<PyAny>);

/// An async call with copies.
pub(super) struct Staged {
    group: Py<Group>,
    work: Work,
    is_collective: bool,
    copies: Copies,
    uses: Vec<Use>,
    /// Lives until the program has seen the call end, or has dropped its handle.
    unseen: Weak<()>,
    pid: u32,
}

struct Use {
    /// Without a region, only the very same object is known to be the same memory.
    tensor: Py<PyAny>,
    region: Option<Region>,
    is_written: bool,
}

/// Keeps a staged call's tensors borrowed.
pub(super) struct StagedBorrow {
    pub call: Arc<Staged>,
    _unseen: Arc<()>,
}

/// What a callback thread runs when a staged call has ended.
#[pyclass(frozen, module = "allfold._native")]
struct CopyBack(Arc<Staged>);

#[pymethods]
impl CopyBack {
    /// The call's handle reports any error.
    fn __call__(&self, py: Python<'_>) {
        let _ = self.0.finish(py);
    }
}

/// Replaces each operand that needs a copy by a flat tensor, and orders the call with the staged
/// calls that are open. `last_collective` is asked for a tensor whose memory is not known.
#[inline]
pub(super) fn prepare<'py>(
    plan: &Plan<'_, 'py>,
    steps: &mut [StepMemory<'_>],
    group: &Bound<'py, Group>,
    last_collective: impl FnOnce() -> Option<Work>,
) -> PyResult<Option<Copies>> {
    let needs_copy = steps.iter().any(StepMemory::needs_copy);
    if needs_copy || any_is_open() {
        wait_for_staged_calls(plan, group)?;
    }
    needs_copy.then(|| copy_in(plan, steps, group, last_collective())).transpose()
}

#[inline]
pub(super) fn any_is_open() -> bool {
    ANY_IS_OPEN.load(Ordering::Relaxed)
}

#[cold]
fn wait_for_staged_calls(plan: &Plan<'_, '_>, group: &Bound<'_, Group>) -> PyResult<()> {
    let (py, pid) = (group.py(), std::process::id());
    lock(&OPEN).retain(|call| call.strong_count() > 0);
    let open: Vec<_> = lock(&OPEN).iter().filter_map(Weak::upgrade).collect();
    ANY_IS_OPEN.store(!open.is_empty(), Ordering::Relaxed);
    let has_unknown_memory = plan.tensors.iter().any(|tensor| tensor.region().is_none());
    for call in open.iter().filter(|call| call.pid == pid) {
        let conflicts = call.uses.iter().any(|it| plan.tensors.iter().any(|new| it.conflicts(new)));
        let is_same_group = call.group.is(group);
        // A send or a receive may itself need the new call, so a guess could deadlock.
        let may_conflict = is_same_group
            && call.is_collective
            && (has_unknown_memory || call.uses.iter().any(|it| it.region.is_none()));
        let is_borrowed = || call.unseen.strong_count() > 0 || !py.detach(|| call.work.is_done());
        if conflicts && !is_same_group && is_borrowed() {
            let message =
                format!("a tensor is borrowed by {}; wait for that first", label(&call.work));
            return Err(ConflictError::new_err(message));
        }
        if conflicts || may_conflict {
            // Its own handle reports a failed copy.
            let _ = call.finish(py)?;
        }
    }
    Ok(())
}

#[cold]
fn copy_in<'py>(
    plan: &Plan<'_, 'py>,
    steps: &mut [StepMemory<'_>],
    group: &Bound<'py, Group>,
    last_collective: Option<Work>,
) -> PyResult<Copies> {
    let py = group.py();
    let staging = plan.environment.help(py, "new_staging", ())?;
    for StepMemory { step, sides } in steps {
        for (side, operand) in [&step.input, &step.output].into_iter().enumerate() {
            if !matches!(sides[side], Memory::NeedsCopy) {
                continue;
            }
            let tensors: Vec<_> = operand.tensors.iter().map(|&it| &plan.tensors[it]).collect();
            for tensor in &tensors {
                let earlier = match tensor.region() {
                    Some(region) => region
                        .earlier_calls(group.get().inner.stream(), tensor.is_written)
                        .map_err(|error| group.get().exceptions.of(py, &error))?,
                    None => last_collective.iter().cloned().collect(),
                };
                earlier
                    .iter()
                    .try_for_each(|work| wait_whatever_the_outcome(py, work).map(drop))?;
            }
            let (is_read, is_written) = (side == 0, tensors[0].is_written);
            let objects: Vec<_> = tensors.iter().map(|tensor| &tensor.object).collect();
            let flat = staging.call_method1("add", (objects, operand.rows, is_read, is_written))?;
            sides[side] = Memory::Direct(Cow::Owned(Array::of(&flat, false)?.region));
        }
    }
    Ok(Copies(staging.unbind()))
}

impl Copies {
    /// For a call that has ended well. Only the first time copies, but each raises its failure.
    pub fn copy_back(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call_method0(py, "copy_back").map(drop)
    }

    /// For a call that was queued: has the copy back made when it ends, waited for or not.
    pub fn after<'py>(
        self,
        work: &Work,
        is_collective: bool,
        plan: &Plan<'_, 'py>,
        group: &Bound<'py, Group>,
    ) -> PyResult<StagedBorrow> {
        let (py, unseen) = (group.py(), Arc::new(()));
        let to_use = |tensor: &Tensor<'_>| Use {
            tensor: tensor.object.clone().unbind(),
            region: tensor.region().cloned(),
            is_written: tensor.is_written,
        };
        let call = Arc::new(Staged {
            group: group.clone().unbind(),
            work: work.clone(),
            is_collective,
            copies: self,
            uses: plan.tensors.iter().map(to_use).collect(),
            unseen: Arc::downgrade(&unseen),
            pid: std::process::id(),
        });
        lock(&OPEN).push(Arc::downgrade(&call));
        ANY_IS_OPEN.store(true, Ordering::Relaxed);
        let work = group.get().handle(py, work.clone());
        plan.environment.help(py, "when_done", (work, CopyBack(Arc::clone(&call))))?;
        Ok(StagedBorrow { call, _unseen: unseen })
    }
}

impl Staged {
    /// Waits until the program's tensors hold the result, if there is one. The outer error is an
    /// interrupt, and the inner one a failed copy.
    pub fn finish(&self, py: Python<'_>) -> PyResult<PyResult<()>> {
        let has_result = wait_whatever_the_outcome(py, &self.work)?.is_ok();
        Ok(if has_result { self.copies.copy_back(py) } else { Ok(()) })
    }
}

impl Use {
    fn conflicts(&self, other: &Tensor<'_>) -> bool {
        (self.is_written || other.is_written)
            && match self.region.as_ref().zip(other.region()) {
                Some((ours, theirs)) => ours.aliases(theirs),
                None => self.tensor.is(&other.object),
            }
    }
}
