//! [`Checker`], which checks the calls of a torch group whose data another backend moves.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use allfold::Op;
use allfold::bindings::{Caller, Collective, DType};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::context::Object;
use super::environment::Environment;
use super::external::{Check, CheckedGroup, Outline, Posted};
use super::method::{Form, Kind, Method, Operands};
use super::options;
use super::plan::{Operand, Plan, Step, only};
use super::watchers::{Watchers, is_watched};
use crate::arguments::whole_number;
use crate::array::{Description, Shape};
use crate::errors::KeptError;
use crate::group::Group;
use crate::sync::lock;
use crate::waiting::wait;

/// Torch passes a tensor alone, in a list, or in a list of lists.
const MOST_NESTING: usize = 2;

#[pyclass(frozen, module = "allfold._native")]
pub struct Checker {
    on: Arc<CheckedGroup>,
    environment: Py<Environment>,
    /// The only device whose tensors the backend takes, unless it takes all.
    device: Option<Py<PyAny>>,
    /// Each of torch's dtypes so far, with the core's, and the bytes in an element.
    dtypes: Mutex<Vec<(Py<PyAny>, DType, usize)>>,
}

#[pymethods]
impl Checker {
    #[new]
    fn new(group: Py<Group>, environment: Py<Environment>, device: Option<Py<PyAny>>) -> Self {
        let on = Arc::new(CheckedGroup { group, launched: 0.into() });
        Self { on, environment, device, dtypes: Mutex::default() }
    }

    /// Reads a method's arguments, and makes no call. `_native.pyi` says what it returns.
    #[pyo3(signature = (method, args, kwargs, watchers, /))]
    fn describe<'py>(
        &self,
        method: &Method,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
        watchers: Option<&Watchers>,
    ) -> PyResult<Object<'py>> {
        let (py, mut operands) = (args.py(), Operands::new());
        let declined = || Ok(py.NotImplemented().into_bound(py));
        let Some(given) = method.split(args, kwargs, &mut operands)? else { return declined() };
        if watchers.is_some_and(|watchers| watchers.would_see_any_call(py)) {
            return declined();
        }
        let first = operands.iter().take(2).find_map(|it| first_tensor(it, MOST_NESTING));
        let placed = first.as_ref().map_or(Ok(true), |tensor| self.takes(tensor));
        if matches!(placed, Ok(false)) {
            return Ok(py.None().into_bound(py));
        }
        let group = self.on.group.get();
        let place = (group.inner.rank(), group.inner.size());
        let mut plan = Plan::new(self.environment.get(), place, false, watchers);
        plan.is_external = true;
        let Kind::Collective(collective, form) = method.kind else {
            let name = if method.kind == Kind::Send { "send" } else { "recv" };
            return match placed.and_then(|_| self.transfer(method.kind, &operands, &mut plan)) {
                Err(_) if is_watched(&operands, watchers)? => declined(),
                described => described.map_err(|cause| group.transfer_refusal(py, name, cause)),
            };
        };
        let outline =
            placed.and_then(|_| self.outline((collective, form), &operands, &given, &mut plan));
        if outline.is_err() && is_watched(&operands, watchers)? {
            return declined();
        }
        let is_async = options::is_async(&given)?;
        let result = if is_async { plan.result(py, collective)? } else { PyList::empty(py) };
        let check = Check {
            on: Arc::clone(&self.on),
            collective,
            outline: outline.map_err(|cause| KeptError::new(py, cause)),
            timeout: options::timeout(&given)?,
            is_async,
        };
        (check, result).into_bound_py_any(py)
    }

    /// For work that all ranks do in the backend, and that is not one of torch's calls.
    fn post_barrier(&self, py: Python<'_>) -> PyResult<Posted> {
        let (on, collective) = (Arc::clone(&self.on), Collective::Barrier);
        Check { on, collective, outline: Ok(Outline::EMPTY), timeout: None, is_async: false }
            .post(py)
    }

    fn open_transfer(
        &self,
        py: Python<'_>,
        is_send: bool,
        peer: usize,
        is_batched: bool,
    ) -> PyResult<Posted> {
        let call = self.on.caller().open_external_transfer(is_send, peer, is_batched);
        let call = call.map_err(|error| self.on.group.get().exceptions.of(py, &error))?;
        Ok(Posted { on: Arc::clone(&self.on), call, matching: None, has_timeout: false })
    }

    fn note_poll(&self) {
        self.on.caller().note_external_poll();
    }

    fn declare_absent(&self, py: Python<'_>, rank: usize) -> PyResult<()> {
        wait(py, &self.on.group.get().exceptions, || self.on.caller().declare_absent(rank))
    }

    fn fail(&self, what: &str, is_own: bool) {
        self.on.caller().fail_external(what, is_own);
    }

    /// Each payload is the code of a dtype, and a length in bytes.
    fn declare_mismatch(
        &self,
        py: Python<'_>,
        message: (usize, u64),
        sent: (u64, u64),
        expected: (u64, u64),
    ) -> PyResult<()> {
        let [sent, expected] =
            [sent, expected].map(|(code, bytes)| (DType::from_code(code), bytes));
        let declare = || self.on.caller().declare_transfer_mismatch(message, sent, expected);
        wait(py, &self.on.group.get().exceptions, declare)
    }

    fn has_verdict(&self) -> bool {
        self.on.caller().has_verdict()
    }

    /// Raises if the group has failed, or has been left.
    fn check_health(&self, py: Python<'_>) -> PyResult<()> {
        self.on.check_health(py)
    }

    #[getter]
    fn launched(&self) -> u64 {
        self.on.launched.load(Ordering::Relaxed)
    }

    /// Fails this group with the verdict of `other`, or `other` with this one's.
    fn share_verdict(&self, py: Python<'_>, other: &Group) {
        let (own, other) = (self.on.caller(), Caller(&other.inner));
        if own.has_verdict() != other.has_verdict() {
            py.detach(|| (own.adopt_verdict_of(other), other.adopt_verdict_of(own)));
        }
    }
}

