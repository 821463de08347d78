//! [`Calls`], which makes all the calls of one torch group.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use allfold::Source;
use allfold::bindings::{Caller, Collective, DType, TransferArguments};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use smallvec::SmallVec;

use super::environment::Environment;
use super::handle::{Call, Context, Deferred, Progress};
use super::method::{Form, Kind, Method, Operands};
use super::open::{Borrows, OpenCalls, Role};
use super::operands::StepMemory;
use super::options::{self, Options};
use super::order::Order;
use super::plan::{Operand, Plan, Step, items, only};
use super::shortcut;
use super::staging::{self, Copies};
use super::watchers::Watchers;
use super::writes::Snapshot;
use crate::arguments::{self, whole_number};
use crate::group::Group;
use crate::stream::Work;
use crate::sync::lock;
use crate::waiting::{duration, wait};

type Object<'py> = Bound<'py, PyAny>;
type Steps<'a> = SmallVec<[StepMemory<'a>; 1]>;

#[pyclass(frozen, module = "allfold._native")]
pub struct Calls {
    context: Arc<Context>,
    /// How many of torch's collectives it has made.
    count: AtomicU64,
    /// While torch coalesces calls, it gets their handles.
    collected: Mutex<Option<Py<PyList>>>,
}

#[pymethods]
impl Calls {
    #[new]
    fn new(py: Python<'_>, group: Py<Group>, environment: Py<Environment>) -> Self {
        let (open, order) = (OpenCalls::default(), Order::new(environment.clone_ref(py)));
        let context = Arc::new(Context { group, environment, open, order });
        Self { context, count: AtomicU64::new(0), collected: Mutex::default() }
    }

    /// Makes a call, and returns torch's handle for it, or `None` if it was a blocking one.
    ///
    /// Returns `NotImplemented`, with nothing done, if `watchers` would see the call, if the
    /// arguments are not in the method's full form, or for the all-reduce of a sparse tensor.
    #[pyo3(signature = (method, args, kwargs, watchers, /))]
    fn make<'py>(
        &self,
        method: &Method,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
        watchers: Option<&Watchers>,
    ) -> PyResult<Object<'py>> {
        let py = args.py();
        let declined = || Ok(py.NotImplemented().into_bound(py));
        let mut operands = Operands::new();
        let Some(given) = method.split(args, kwargs, &mut operands)? else { return declined() };
        if watchers.is_some_and(|watchers| watchers.would_see_any_call(py)) {
            return declined();
        }
        let Kind::Collective(collective, form) = method.kind else {
            return self.transfer(py, method.kind, &operands, watchers)?.map_or_else(declined, Ok);
        };
        let is_async = options::is_async(&given)?;
        self.collective((collective, form), &mut operands, (&given, is_async), watchers)?
            .map_or_else(declined, Ok)
    }

    /// [`make`](Self::make) for an all-reduce, in less time.
    #[pyo3(signature = (method, tensors, options, watchers, /))]
    fn all_reduce<'py>(
        &self,
        method: &Method,
        tensors: &Object<'py>,
        options: &Object<'py>,
        watchers: &Watchers,
    ) -> PyResult<Object<'py>> {
        let py = options.py();
        let declined = || Ok(py.NotImplemented().into_bound(py));
        if !method.takes(options) || watchers.would_see_any_call(py) {
            return declined();
        }
        let is_async = options::is_async(options)?;
        if !is_async
            && shortcut::all_reduce(&self.context, tensors, options, watchers, || self.count_one())?
        {
            return Ok(py.None().into_bound(py));
        }
        let (kind, operands) = ((Collective::AllReduce, Form::Listed), &mut [tensors.clone()]);
        self.collective(kind, operands, (options, is_async), Some(watchers))?
            .map_or_else(declined, Ok)
    }

    /// A blocking barrier, for which even a time-out of zero counts.
    fn barrier_within(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let options = Options { op: None, root: 0, timeout: Some(duration(seconds)?) };
        let kind = (Collective::Barrier, Form::Single);
        let mut plan = self.plan(true, None);
        plan.add_collective(kind, &[], 0)?;
        self.count_one();
        self.start(py, kind, &[], &plan, options)?.block(py)
    }

    /// Counts a collective, and has a callback thread run `make` in its turn. That makes any number
    /// of the group's blocking collectives.
    fn defer<'py>(
        &self,
        name: &str,
        make: Object<'py>,
        result: &Bound<'py, PyList>,
        options: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let (py, name) = (make.py(), arguments::collective(name)?.name());
        self.count_one();
        let call = self.call(name, self.in_turn(make)?, options::timeout(options)?);
        if !options::is_async(options)? {
            call.block(py)?;
        }
        self.work(call, result)
    }

    /// Refuses a collective in its turn: uses up its sequence number, and raises.
    fn refuse(&self, name: &str, cause: Object<'_>) -> PyResult<()> {
        Err(self.refusal(cause.py(), arguments::collective(name)?, PyErr::from_value(cause)))
    }

    #[getter]
    fn count(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    /// From now on, appends the handles of new calls to `works`, or with `None` stops that.
    fn collect_into(&self, works: Option<Py<PyList>>) {
        let _earlier = std::mem::replace(&mut *lock(&self.collected), works);
    }

    /// Waits until no deferred call is left, and returns false if the time runs out first.
    fn await_turn(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        self.context.order.await_turn(py, seconds.map(duration).transpose()?)
    }

    /// The open calls, each with whether it is a receive.
    fn open_calls(&self, py: Python<'_>) -> Vec<(Work, bool)> {
        let handle = |(work, role)| (self.group().handle(py, work), role == Role::Recv);
        self.context.open.all().into_iter().map(handle).collect()
    }

    fn close_ended(&self, py: Python<'_>) -> PyResult<()> {
        self.context.close_up_to(py, None)
    }
}

