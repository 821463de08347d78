//! Forming a group, and making its calls.

use std::mem::ManuallyDrop;

use allfold::bindings::{Caller, Lease, TransferArguments};
use allfold::{ErrorKind, Op, Source};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::arguments::{self, ParsedArguments, RawArguments, whole_number, whole_numbers};
use crate::array::{Array, Description, Memory};
use crate::errors::{Exceptions, kind_of_refusal};
use crate::store::TorchStore;
use crate::stream::{Stream, Work};
use crate::waiting::{duration, wait};

#[pyclass(frozen, weakref, module = "allfold._native")]
pub struct Endpoint(allfold::Endpoint);

#[pymethods]
impl Endpoint {
    #[new]
    fn new(py: Python<'_>, exceptions: Py<PyAny>, job_rank: usize) -> PyResult<Self> {
        wait(py, &Exceptions(exceptions), || allfold::Endpoint::with_job_rank(job_rank)).map(Self)
    }
}

#[pyclass(frozen, weakref, module = "allfold._native")]
pub struct Group {
    inner: ManuallyDrop<allfold::Group>,
    exceptions: Exceptions,
}

/// Dropping a group waits for its queued calls, so that happens with the GIL released.
impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let group = unsafe { ManuallyDrop::take(&mut self.inner) };
        Python::try_attach(|py| py.detach(|| drop(group)));
    }
}

type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

