//! The steps of the collectives on objects, which `python/allfold/_objects.py` describes.

use allfold::Split;
use allfold::bindings::{Arguments, CallName, Caller, Collective, Data, Variant};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::{self, whole_number};
use crate::array::joined;
use crate::group::Group;
use crate::waiting::wait;

type Object<'py> = Bound<'py, PyAny>;

/// A head starts with three words: the bytes of the stream, those of the buffers, and whether pickling
/// has failed. The rest holds the stream, if that fits.
const HEAD_WORDS_BYTES: usize = 3 * size_of::<u64>();

/// A rank gets one head from a broadcast, but otherwise one for each rank.
fn head_bytes(name: CallName) -> usize {
    if name.variant == Variant::BroadcastObject { 256 } else { 64 }
}

fn words_of(head: &[u8]) -> [u64; 3] {
    let words = head.as_chunks().0;
    [0, 1, 2].map(|index| u64::from_le_bytes(words[index]))
}

/// The first step, in which every rank gets every object's head. `given` has the stream and the
/// buffers of each of this rank's objects.
///
/// Returns a list of all streams, if the heads hold the whole objects. Otherwise it returns a tuple
/// with a list for each word of a head.
#[pyfunction]
pub fn share_heads<'py>(
    group: &Group,
    name: &str,
    given: Vec<(Bound<'py, PyBytes>, Vec<Object<'py>>)>,
    has_failed: bool,
    root: &Object<'py>,
) -> PyResult<Object<'py>> {
    let (py, name) = (root.py(), arguments::call_name(name)?);
    let refuse = |cause| group.refusal(py, name, cause);
    let (root, each) = (whole_number(Some(root), "the root").map_err(refuse)?, head_bytes(name));
    let mut own = Vec::with_capacity(given.len() * each);
    for (stream, buffers) in &given {
        let (stream, end) = (stream.as_bytes(), own.len() + each);
        let buffer_bytes = buffers.iter().map(|it| it.len()).sum::<PyResult<usize>>();
        for word in [stream.len(), buffer_bytes.map_err(refuse)?, has_failed.into()] {
            own.extend_from_slice(&(word as u64).to_le_bytes());
        }
        own.extend_from_slice(&stream[..stream.len().min(each - HEAD_WORDS_BYTES)]);
        own.resize(end, 0);
    }
    let count = if name.variant == Variant::BroadcastObject { 1 } else { group.inner.size() };
    let mut heads = vec![0; count * each];
    wait(py, &group.exceptions, || {
        Caller(&group.inner).call_on_bytes(name, root, &own, &mut heads)
    })?;

    let whole = |head: &[u8]| match words_of(head) {
        [len, 0, 0] => head[HEAD_WORDS_BYTES..].get(..len as usize).map(|it| PyBytes::new(py, it)),
        _ => None,
    };
    if let Some(streams) = heads.chunks(each).map(whole).collect::<Option<Vec<_>>>() {
        return streams.into_bound_py_any(py);
    }
    let column = |word: usize| heads.chunks(each).map(|it| words_of(it)[word]).collect::<Vec<_>>();
    (column(0), column(1), column(2)).into_bound_py_any(py)
}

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
    let region = |list: &[Object<'py>]| (!list.is_empty()).then(|| joined(list, false)).transpose();
    let parse = || Ok((region(&inputs)?, region(&outputs)?, whole_number(Some(root), "the root")?));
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
