//! Makes one of torch's collectives: on this thread if it is a blocking one, and otherwise by queueing
//! it, now or when its turn comes.

use std::sync::Arc;

use allfold::bindings::{Caller, Collective, DType};
use pyo3::prelude::*;
use pyo3::types::PyList;
use smallvec::SmallVec;

use super::context::{Context, Object, Steps};
use super::handle::{Call, Deferred, Progress};
use super::method::Form;
use super::open::Role;
use super::options::{self, Options};
use super::plan::{Plan, items, only};
use super::watchers::{Watchers, is_watched};
use crate::group::Group;
use crate::waiting::wait;

impl Context {
    /// `None`, with nothing done, if the call is one that `Calls::make` declines.
    #[inline(never)]
    pub fn collective<'py>(
        self: &Arc<Self>,
        kind @ (collective, _): (Collective, Form),
        operands: &mut [Object<'py>],
        (given, is_async): (&Object<'py>, bool),
        watchers: Option<&Watchers>,
    ) -> PyResult<Option<Object<'py>>> {
        let (py, has_turn) = (given.py(), self.order.has_turn());
        // Open calls may hold a blocking one up, and its own time-out then has to end them too.
        let has_open_calls = !self.open.is_empty();
        let timeout =
            if is_async || !has_turn || has_open_calls { options::timeout(given)? } else { None };
        let is_queued = is_async || !has_turn || timeout.is_some();
        let mut plan = self.plan(is_queued, watchers);
        let planned =
            Options::read(self.environment.get(), collective, given, timeout).and_then(|options| {
                plan.add_collective(kind, operands, options.root)?;
                if let Some(original) = self.float8_behind_bytes(collective, &plan)? {
                    (operands[0], plan) = (original, self.plan(is_queued, None));
                    plan.add_collective(kind, operands, options.root)?;
                }
                Ok(options)
            });
        if planned.is_err()
            && (is_watched(operands, watchers)? || is_sparse_all_reduce(kind, operands))
        {
            return Ok(None);
        }
        self.count_one();
        let options = planned.map_err(|cause| self.refusal(py, collective, cause))?;
        if is_queued {
            let call = self.start(py, kind, operands, &plan, options)?;
            if is_async {
                return call.into_work(&plan.result(py, collective)?).map(Some);
            }
            call.block(py)?;
        } else {
            self.run(collective, &plan, options, given)?;
            if has_open_calls {
                self.close_up_to(py, None)?;
            }
        }
        Ok(Some(py.None().into_bound(py)))
    }

