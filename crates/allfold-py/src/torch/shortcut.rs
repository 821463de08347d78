//! A short cut for the blocking all-reduce of one plain tensor, whose overhead matters most.
//!
//! It makes the same call as the general route, and gives up with nothing done in any other case.

use pyo3::prelude::*;
use pyo3::types::PyList;

use super::context::Context;
use super::watchers::Watchers;
use super::{options, staging};
use crate::array::Description;

/// Returns whether it has made the call. The options must be
/// those of a blocking call, and `watchers` must not be watching every call.
#[inline(always)]
pub(super) fn all_reduce(
    context: &Context,
    tensors: &Bound<'_, PyAny>,
    given: &Bound<'_, PyAny>,
    watchers: &Watchers,
) -> PyResult<bool> {
    let (py, environment) = (given.py(), context.environment.get());
    let is_alone = context.open.is_empty() && !staging::any_is_open() && context.order.has_turn();
    let tensor = match tensors.cast_exact::<PyList>() {
        Ok(tensors) if is_alone && tensors.len() == 1 => tensors.get_item(0)?,
        _ => return Ok(false),
    };
    if environment.is_plain(&tensor)
        && !watchers.needs_gradient(&tensor)?
        && let Ok(op) = options::op(environment, given)
        && let Ok(array) = &Description::of(&tensor, false)
        && let Some(lease) = array.lease("all_reduce")
    {
        context.count_one();
        let call = || context.group.get().all_reduce_leased(py, array, lease, op);
        return options::with_timeout_of(given, call).map(|()| true);
    }
    Ok(false)
}
