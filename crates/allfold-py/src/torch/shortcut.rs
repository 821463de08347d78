//! A short cut for the blocking all-reduce of one plain tensor, whose overhead matters most.
//!
//! It makes the same call as the general route, to which it passes any other all-reduce.

use std::sync::Arc;

use allfold::bindings::Collective;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

use super::context::{Context, Object};
use super::method::Form;
use super::options::{self, call_with};
use super::staging;
use super::watchers::Watchers;
use crate::array::Description;

#[pyclass(frozen, module = "allfold._native")]
pub struct Shortcut {
    context: Arc<Context>,
    watchers: Py<Watchers>,
    options_type: Py<PyType>,
    /// The getters of two of the options, which saves looking them up in each call.
    is_async: Py<PyAny>,
    op: Py<PyAny>,
}

#[pymethods]
impl Shortcut {
    /// Does what `Calls.make` does for an all-reduce, in less time.
    #[pyo3(signature = (tensors, options, /))]
    fn all_reduce<'py>(
        &self,
        tensors: &Object<'py>,
        options: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let (py, watchers) = (options.py(), self.watchers.get());
        let declined = || Ok(py.NotImplemented().into_bound(py));
        if options.get_type_ptr().cast() != self.options_type.as_ptr()
            || watchers.would_see_any_call(py)
        {
            return declined();
        }
        let is_async = call_with(&self.is_async, options)?.is_truthy()?;
        if !is_async && self.try_blocking(tensors, options)? {
            return Ok(py.None().into_bound(py));
        }
        let (kind, operands) = ((Collective::AllReduce, Form::Listed), &mut [tensors.clone()]);
        self.context
            .collective(kind, operands, (options, is_async), Some(watchers))?
            .map_or_else(declined, Ok)
    }
}

impl Shortcut {
    pub(super) fn new(
        context: Arc<Context>,
        watchers: Py<Watchers>,
        options_type: Bound<'_, PyType>,
    ) -> PyResult<Self> {
        let getter = |name| options_type.getattr(name)?.getattr("fget").map(Bound::unbind);
        let (is_async, op) = (getter("asyncOp")?, getter("reduceOp")?);
        Ok(Self { context, watchers, options_type: options_type.unbind(), is_async, op })
    }

    /// Returns whether it has made the call. If not, it has done nothing.
    #[inline(always)]
    fn try_blocking(&self, tensors: &Object<'_>, given: &Object<'_>) -> PyResult<bool> {
        let (py, context) = (given.py(), &*self.context);
        let environment = context.environment.get();
        let is_alone =
            context.open.is_empty() && !staging::any_is_open() && context.order.has_turn();
        let tensor = match tensors.cast_exact::<PyList>() {
            Ok(tensors) if is_alone && tensors.len() == 1 => tensors.get_item(0)?,
            _ => return Ok(false),
        };
        if environment.is_plain(&tensor)
            && !self.watchers.get().needs_gradient(&tensor)?
            && let Ok(op) = options::op(environment, call_with(&self.op, given)?)
            && let Some(array) = &describe(&tensor)?
            && let Some(lease) = array.lease("all_reduce", true)
        {
            context.count_one();
            let call = || context.group.get().all_reduce_leased(py, array, lease, op);
            return options::with_timeout_of(given, call).map(|()| true);
        }
        Ok(false)
    }
}

/// `None` if the general route has to refuse the tensor. Something like `KeyboardInterrupt` is raised.
#[inline(always)]
fn describe<'py>(tensor: &Object<'py>) -> PyResult<Option<Description<'py>>> {
    match Description::of(tensor, false) {
        Err(error) if error.is_instance_of::<PyException>(tensor.py()) => Ok(None),
        described => described.map(Some),
    }
}