    /// `dist.broadcast` may pass a float8 tensor as its bytes, which would hide a mismatch.
    #[inline]
    fn float8_behind_bytes<'py>(
        &self,
        collective: Collective,
        plan: &Plan<'_, 'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let (Collective::Broadcast, [tensor]) = (collective, &plan.tensors[..]) else {
            return Ok(None);
        };
        if tensor.region().is_none_or(|region| region.dtype() != DType::U8) {
            return Ok(None);
        }
        let original =
            self.environment.get().help(tensor.object.py(), "float8_behind", (&tensor.object,))?;
        Ok((!original.is_none()).then_some(original))
    }

    /// Makes a blocking collective whose turn has come.
    fn run<'py>(
        &self,
        collective: Collective,
        plan: &Plan<'_, 'py>,
        options: Options,
        given: &Object<'py>,
    ) -> PyResult<()> {
        let (py, Group { inner, exceptions, .. }, mut steps) =
            (given.py(), self.group.get(), Steps::new());
        let copies = self.prepare(py, collective, plan, &mut steps);
        let copies = copies.map_err(|cause| self.refusal(py, collective, cause))?;
        if let [step] = &steps[..] {
            let arguments = step.arguments(collective, options);
            options::with_timeout_of(given, || {
                wait(py, exceptions, || Caller(inner).call(&arguments))
            })?;
        } else {
            let options = Options { timeout: options::timeout(given)?, ..options };
            let all: Vec<_> = steps.iter().map(|it| it.arguments(collective, options)).collect();
            wait(py, exceptions, || Caller(inner).call_all(&all))?;
        }
        copies.map_or(Ok(()), |copies| copies.copy_back(py))
    }

    /// Queues a collective, or defers it if its turn has not come.
    #[inline]
    pub fn start<'py>(
        self: &Arc<Self>,
        py: Python<'py>,
        kind: (Collective, Form),
        operands: &[Object<'py>],
        plan: &Plan<'_, 'py>,
        options: Options,
    ) -> PyResult<Call> {
        if self.order.has_turn() {
            return self.queue(py, kind.0, plan, options);
        }
        let (context, operands) = (Arc::clone(self), operands.iter().map(copy_lists));
        let operands = operands.map(|copy| copy.map(Bound::unbind)).collect::<PyResult<_>>()?;
        let make = QueueLater { context, kind, operands, options };
        let tensors: Vec<_> = plan.tensors.iter().map(|tensor| &tensor.object).collect();
        let make = self.environment.get().help(py, "after_current_stream", (tensors, make))?;
        Ok(Call::new(self, kind.0.name(), self.in_turn(make)?, options.timeout))
    }

    fn queue<'py>(
        self: &Arc<Self>,
        py: Python<'py>,
        collective: Collective,
        plan: &Plan<'_, 'py>,
        options: Options,
    ) -> PyResult<Call> {
        let (Group { inner, exceptions, .. }, mut steps) = (self.group.get(), Steps::new());
        let refuse = |cause| self.refusal(py, collective, cause);
        let copies = self.prepare(py, collective, plan, &mut steps).map_err(refuse)?;
        let mut borrows = self.snapshots(plan).map_err(refuse)?;
        let all: SmallVec<[_; 1]> =
            steps.iter().map(|it| it.arguments(collective, options)).collect();
        let kept = &mut borrows.regions;
        let work =
            wait(py, exceptions, || Caller(inner).queue_all(&all, inner.stream(), Some(kept)))?;
        let call = self.list_as_open(py, (work, Role::Collective), plan, borrows, copies)?;
        Ok(Call::new(self, collective.name(), Progress::Made(call), options.timeout))
    }

    /// Has a callback thread call `make` when this thread's turn has come.
    pub fn in_turn(&self, make: Object<'_>) -> PyResult<Progress> {
        let (py, order, deferred) = (make.py(), &self.order, Arc::<Deferred>::default());
        if order.is_inherited() {
            deferred.resolve(py, Ok(make.call0()?));
            return Ok(Progress::Deferred(deferred));
        }
        let (own, make) = (Arc::clone(&deferred), make.unbind());
        order.defer(py, Box::new(move |py| own.resolve(py, make.bind(py).call0())))?;
        Ok(Progress::Deferred(deferred))
    }

    #[cold]
    pub fn refusal(&self, py: Python<'_>, collective: Collective, cause: PyErr) -> PyErr {
        match self.order.await_turn(py, None) {
            Ok(_) => self.group.get().refusal(py, collective, cause),
            Err(interrupt) => {
                self.group.get().abort_if_interrupted(py, &interrupt);
                interrupt
            }
        }
    }
}

/// Queues a deferred collective when it is called. It reads the tensors only then.
#[pyclass(frozen, module = "allfold._native")]
struct QueueLater {
    context: Arc<Context>,
    kind: (Collective, Form),
    operands: Vec<Py<PyAny>>,
    options: Options,
}

#[pymethods]
impl QueueLater {
    fn __call__(&self, py: Python<'_>) -> PyResult<Call> {
        let &Self { ref context, kind, options, .. } = self;
        let operands: Vec<_> = self.operands.iter().map(|it| it.bind(py).clone()).collect();
        let mut plan = context.plan(true, None);
        let planned = plan.add_collective(kind, &operands, options.root);
        planned.map_err(|cause| context.refusal(py, kind.0, cause))?;
        context.queue(py, kind.0, &plan, options)
    }
}

/// The program may change its lists once the method has returned.
fn copy_lists<'py>(operand: &Object<'py>) -> PyResult<Object<'py>> {
    if !operand.is_instance_of::<PyList>() {
        return Ok(operand.clone());
    }
    let copies = items(operand).iter().map(copy_lists).collect::<PyResult<Vec<_>>>()?;
    PyList::new(operand.py(), copies).map(Bound::into_any)
}

#[cold]
fn is_sparse_all_reduce(kind: (Collective, Form), operands: &[Object<'_>]) -> bool {
    let is_sparse = || only(&operands[0])?.getattr("is_sparse")?.is_truthy();
    kind == (Collective::AllReduce, Form::Listed) && is_sparse().unwrap_or(false)
}
