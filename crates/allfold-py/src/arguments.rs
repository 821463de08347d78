//! Reads a collective's arguments. On an error here the caller refuses the call, which still
//! uses up the collective's sequence number.

use std::time::Duration;

use allfold::bindings::{Arguments, CallName, Collective, Data, Variant};
use allfold::{Op, Split};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::array::{Array, Shape};
use crate::waiting::duration;

/// A collective's arguments, as the program gave them.
pub struct RawArguments<'a, 'py> {
    pub data: Option<&'a Bound<'py, PyAny>>,
    pub out: Option<&'a Bound<'py, PyAny>>,
    pub op: Option<&'a Bound<'py, PyAny>>,
    pub root: Option<&'a Bound<'py, PyAny>>,
    pub counts: [Option<&'a Bound<'py, PyAny>>; 2],
    pub shape: Option<&'a Bound<'py, PyAny>>,
    pub timeout: Option<f64>,
    pub is_queued: bool,
}

pub struct ParsedArguments {
    name: CallName,
    data: Option<Array>,
    out: Option<Array>,
    op: Option<Op>,
    root: usize,
    counts: [Option<Vec<usize>>; 2],
    shape: Option<Shape>,
    timeout: Option<Duration>,
}

impl ParsedArguments {
    #[inline]
    pub fn new(name: CallName, given: &RawArguments<'_, '_>) -> PyResult<Self> {
        use Collective::*;
        let collective = name.collective;
        let array = |object| Array::of(object, given.is_queued);
        let data = given.data.map(array).transpose()?;
        if data.is_none() && given.out.is_none() && collective != Barrier {
            return Err(PyValueError::new_err("expected an array, not None"));
        }
        let op = match collective {
            AllReduce | Reduce | ReduceScatter => Some(op(given.op)?),
            _ => None,
        };
        let root = match collective.has_root() {
            true => whole_number(given.root, "the root")?,
            false => 0,
        };
        let shape = match (given.shape, &data) {
            (Some(shape), _) => comparable(whole_numbers(shape, "a length")?),
            (None, Some(data)) if matches!(collective, AllReduce | Reduce) => {
                comparable(data.shape.iter().copied())
            }
            _ => None,
        };
        let counts = |side: usize| {
            given.counts[side].map(|counts| whole_numbers(counts, "a count")).transpose()
        };
        let (out, counts) = (given.out.map(array).transpose()?, [counts(0)?, counts(1)?]);
        let timeout = given.timeout.map(duration).transpose()?;
        Ok(Self { name, data, out, op, root, counts, shape, timeout })
    }

    #[inline]
    pub fn arguments(&self) -> Arguments<'_> {
        let [data, out] = [&self.data, &self.out].map(|it| it.as_ref().map(|it| &it.region));
        let split = |side: usize| self.counts[side].as_deref().map_or(Split::Even, Split::Counts);
        Arguments {
            name: self.name,
            data: match (data, out) {
                (Some(data), None) => Data::InPlace(data),
                _ => Data::Apart(data, out),
            },
            op: self.op,
            root: self.root,
            splits: [split(0), split(1)],
            shape: self.shape.as_deref(),
            timeout: self.timeout,
        }
    }
}

/// The part of a shape that decides how elements pair up. Axes of length one do not, and one axis
/// says no more than the length does.
#[inline]
pub fn comparable(shape: impl IntoIterator<Item = usize>) -> Option<Shape> {
    let mut axes = Shape::new();
    shape.into_iter().filter(|&len| len != 1).for_each(|len| axes.push(len));
    (axes.len() > 1 && !axes.contains(&0)).then_some(axes)
}

#[inline]
pub fn collective(name: &str) -> PyResult<Collective> {
    collective_named(name).ok_or_else(|| unknown_call(name))
}

#[cold]
fn unknown_call(name: &str) -> PyErr {
    PyValueError::new_err(format!("there is no collective {name:?}"))
}

#[inline(always)]
fn collective_named(name: &str) -> Option<Collective> {
    Some(match name {
        "all_reduce" => Collective::AllReduce,
        "reduce" => Collective::Reduce,
        "reduce_scatter" => Collective::ReduceScatter,
        "all_gather" => Collective::AllGather,
        "broadcast" => Collective::Broadcast,
        "gather" => Collective::Gather,
        "scatter" => Collective::Scatter,
        "all_to_all" => Collective::AllToAll,
        "barrier" => Collective::Barrier,
        _ => return None,
    })
}

/// The first collective of the method with this name.
#[inline(always)]
pub fn call_name(name: &str) -> PyResult<CallName> {
    use Collective::{AllGather, AllReduce, Broadcast};
    if let Some(collective) = collective_named(name) {
        return Ok(collective.into());
    }
    Ok(match name {
        "scan" => Variant::Scan.of(AllReduce),
        "exclusive_scan" => Variant::ExclusiveScan.of(AllReduce),
        "min_loc" => Variant::MinLoc.of(AllReduce),
        "max_loc" => Variant::MaxLoc.of(AllReduce),
        "split" => Variant::Split.of(AllGather),
        "broadcast_object" => Variant::BroadcastObject.of(Broadcast),
        "all_gather_object" => Variant::AllGatherObject.of(AllGather),
        "gather_object" => Variant::GatherObject.of(AllGather),
        "scatter_object" => Variant::ScatterObject.of(Broadcast),
        _ => return Err(unknown_call(name)),
    })
}

const OPS: [(&str, Op); 8] = [
    ("sum", Op::Sum),
    ("avg", Op::Avg),
    ("product", Op::Product),
    ("min", Op::Min),
    ("max", Op::Max),
    ("and", Op::And),
    ("or", Op::Or),
    ("xor", Op::Xor),
];

#[inline]
fn op_named(name: &str) -> Option<Op> {
    OPS.iter().find(|(known, _)| *known == name).map(|&(_, op)| op)
}

#[inline]
pub fn op(given: Option<&Bound<'_, PyAny>>) -> PyResult<Op> {
    let named = |op: &Bound<'_, PyAny>| op_named(op.cast::<PyString>().ok()?.to_str().ok()?);
    let premultiplied = |op: &Bound<'_, PyAny>| {
        let (name, factor): (String, f64) = op.cast::<PyTuple>().ok()?.extract().ok()?;
        (name == "premul_sum").then_some(Op::PremulSum(factor))
    };
    given.and_then(|op| named(op).or_else(|| premultiplied(op))).ok_or_else(|| {
        let (given, names) = (show(given), OPS.map(|(name, _)| format!("'{name}'")).join(", "));
        PyValueError::new_err(format!(
            "the op must be {names} or ('premul_sum', factor), not {given}"
        ))
    })
}

#[inline]
pub fn whole_number<T>(given: Option<&Bound<'_, PyAny>>, what: &str) -> PyResult<T>
where
    T: for<'a, 'py> FromPyObject<'a, 'py>,
{
    given.and_then(|number| number.extract().ok()).ok_or_else(|| {
        PyValueError::new_err(format!("{what} must be an integer from zero, not {}", show(given)))
    })
}

pub fn integer(given: &Bound<'_, PyAny>, what: &str) -> PyResult<i64> {
    given.extract().map_err(|_| {
        PyValueError::new_err(format!("{what} must be an integer of 64 bits, not {given:?}"))
    })
}

pub fn whole_numbers(given: &Bound<'_, PyAny>, what: &str) -> PyResult<Vec<usize>> {
    given.try_iter()?.map(|number| whole_number(Some(&number?), what)).collect()
}

fn show(given: Option<&Bound<'_, PyAny>>) -> String {
    given.map_or("None".into(), |value| format!("{value:?}"))
}
