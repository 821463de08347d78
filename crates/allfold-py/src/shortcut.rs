//! A short cut for the array API's blocking calls on plain arrays of numbers, whose time is mostly
//! overhead.
//!
//! It borrows the arrays with a [`Lease`](allfold::bindings::Lease), which allocates nothing. It gives
//! up with nothing done if anything is unusual or wrong. The general path then makes the call, or
//! refuses it.

use allfold::Source;
use allfold::bindings::{Caller, Collective};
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

    /// `argument` is the op or the root, for a collective that has one.
    #[inline(always)]
    pub fn collective(
        &mut self,
        collective: Collective,
        data: &Bound<'_, PyAny>,
        out: Option<&Bound<'_, PyAny>>,
        argument: Option<&Bound<'_, PyAny>>,
    ) -> Option<PyResult<()>> {
        use Collective::*;
        let (group, exceptions, name) = (self.group, self.exceptions, collective.name());
        let (op, root) = match collective {
            AllReduce | ReduceScatter => (Some(arguments::op(argument).ok()?), 0),
            AllGather | AllToAll => (None, 0),
            Broadcast if out.is_none() => (None, argument?.extract().ok()?),
            _ => return None,
        };
        let is_written = out.is_none() && !(collective == Broadcast && root == group.rank());
        let (py, data) = (data.py(), &self.describe(data)?);
        let out = &match out {
            Some(out) => Some(self.describe(out).filter(|it| it.dtype() == data.dtype())?),
            None => None,
        };
        let input = data.lease(name, is_written)?;
        let output = match out {
            Some(out) => Some(out.lease(name, true)?),
            None if collective.has_blocks() && !input.is_contiguous() => return None,
            None => None,
        };
        let shape =
            if collective == AllReduce { arguments::comparable(data.shape()) } else { None };
        let call =
            || Caller(group).call_leased((collective, op, root), input, output, shape.as_deref());
        Some(wait(py, exceptions, call))
    }

    /// Returns the peer.
    #[inline(always)]
    pub fn transfer(
        &mut self,
        is_send: bool,
        data: &Bound<'_, PyAny>,
        envelope: (Source, u64),
    ) -> Option<PyResult<usize>> {
        let (group, exceptions, array) = (self.group, self.exceptions, &self.describe(data)?);
        let lease = array.lease(if is_send { "send" } else { "recv" }, !is_send)?;
        Some(wait(data.py(), exceptions, || {
            Caller(group).transfer_leased(is_send, lease, envelope)
        }))
    }
}