impl Calls {
    fn group(&self) -> &Group {
        self.context.group.get()
    }

    fn environment(&self) -> &Environment {
        self.context.environment.get()
    }

    #[inline]
    fn plan<'a, 'py>(&'a self, is_queued: bool, watchers: Option<&'a Watchers>) -> Plan<'a, 'py> {
        let group = &self.group().inner;
        Plan::new(self.environment(), (group.rank(), group.size()), is_queued, watchers)
    }

    #[inline]
    fn count_one(&self) {
        // Not an atomic addition, which would cost more: the GIL orders these.
        self.count.store(self.count() + 1, Ordering::Relaxed);
    }

    /// `None`, with nothing done, if the call is one that [`make`](Self::make) declines.
    #[inline(never)]
    fn collective<'py>(
        &self,
        kind @ (collective, _): (Collective, Form),
        operands: &mut [Object<'py>],
        (given, is_async): (&Object<'py>, bool),
        watchers: Option<&Watchers>,
    ) -> PyResult<Option<Object<'py>>> {
        let (py, has_turn) = (given.py(), self.context.order.has_turn());
        // Open calls may hold a blocking one up, and its own time-out then has to end them too.
        let has_open_calls = !self.context.open.is_empty();
        let timeout =
            if is_async || !has_turn || has_open_calls { options::timeout(given)? } else { None };
        let is_queued = is_async || !has_turn || timeout.is_some();
        let mut plan = self.plan(is_queued, watchers);
        let planned =
            Options::read(self.environment(), collective, given, timeout).and_then(|options| {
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
                return self.work(call, &plan.result(py, collective)?).map(Some);
            }
            call.block(py)?;
        } else {
            self.run(collective, &plan, options, given)?;
            if has_open_calls {
                self.context.close_up_to(py, None)?;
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
            self.environment().help(tensor.object.py(), "float8_behind", (&tensor.object,))?;
        Ok((!original.is_none()).then_some(original))
    }

    /// Finds the memory of each step, and makes the copies that it needs.
    #[inline]
    fn prepare<'a, 'py>(
        &self,
        py: Python<'py>,
        collective: Collective,
        plan: &'a Plan<'_, 'py>,
        steps: &mut Steps<'a>,
    ) -> PyResult<Option<Copies>> {
        plan.steps.iter().for_each(|step| steps.push(StepMemory::of(plan, collective, step)));
        staging::prepare(plan, steps, self.context.group.bind(py), || {
            self.context.open.last_collective()
        })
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
            (given.py(), self.group(), Steps::new());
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
    fn start<'py>(
        &self,
        py: Python<'py>,
        kind: (Collective, Form),
        operands: &[Object<'py>],
        plan: &Plan<'_, 'py>,
        options: Options,
    ) -> PyResult<Call> {
        if self.context.order.has_turn() {
            return self.queue(py, kind.0, plan, options);
        }
        let (context, operands) = (Arc::clone(&self.context), operands.iter().map(copy_lists));
        let operands = operands.map(|copy| copy.map(Bound::unbind)).collect::<PyResult<_>>()?;
        let calls = Self { context, count: AtomicU64::new(0), collected: Mutex::default() };
        let make = QueueLater { calls, kind, operands, options };
        let tensors: Vec<_> = plan.tensors.iter().map(|tensor| &tensor.object).collect();
        let make = self.environment().help(py, "after_current_stream", (tensors, make))?;
        Ok(self.call(kind.0.name(), self.in_turn(make)?, options.timeout))
    }

    fn queue<'py>(
        &self,
        py: Python<'py>,
        collective: Collective,
        plan: &Plan<'_, 'py>,
        options: Options,
    ) -> PyResult<Call> {
        let (Group { inner, exceptions, .. }, mut steps) = (self.group(), Steps::new());
        let refuse = |cause| self.refusal(py, collective, cause);
        let copies = self.prepare(py, collective, plan, &mut steps).map_err(refuse)?;
        let mut borrows = self.snapshots(plan).map_err(refuse)?;
        let all: SmallVec<[_; 1]> =
            steps.iter().map(|it| it.arguments(collective, options)).collect();
        let kept = &mut borrows.regions;
        let work =
            wait(py, exceptions, || Caller(inner).queue_all(&all, inner.stream(), Some(kept)))?;
        let progress = self.open(py, (work, Role::Collective), plan, borrows, copies)?;
        Ok(self.call(collective.name(), progress, options.timeout))
    }

    /// `None`, with nothing done, if `watchers` would see the tensor.
    #[inline(never)]
    fn transfer<'py>(
        &self,
        py: Python<'py>,
        kind: Kind,
        operands: &[Object<'py>],
        watchers: Option<&Watchers>,
    ) -> PyResult<Option<Object<'py>>> {
        let (group, is_send) = (self.group(), kind == Kind::Send);
        let (name, role) = if is_send { ("send", Role::Send) } else { ("recv", Role::Recv) };
        let refuse = |cause| group.transfer_refusal(py, name, cause);
        let mut plan = self.plan(true, watchers);
        let mut parse = || {
            let data = Operand::single(plan.add(only(&operands[0])?, !is_send)?);
            plan.steps.push(match is_send {
                true => Step { input: data, ..Step::default() },
                false => Step { output: data, ..Step::default() },
            });
            let peer = match kind {
                Kind::RecvFromAny => Source::Any,
                _ => Source::Rank(whole_number(operands.get(1), "the peer")?),
            };
            Ok((peer, whole_number(operands.last(), "the tag")?))
        };
        let parsed = parse();
        if parsed.is_err() && is_watched(operands, watchers)? {
            return Ok(None);
        }
        let ((peer, tag), mut steps) = (parsed.map_err(refuse)?, Steps::new());
        let copies = self.prepare(py, Collective::Broadcast, &plan, &mut steps).map_err(refuse)?;
        let mut borrows = self.snapshots(&plan)?;
        let Some(data) = steps[0].sides[usize::from(!is_send)].region() else { unreachable!() };
        let (message, kept) =
            (TransferArguments { is_send, data, peer, tag }, &mut borrows.regions);
        let queue =
            || Caller(&group.inner).queue_transfer(&message, group.inner.stream(), Some(kept));
        let work = wait(py, &group.exceptions, queue)?;
        let progress = self.open(py, (work, role), &plan, borrows, copies)?;
        let result = PyList::new(py, [&plan.tensors[0].object])?;
        self.work(self.call(name, progress, None), &result).map(Some)
    }

    #[inline]
    fn snapshots(&self, plan: &Plan<'_, '_>) -> PyResult<Borrows> {
        let mut borrows = Borrows::default();
        for tensor in &plan.tensors {
            Snapshot::of(self.environment(), tensor)?
                .into_iter()
                .for_each(|it| borrows.snapshots.push(it));
        }
        Ok(borrows)
    }

    /// Lists a call that was just queued among the open ones.
    #[inline]
    fn open<'py>(
        &self,
        py: Python<'py>,
        (work, role): (allfold::Work, Role),
        plan: &Plan<'_, 'py>,
        mut borrows: Borrows,
        copies: Option<Copies>,
    ) -> PyResult<Progress> {
        if let Some(copies) = copies {
            let group = self.context.group.bind(py);
            borrows.staged = Some(copies.after(&work, role == Role::Collective, plan, group)?);
        }
        let call = self.context.open.add(work, role, borrows);
        call.map(Progress::Made).map_err(|error| self.group().exceptions.of(py, &error))
    }

