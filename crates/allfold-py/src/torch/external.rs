//! A call whose data another backend moves: its [`Check`], and the open call that comes of posting it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use allfold::Op;
use allfold::bindings::{self, Caller, Collective, DType, ExternalArguments, ExternalCall};
use pyo3::prelude::*;

use crate::array::Shape;
use crate::errors::KeptError;
use crate::group::Group;
use crate::waiting::{duration, wait};

/// Ranks that are in step match within this time, which spares Python's slower way to wait.
const BRIEF_WAIT: Duration = Duration::from_micros(50);

/// What the ranks compare of a call. See [`ExternalArguments`].
pub(super) struct Outline {
    pub dtype: DType,
    pub unit: usize,
    pub lens: [usize; 2],
    pub op: Option<Op>,
    pub root: usize,
    pub counts: [Option<Vec<usize>>; 2],
    pub shape: Option<Shape>,
}

impl Outline {
    pub const EMPTY: Self = Self {
        dtype: DType::U8,
        unit: 1,
        lens: [0; 2],
        op: None,
        root: 0,
        counts: [None, None],
        shape: None,
    };
}

/// What a group's checks and open calls share.
pub(super) struct CheckedGroup {
    pub group: Py<Group>,
    /// The number of the last collective that the inner backend has got.
    pub launched: AtomicU64,
}

impl CheckedGroup {
    pub fn caller(&self) -> Caller<'_> {
        Caller(&self.group.get().inner)
    }

    pub fn check_health(&self, py: Python<'_>) -> PyResult<()> {
        match self.caller().is_over() {
            true => wait(py, &self.group.get().exceptions, || self.caller().check_health("a call")),
            false => Ok(()),
        }
    }
}

/// A collective that is ready to be posted, any number of times. It holds no tensor.
#[pyclass(frozen, module = "allfold._native")]
pub struct Check {
    pub(super) on: Arc<CheckedGroup>,
    pub(super) collective: Collective,
    /// Or why its arguments are refused.
    pub(super) outline: Result<Outline, KeptError>,
    pub(super) timeout: Option<Duration>,
    #[pyo3(get)]
    pub(super) is_async: bool,
}

#[pymethods]
impl Check {
    #[getter]
    fn name(&self) -> &'static str {
        self.collective.name()
    }

    #[getter]
    fn timeout(&self) -> Option<f64> {
        self.timeout.as_ref().map(Duration::as_secs_f64)
    }

    /// Takes the group's next sequence number, even if it raises.
    pub(super) fn post(&self, py: Python<'_>) -> PyResult<Posted> {
        let (group, collective, timeout) = (self.on.group.get(), self.collective, self.timeout);
        let refusal = |cause: &KeptError| group.refusal(py, collective, cause.to_raise(py));
        let outline = self.outline.as_ref().map_err(refusal)?;
        let &Outline { dtype, unit, lens, op, root, ref counts, ref shape } = outline;
        let (counts, shape) = (counts.each_ref().map(Option::as_deref), shape.as_deref());
        let arguments =
            ExternalArguments { collective, dtype, unit, lens, op, root, counts, shape, timeout };
        let post = || {
            let (call, work) = Caller(&group.inner).post_external(&arguments)?;
            if !self.is_async && !bindings::has_succeeded(&work) {
                // The caller waits for longer, and gets any error then.
                let _ = work.wait_timeout(BRIEF_WAIT);
            }
            Ok((call, work))
        };
        let (call, work) = wait(py, &group.exceptions, post)?;
        let matching = (!bindings::has_succeeded(&work)).then_some(work);
        Ok(Posted { on: Arc::clone(&self.on), call, matching, has_timeout: timeout.is_some() })
    }
}

/// An open call. Its group fails at the deadline unless it is ended.
#[pyclass(frozen, module = "allfold._native")]
pub struct Posted {
    pub(super) on: Arc<CheckedGroup>,
    pub(super) call: ExternalCall,
    /// It ends when the signatures have matched. `None` if they had at once, or there are none.
    pub(super) matching: Option<allfold::Work>,
    pub(super) has_timeout: bool,
}

#[pymethods]
impl Posted {
    #[getter]
    fn number(&self) -> u64 {
        self.call.number().unwrap_or(0)
    }

    fn has_matched(&self) -> bool {
        self.matching.as_ref().is_none_or(bindings::has_succeeded)
    }

    /// Waits until the signatures have matched.
    #[pyo3(signature = (seconds=None, /))]
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        let Some(work) = self.matching.as_ref().filter(|_| !self.has_matched()) else {
            return Ok(());
        };
        let timeout = seconds.map_or(Ok(Duration::MAX), duration)?;
        wait(py, &self.on.group.get().exceptions, || work.wait_timeout(timeout))
    }

    /// Raises unless the backend may get the collective now. Returns whether that has its own time-out.
    fn begin_launch(&self, py: Python<'_>) -> PyResult<bool> {
        // The backend pairs calls by their order alone.
        if self.on.launched.fetch_max(self.number(), Ordering::Relaxed) > self.number() {
            py.detach(|| {
                self.on.group.get().inner.abort("a signal handler's call overtook another")
            });
        }
        self.on.check_health(py).map(|()| self.has_timeout)
    }

    fn reach(&self) {
        self.call.reach();
    }

    fn note_matched(&self) {
        self.call.note_matched();
    }

    /// Ends the call and returns true, unless the group has a verdict. The backend may have been
    /// aborted for that, which makes its calls seem to end.
    fn end(&self) -> bool {
        let is_healthy = !self.on.caller().has_verdict();
        if is_healthy {
            self.call.end();
        }
        is_healthy
    }
}