impl Checker {
    /// False for a tensor that is left to allfold's own backend.
    fn takes(&self, tensor: &Object<'_>) -> PyResult<bool> {
        let py = tensor.py();
        let device = tensor.getattr(intern!(py, "device"))?;
        let is = |kind| tensor.getattr(kind)?.is_truthy();
        match &self.device {
            Some(own) if device.eq(own)? => Ok(true),
            Some(_) if is(intern!(py, "is_cpu"))? => Ok(false),
            None if !is(intern!(py, "is_meta"))? => Ok(true),
            Some(own) => Err(PyValueError::new_err(format!(
                "the tensor is on {device}, but the group is on {own}; init_process_group's \
                 device_id chooses that"
            ))),
            None => Err(PyValueError::new_err("the tensor is on meta, and has no data")),
        }
    }

    /// The core's dtype for a tensor, and the bytes in one element.
    fn dtype_of(&self, tensor: &Object<'_>) -> PyResult<(DType, usize)> {
        let (py, dtype) = (tensor.py(), tensor.getattr(intern!(tensor.py(), "dtype"))?);
        if let Some(&(_, ours, unit)) = lock(&self.dtypes).iter().find(|known| known.0.is(&dtype)) {
            return Ok((ours, unit));
        }
        let sample = self.environment.get().help(py, "sample_of", (&dtype,))?;
        let ours = Description::of(&sample, false)?.dtype();
        let unit = dtype.getattr(intern!(py, "itemsize"))?.extract()?;
        lock(&self.dtypes).push((dtype.unbind(), ours, unit));
        Ok((ours, unit))
    }

    /// `None`, then the tensor, the peer, the tag, and the payload as `declare_mismatch` takes it.
    fn transfer<'py>(
        &self,
        kind: Kind,
        operands: &[Object<'py>],
        plan: &mut Plan<'_, 'py>,
    ) -> PyResult<Object<'py>> {
        let (py, tensor) = (operands[0].py(), only(&operands[0])?);
        let (dtype, unit) = self.dtype_of(&tensor)?;
        plan.add(tensor.clone(), false)?;
        let peer = (kind != Kind::RecvFromAny).then(|| whole_number(operands.get(1), "the peer"));
        let peer: Option<usize> = peer.transpose()?;
        let tag: u32 = whole_number(operands.last(), "the tag")?;
        let payload = (dtype.code(), plan.tensors[0].count() * unit);
        (py.None(), (tensor, peer, tag, payload)).into_bound_py_any(py)
    }

    fn outline<'py>(
        &self,
        kind @ (collective, _): (Collective, Form),
        operands: &[Object<'py>],
        given: &Object<'py>,
        plan: &mut Plan<'_, 'py>,
    ) -> PyResult<Outline> {
        use Collective::*;
        let (py, environment) = (given.py(), self.environment.get());
        let root = options::root(collective, given)?;
        plan.add_collective(kind, operands, root)?;
        let Some(first) = plan.tensors.first() else { return Ok(Outline::EMPTY) };
        let (mut dtype, unit) = self.dtype_of(&first.object)?;
        // `dist.broadcast` may pass a float8 tensor as its bytes, which would hide a mismatch.
        if (collective, dtype) == (Broadcast, DType::U8) {
            let original = environment.help(py, "float8_behind", (&first.object,))?;
            dtype = if original.is_none() { dtype } else { self.dtype_of(&original)?.0 };
        }
        let op = match collective {
            // A factor may be a tensor on the device, so it is not read.
            AllReduce | Reduce | ReduceScatter => {
                let op = options::plain_op(environment, &given.getattr(intern!(py, "reduceOp"))?)?;
                op.or(Some(Op::PremulSum(1.0)))
            }
            _ => None,
        };
        let len = |it: &Operand| it.tensors.iter().map(|&at| plan.tensors[at].count()).sum();
        let lens_of = |Step { input, output, .. }: &Step| -> [usize; 2] {
            [len(input), len(if output.tensors.is_empty() { input } else { output })]
        };
        let lens = plan.steps.iter().map(lens_of).fold([0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
        let outline = Outline { dtype, unit, lens, op, root, ..Outline::EMPTY };
        if let [step] = &mut plan.steps[..] {
            let counts = std::mem::take(&mut step.counts);
            return Ok(Outline { counts, shape: step.shape.take(), ..outline });
        }
        // The backend gets a coalesced call whole, so it has one signature. The first length makes
        // the core show this list as a hash.
        let mut shape = Shape::from_slice(&[1 << 60]);
        for step in &plan.steps {
            let (dtype, _) = self.dtype_of(&plan.tensors[step.input.tensors[0]].object)?;
            shape.extend([dtype.code() as usize, len(&step.input)]);
            shape.extend(step.shape.iter().flatten().copied());
        }
        Ok(Outline { shape: Some(shape), ..outline })
    }
}

fn first_tensor<'py>(operand: &Object<'py>, depth: usize) -> Option<Object<'py>> {
    let inside = |item| first_tensor(&item, depth.checked_sub(1)?);
    match (operand.cast::<PyList>(), operand.cast::<PyTuple>()) {
        (Ok(list), _) => list.iter().find_map(inside),
        (_, Ok(tuple)) => tuple.iter().find_map(inside),
        _ => Some(operand.clone()),
    }
}
