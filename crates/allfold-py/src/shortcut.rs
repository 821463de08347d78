//! A short cut for the array API's blocking calls on plain arrays of numbers, whose time is mostly
//! overhead.
//!
//! It borrows the arrays with a [`Lease`], which allocates nothing. It gives
//! up with nothing done if anything is unusual or wrong. The general path then makes the call, or
//! refuses it.

use allfold::bindings::{Address, CallName, Caller, Collective, Lease};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::arguments;
use crate::array::Description;
use crate::errors::Exceptions;
use crate::waiting::wait;

pub struct Shortcut<'a> {
    group: &'a allfold::Group,
    exceptions: &'a Exceptions,
    /// Set if it gave up because of something like `KeyboardInterrupt`, which must not be lost.
    pub interrupt: Option<PyErr>,
}

impl<'a> Shortcut<'a> {
    pub fn new(group: &'a allfold::Group, exceptions: &'a Exceptions) -> Self {
        Self { group, exceptions, interrupt: None }
    }

    #[inline(always)]
    fn describe<'py>(&mut self, array: &Bound<'py, PyAny>) -> Option<Description<'py>> {
        let keep = |error: PyErr| {
            self.interrupt = Some(error).filter(|it| !it.is_instance_of::<PyException>(array.py()));
        };
        Description::quickly(array).map_err(keep).ok()
    }

    #[inline(always)]
    pub fn collective(
        &mut self,
        name: CallName,
        data: &Bound<'_, PyAny>,
        out: Option<&Bound<'_, PyAny>>,
        [op, root]: [Option<&Bound<'_, PyAny>>; 2],
    ) -> Option<PyResult<()>> {
        use Collective::*;
        let (group, exceptions, collective) = (self.group, self.exceptions, name.collective);
        let (op, root) = match collective {
            AllReduce | ReduceScatter => (Some(arguments::op(op).ok()?), 0),
            AllGather | AllToAll => (None, 0),
            Broadcast if out.is_none() => (None, root?.extract().ok()?),
            _ => return None,
        };
        let is_written = out.is_none() && !(collective == Broadcast && root == group.rank());
        let (py, data) = (data.py(), &self.describe(data)?);
        let out = &match out {
            Some(out) => Some(self.describe(out).filter(|it| it.dtype() == data.dtype())?),
            None => None,
        };
        let input = data.lease(name.as_str(), is_written)?;
        let output = match out {
            Some(out) => Some(out.lease(name.as_str(), true)?),
            None if collective.has_blocks() && !input.is_contiguous() => return None,
            None => None,
        };
        let shape =
            if collective == AllReduce { arguments::comparable(data.shape()) } else { None };
        let call = || Caller(group).call_leased((name, op, root), input, output, shape.as_deref());
        Some(wait(py, exceptions, call))
    }

    /// Runs a send or a receive of `data`.
    #[inline(always)]
    pub fn transfer<T: Send>(
        &mut self,
        data: &Bound<'_, PyAny>,
        is_send: bool,
        call: impl FnOnce(Lease<'_>) -> allfold::Result<T> + Send,
    ) -> Option<PyResult<T>> {
        let (exceptions, array) = (self.exceptions, &self.describe(data)?);
        let lease = array.lease(if is_send { "send" } else { "recv" }, !is_send)?;
        Some(wait(data.py(), exceptions, || call(lease)))
    }

    #[inline(always)]
    pub fn sendrecv(
        &mut self,
        (data, to): (&Bound<'_, PyAny>, Address),
        (out, from): (&Bound<'_, PyAny>, Address),
    ) -> Option<PyResult<()>> {
        let (py, group, exceptions) = (data.py(), self.group, self.exceptions);
        let (data, out) = (&self.describe(data)?, &self.describe(out)?);
        let (data, out) = (data.lease("send", false)?, out.lease("recv", true)?);
        Some(wait(py, exceptions, || Caller(group).sendrecv_leased((data, to), (out, from))))
    }
}
