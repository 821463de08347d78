//! The native parts of the calls that take several collectives: those on objects, and `min_loc` and
//! `max_loc`.

use allfold::Split;
use allfold::bindings::{Arguments, CallName, Caller, Collective, Data, Region};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::{self, whole_number};
use crate::array::{Array, Description};
use crate::group::Group;
use crate::waiting::wait;

type Object<'py> = Bound<'py, PyAny>;

/// Makes one blocking collective, which is this `step` of the call on objects that has this `name`.
/// Each list of bytes is one operand, and is used where it is. A broadcast works in place.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "a tuple or keywords would slow each call")]
pub fn move_bytes<'py>(
    group: &Group,
    name: &str,
    step: u8,
    collective: &str,
    inputs: Vec<Object<'py>>,
    outputs: Vec<Object<'py>>,
    root: &Object<'py>,
    counts: Option<Vec<usize>>,
) -> PyResult<()> {
    let (py, collective) = (root.py(), arguments::collective(collective)?);
    let name = CallName { collective, step, ..arguments::call_name(name)? };
    let parse = || Ok((joined(&inputs)?, joined(&outputs)?, whole_number(Some(root), "the root")?));
    let (input, output, root) = parse().map_err(|cause| group.refusal(py, name, cause))?;
    let arguments = Arguments {
        name,
        data: match input.as_ref().or(output.as_ref()) {
            Some(data) if collective == Collective::Broadcast => Data::InPlace(data),
            _ => Data::Apart(input.as_ref(), output.as_ref()),
        },
        op: None,
        root,
        splits: [counts.as_deref().map_or(Split::Even, Split::Counts); 2],
        shape: None,
        timeout: None,
    };
    wait(py, &group.exceptions, || Caller(&group.inner).call(&arguments))
}

/// `None` for an empty list.
fn joined(list: &[Object<'_>]) -> PyResult<Option<Region>> {
    let arrays = match list {
        [] => return Ok(None),
        [only] => return Ok(Some(Array::of(only, false)?.region)),
        _ => list.iter().map(|it| Array::of(it, false)).collect::<PyResult<Vec<_>>>()?,
    };
    let region = Region::join(&arrays.iter().map(|it| &it.region).collect::<Vec<_>>(), 1);
    region.map(Some).ok_or_else(|| PyValueError::new_err("expected flat bytes on the host"))
}

/// `min_loc` or `max_loc`, in place on two arrays that nothing else uses.
#[pyfunction]
pub fn locate(
    group: &Group,
    name: &str,
    values: &Object<'_>,
    locations: &Object<'_>,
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
