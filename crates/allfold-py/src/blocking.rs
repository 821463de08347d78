//! The array API's blocking collectives. Each takes the quickest path that its arguments allow.

use allfold::bindings::Caller;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Description;
use crate::group::{Argument, Group};
use crate::waiting::wait;
use crate::{arguments, scalar};

/// `Group.collective` without a stream, in less time. A reduction of numbers returns its result.
#[pyfunction]
#[pyo3(signature = (group, name, data, out, op=None, root=None, counts=None, out_counts=None, /))]
#[expect(clippy::too_many_arguments, reason = "a tuple or keywords would slow each call")]
pub fn blocking<'py>(
    group: &Group,
    name: &str,
    data: &Bound<'py, PyAny>,
    out: Argument<'_, 'py>,
    op: Argument<'_, 'py>,
    root: Argument<'_, 'py>,
    counts: Argument<'_, 'py>,
    out_counts: Argument<'_, 'py>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, call) = (data.py(), arguments::call_name(name)?);
    let takes_number = out.is_none() && scalar::is_taken_by(call);
    if takes_number && scalar::is_exactly_a_python_number(data) {
        return scalar::reduce(group, call, data, [op, root]);
    }
    if counts.is_none() && out_counts.is_none() {
        let mut shortcut = group.shortcut();
        match (shortcut.collective(call, data, out, [op, root]), shortcut.interrupt) {
            (Some(outcome), _) => return outcome.map(|()| None),
            (None, Some(interrupt)) => return Err(group.refusal(py, call, interrupt)),
            (None, None) => {}
        }
    }
    let general = |data| {
        group.collective(py, name, None, data, out, op, root, counts, out_counts, None, None)
    };
    if takes_number {
        let array = scalar::as_array(data).map_err(|cause| group.refusal(py, call, cause))?;
        if let Some(array) = array {
            general(Some(&array))?;
            let has_result = root.map_or(Ok(true), |root| root.eq(group.inner.rank()))?;
            return has_result.then(|| array.get_item(())).transpose();
        }
        if scalar::is_a_python_number(data) {
            return scalar::reduce(group, call, data, [op, root]);
        }
    }
    general(Some(data).filter(|it| !it.is_none())).map(|_| None)
}

/// `min_loc` or `max_loc`, in place on two arrays that nothing else uses.
#[pyfunction]
pub fn locate(
    group: &Group,
    name: &str,
    values: &Bound<'_, PyAny>,
    locations: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let (py, name) = (values.py(), arguments::call_name(name)?);
    let refuse = |cause| group.refusal(py, name, cause);
    let values = Description::quickly(values).map_err(refuse)?;
    let locations = Description::quickly(locations).map_err(refuse)?;
    let [Some(first), Some(second)] = [&values, &locations].map(|it| it.lease(name.as_str(), true))
    else {
        let cause = format!("the values must be real numbers, not {:#}", values.dtype());
        return Err(refuse(PyValueError::new_err(cause)));
    };
    let shape = arguments::comparable(values.shape());
    let locate = || Caller(&group.inner).locate(name, [first, second], shape.as_deref());
    wait(py, &group.exceptions, locate)
}