#[pymethods]
impl Group {
    #[new]
    #[pyo3(signature = (
        exceptions, *, rank=None, size=None, name=None, job=None, timeout=None, store=None,
        store_address=None, endpoint=None, is_joining=false
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        py: Python<'_>,
        exceptions: Py<PyAny>,
        rank: Argument<'_, '_>,
        size: Argument<'_, '_>,
        name: Option<&str>,
        job: Option<&str>,
        timeout: Option<f64>,
        store: Option<Py<PyAny>>,
        store_address: Option<&str>,
        endpoint: Option<&Endpoint>,
        is_joining: bool,
    ) -> PyResult<Self> {
        let rank = rank.map(|_| whole_number(rank, "the rank")).transpose()?;
        let size = size.map(|_| whole_number(size, "the size")).transpose()?;
        let (timeout, store) = (timeout.map(duration).transpose()?, store.map(TorchStore));
        let exceptions = Exceptions(exceptions);
        let group = wait(py, &exceptions, || {
            let mut builder = allfold::Group::builder();
            builder = rank.into_iter().fold(builder, allfold::Builder::rank);
            builder = size.into_iter().fold(builder, allfold::Builder::size);
            builder = name.into_iter().fold(builder, allfold::Builder::name);
            builder = job.into_iter().fold(builder, allfold::Builder::job);
            builder = timeout.into_iter().fold(builder, allfold::Builder::timeout);
            builder = store_address.into_iter().fold(builder, allfold::Builder::store_address);
            if let Some(store) = &store {
                builder = builder.store(store);
            }
            if let Some(endpoint) = endpoint {
                builder = builder.endpoint(&endpoint.0);
            }
            if is_joining { builder.join() } else { builder.build() }
        })?;
        Ok(Self { inner: ManuallyDrop::new(group), exceptions })
    }

    #[getter]
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.inner.size()
    }

    #[getter]
    fn name(&self) -> &str {
        self.inner.name()
    }

    #[getter]
    fn is_on_one_host(&self) -> bool {
        Caller(&self.inner).is_on_one_host()
    }

    #[getter]
    fn stream(&self, py: Python<'_>) -> Stream {
        Stream { inner: self.inner.stream().clone(), exceptions: self.exceptions.clone_ref(py) }
    }

    /// `exceptions` are for the new group.
    fn subgroup(
        &self,
        exceptions: Bound<'_, PyAny>,
        name: &str,
        ranks: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let ranks = whole_numbers(ranks, "a rank")?;
        let group = wait(exceptions.py(), &self.exceptions, || self.inner.subgroup(name, &ranks))?;
        Ok(Self::of(group, exceptions))
    }

    fn agree(&self, py: Python<'_>, vote: bool) -> PyResult<bool> {
        wait(py, &self.exceptions, || self.inner.agree(vote))
    }

    /// `exceptions` are for the new group.
    fn shrink(&self, exceptions: Bound<'_, PyAny>, ranks: Argument<'_, '_>) -> PyResult<Self> {
        let ranks = ranks.map(|ranks| whole_numbers(ranks, "a rank")).transpose()?;
        let group = wait(exceptions.py(), &self.exceptions, || match &ranks {
            Some(ranks) => self.inner.shrink_to(ranks),
            None => self.inner.shrink(),
        })?;
        Ok(Self::of(group, exceptions))
    }

    /// `exceptions` are for the new group.
    fn grow(&self, exceptions: Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let group = wait(exceptions.py(), &self.exceptions, || self.inner.grow())?;
        Ok(group.map(|group| Self::of(group, exceptions)))
    }

    fn confirm_dead(&self, ranks: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, ranks) = (ranks.py(), whole_numbers(ranks, "a rank")?);
        wait(py, &self.exceptions, || self.inner.confirm_dead(&ranks))
    }

    fn process_of(&self, rank: &Bound<'_, PyAny>) -> PyResult<(String, u32)> {
        let (py, rank) = (rank.py(), whole_number(Some(rank), "the rank")?);
        wait(py, &self.exceptions, || self.inner.process_of(rank)).map(|it| (it.host, it.pid))
    }

    #[getter]
    fn former_ranks(&self) -> Vec<Option<usize>> {
        self.inner.former_ranks().to_vec()
    }

    fn alloc(&self, py: Python<'_>, bytes: &Bound<'_, PyAny>) -> PyResult<Memory> {
        let bytes = whole_number(Some(bytes), "the size in bytes")?;
        Ok(Memory::new(py, wait(py, &self.exceptions, || self.inner.alloc(bytes))?))
    }

    /// Blocks without a stream, and queues the call with one.
    #[pyo3(signature = (
        name, stream, data=None, out=None, op=None, root=None, counts=None, out_counts=None,
        shape=None, /, *, timeout=None
    ))]
    #[expect(clippy::too_many_arguments, reason = "a tuple or keywords would slow each call")]
    fn collective<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        stream: Option<&Stream>,
        data: Argument<'_, 'py>,
        out: Argument<'_, 'py>,
        op: Argument<'_, 'py>,
        root: Argument<'_, 'py>,
        counts: Argument<'_, 'py>,
        out_counts: Argument<'_, 'py>,
        shape: Argument<'_, 'py>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Work>> {
        let given = RawArguments {
            data,
            out,
            op,
            root,
            counts: [counts, out_counts],
            shape,
            timeout,
            is_queued: stream.is_some(),
        };
        let parsed = ParsedArguments::new(arguments::collective(name)?, &given)
            .map_err(|cause| self.refusal(py, name, kind_of_refusal(py, &cause), cause))?;
        let (caller, arguments) = (Caller(&self.inner), parsed.arguments());
        match stream {
            None => wait(py, &self.exceptions, || caller.call(&arguments)).map(|()| None),
            Some(stream) => self.work(py, || caller.queue(&arguments, &stream.inner)).map(Some),
        }
    }

    /// A blocking all-reduce in place, in less time than `collective` takes.
    #[pyo3(signature = (data, op, /))]
    fn all_reduce(&self, data: &Bound<'_, PyAny>, op: &Bound<'_, PyAny>) -> PyResult<()> {
        if let (Ok(array), Ok(op)) = (&Description::of(data, false), arguments::op(Some(op)))
            && let Some(lease) = array.lease("all_reduce")
        {
            return self.all_reduce_leased(data.py(), array, lease, op);
        }
        self.all_reduce_in_general(data, op)
    }

    /// Refuses a collective that Python found invalid: uses up its sequence number, and raises.
    fn refuse(&self, name: &str, cause: Bound<'_, PyAny>, is_conflict: bool) -> PyResult<()> {
        let (py, cause) = (cause.py(), PyErr::from_value(cause));
        let kind = if is_conflict { ErrorKind::Conflict } else { kind_of_refusal(py, &cause) };
        Err(self.refusal(py, name, kind, cause))
    }

    /// Blocks without a stream and returns the peer, and queues the call with one.
    fn transfer<'py>(
        &self,
        stream: Option<&Stream>,
        is_send: bool,
        data: &Bound<'py, PyAny>,
        peer: Argument<'_, 'py>,
        tag: Argument<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = data.py();
        let parse = || {
            let peer = match peer {
                None if !is_send => Source::Any,
                _ => Source::Rank(whole_number(peer, "the peer")?),
            };
            Ok((Array::of(data, stream.is_some())?, peer, whole_number(tag, "the tag")?))
        };
        let (array, peer, tag) = parse().map_err(|cause: PyErr| {
            let (call, group) = (if is_send { "send" } else { "recv" }, self.inner.name());
            let message = format!("{call} on group {group:?} was refused: {}", cause.value(py));
            self.exceptions.make(py, kind_of_refusal(py, &cause), &message, &[])
        })?;
        let (caller, message) =
            (Caller(&self.inner), TransferArguments { is_send, data: &array.region, peer, tag });
        match stream {
            None => wait(py, &self.exceptions, || caller.transfer(&message))?.into_bound_py_any(py),
            Some(stream) => self
                .work(py, || caller.queue_transfer(&message, &stream.inner))?
                .into_bound_py_any(py),
        }
    }

    /// Waits as a blocking call does: an interrupt aborts the group.
    fn block_on(&self, py: Python<'_>, work: &Work) -> PyResult<()> {
        wait(py, &self.exceptions, || Caller(&self.inner).wait(&work.inner))
    }

    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        duration(seconds).map(|timeout| self.inner.set_timeout(timeout))
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.inner.abort(reason));
    }

    fn leave(&self, py: Python<'_>, is_crash: bool) {
        py.detach(|| Caller(&self.inner).leave(is_crash.then_some("raised an exception")));
    }

    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, &self.exceptions, || self.inner.shutdown())
    }
}