    /// Has a callback thread call `make` when this thread's turn has come.
    fn in_turn(&self, make: Object<'_>) -> PyResult<Progress> {
        let (py, order, deferred) = (make.py(), &self.context.order, Arc::<Deferred>::default());
        if order.is_inherited() {
            deferred.resolve(py, Ok(make.call0()?));
            return Ok(Progress::Deferred(deferred));
        }
        let (own, make) = (Arc::clone(&deferred), make.unbind());
        order.defer(py, Box::new(move |py| own.resolve(py, make.bind(py).call0())))?;
        Ok(Progress::Deferred(deferred))
    }

    #[inline]
    fn call(
        &self,
        name: &'static str,
        progress: Progress,
        timeout: Option<std::time::Duration>,
    ) -> Call {
        let (context, sequence_number) = (Arc::clone(&self.context), self.count());
        Call { context, progress, name, sequence_number, timeout }
    }

    /// Makes torch's handle. Setting its attributes here saves a call of a Python `__init__`.
    #[inline]
    fn work<'py>(&self, call: Call, result: &Bound<'py, PyList>) -> PyResult<Object<'py>> {
        let py = result.py();
        let work = self.environment().work_type.bind(py).call0()?;
        work.setattr(intern!(py, "call"), call)?;
        work.setattr(intern!(py, "tensors"), result)?;
        let collected = lock(&self.collected).as_ref().map(|works| works.bind(py).clone());
        collected.map_or(Ok(()), |works| works.append(&work)).map(|()| work)
    }

    #[cold]
    fn refusal(&self, py: Python<'_>, collective: Collective, cause: PyErr) -> PyErr {
        match self.context.order.await_turn(py, None) {
            Ok(_) => self.group().refusal(py, collective, cause),
            Err(interrupt) => {
                self.group().abort_if_interrupted(py, &interrupt);
                interrupt
            }
        }
    }
}