impl Group {
    fn of(group: allfold::Group, exceptions: Bound<'_, PyAny>) -> Self {
        Self { inner: ManuallyDrop::new(group), exceptions: Exceptions(exceptions.unbind()) }
    }

    /// A blocking all-reduce in place, of an array that this thread has borrowed.
    #[inline(always)]
    pub fn all_reduce_leased(
        &self,
        py: Python<'_>,
        array: &Description<'_>,
        lease: Lease<'_>,
        op: Op,
    ) -> PyResult<()> {
        let shape = arguments::comparable(array.shape());
        wait(py, &self.exceptions, || Caller(&self.inner).all_reduce(lease, op, shape.as_deref()))
    }

    #[inline(never)]
    pub fn all_reduce_in_general(
        &self,
        data: &Bound<'_, PyAny>,
        op: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (py, data) = (data.py(), Some(data).filter(|data| !data.is_none()));
        self.collective(py, "all_reduce", None, data, None, Some(op), None, None, None, None, None)
            .map(drop)
    }

    fn work(
        &self,
        py: Python<'_>,
        queue: impl FnOnce() -> allfold::Result<allfold::Work> + Send,
    ) -> PyResult<Work> {
        let inner = wait(py, &self.exceptions, queue)?;
        Ok(Work { inner, exceptions: self.exceptions.clone_ref(py) })
    }

    #[cold]
    fn refusal(&self, py: Python<'_>, name: &str, kind: ErrorKind, cause: PyErr) -> PyErr {
        let collective = match arguments::collective(name) {
            Ok(collective) => collective,
            Err(unknown) => return unknown,
        };
        let text = cause.value(py).to_string();
        let error = py.detach(|| Caller(&self.inner).refuse(collective, kind, &text));
        match cause.is_instance_of::<PyException>(py) {
            true => self.exceptions.of(py, &error),
            // Such as KeyboardInterrupt.
            false => cause,
        }
    }
}