/// Queues a deferred collective when it is called. It reads the tensors only then.
#[pyclass(frozen, module = "allfold._native")]
struct QueueLater {
    calls: Calls,
    kind: (Collective, Form),
    operands: Vec<Py<PyAny>>,
    options: Options,
}

#[pymethods]
impl QueueLater {
    fn __call__(&self, py: Python<'_>) -> PyResult<Call> {
        let &Self { ref calls, kind, options, .. } = self;
        let operands: Vec<_> = self.operands.iter().map(|it| it.bind(py).clone()).collect();
        let mut plan = calls.plan(true, None);
        let planned = plan.add_collective(kind, &operands, options.root);
        planned.map_err(|cause| calls.refusal(py, kind.0, cause))?;
        calls.queue(py, kind.0, &plan, options)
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
fn is_watched(operands: &[Object<'_>], watchers: Option<&Watchers>) -> PyResult<bool> {
    let Some(watchers) = watchers else { return Ok(false) };
    operands.iter().try_fold(false, |is_seen, operand| Ok(is_seen || watchers.would_see(operand)?))
}

#[cold]
fn is_sparse_all_reduce(kind: (Collective, Form), operands: &[Object<'_>]) -> bool {
    let is_sparse = || only(&operands[0])?.getattr("is_sparse")?.is_truthy();
    kind == (Collective::AllReduce, Form::Listed) && is_sparse().unwrap_or(false)
}
