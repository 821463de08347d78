//! Reductions of one Python or NumPy number, which return the result.
//!
//! A Python `float` travels as an `f64`, and an `int` as an `i64`. NumPy's integers wrap, as they
//! do in an array. Python's never do, so a result that would is an error.

use allfold::bindings::{CallName, Caller, Collective};
use allfold::{Complex, Element, Op};
use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyComplex, PyDict, PyFloat, PyInt};
use pyo3::{IntoPyObjectExt, intern};

use crate::arguments::{self, whole_number};
use crate::group::Group;
use crate::waiting::wait;

type Object<'py> = Bound<'py, PyAny>;

/// Whether the call takes a number in place of an array.
#[inline(always)]
pub fn is_taken_by(name: CallName) -> bool {
    matches!(name.collective, Collective::AllReduce | Collective::Reduce)
}

/// It leaves out subclasses, and so takes a few comparisons.
#[inline(always)]
pub fn is_exactly_a_python_number(data: &Object<'_>) -> bool {
    data.is_exact_instance_of::<PyFloat>()
        || data.is_exact_instance_of::<PyInt>()
        || data.is_exact_instance_of::<PyBool>()
}

/// NumPy's `float64` and `complex128` are Python numbers too, so ask [`as_array`] first.
pub fn is_a_python_number(data: &Object<'_>) -> bool {
    data.is_instance_of::<PyFloat>()
        || data.is_instance_of::<PyInt>()
        || data.is_instance_of::<PyComplex>()
}

/// A NumPy scalar as a new array with no axes. `None` for anything else.
pub fn as_array<'py>(data: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    // That rules out most arrays at once.
    if data.len().is_ok() {
        return Ok(None);
    }
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = data.py();
    match MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "numpy"))? {
        Some(numpy)
            if !numpy.is_none() && data.is_instance(&numpy.getattr(intern!(py, "generic"))?)? =>
        {
            numpy.call_method1(intern!(py, "array"), (data,)).map(Some)
        }
        _ => Ok(None),
    }
}

enum Number {
    Bool(bool),
    Int(i64),
    Float(f64),
    Complex(Complex<f64>),
}

impl Number {
    /// Converts it as Python's arithmetic does: `True + True` is 2, and the mean of 1 and 2 is 1.5.
    fn of(data: &Object<'_>, op: Op, ranks: usize) -> PyResult<Self> {
        if let Ok(complex) = data.cast::<PyComplex>() {
            return Ok(Self::Complex(Complex::new(complex.real(), complex.imag())));
        }
        if data.is_instance_of::<PyFloat>() || matches!(op, Op::Avg | Op::PremulSum(_)) {
            return data.extract().map(Self::Float);
        }
        if data.is_instance_of::<PyBool>() && !matches!(op, Op::Sum | Op::Product) {
            return data.extract().map(Self::Bool);
        }
        let terms = if op == Op::Sum { ranks as i64 } else { 1 };
        match data.extract::<i64>() {
            Ok(number) if number.checked_mul(terms).is_some() => Ok(Self::Int(number)),
            Ok(number) => Err(PyValueError::new_err(format!(
                "a sum of {ranks} ints as large as {number} may not fit in 64 bits: pass a float, \
                 or a numpy.int64 to let it wrap"
            ))),
            Err(_) => Err(PyValueError::new_err("the int does not fit in 64 bits")),
        }
    }
}

/// Returns the result, or `None` on a rank that does not get it.
pub fn reduce<'py>(
    group: &Group,
    name: CallName,
    data: &Object<'py>,
    [op, root]: [Option<&Object<'py>>; 2],
) -> PyResult<Option<Object<'py>>> {
    let py = data.py();
    let parse = || {
        let op = arguments::op(op)?;
        let root = if name.has_root() { whole_number(root, "the root")? } else { 0 };
        Ok((Number::of(data, op, group.inner.size())?, op, root))
    };
    let (number, op, root) = parse().map_err(|cause| group.refusal(py, name, cause))?;
    let reduction = Reduction { group, py, call: (name, op, root) };
    let result = match number {
        Number::Bool(value) => reduction.of(value)?.into_bound_py_any(py),
        Number::Int(value) if op == Op::Product => {
            reduction.product_of(value)?.into_bound_py_any(py)
        }
        Number::Int(value) => reduction.of(value)?.into_bound_py_any(py),
        Number::Float(value) => reduction.of(value)?.into_bound_py_any(py),
        Number::Complex(value) => {
            let Complex { re, im } = reduction.of(value)?;
            Ok(PyComplex::from_doubles(py, re, im).into_any())
        }
    }?;
    Ok((!name.has_root() || root == group.inner.rank()).then_some(result))
}

#[derive(Clone, Copy)]
struct Reduction<'a> {
    group: &'a Group,
    py: Python<'a>,
    call: (CallName, Op, usize),
}

impl Reduction<'_> {
    #[inline]
    fn of<T: Element>(self, mut value: T) -> PyResult<T> {
        let Self { group, py, call } = self;
        wait(py, &group.exceptions, || Caller(&group.inner).reduce_value(call, &mut value))?;
        Ok(value)
    }

    /// No rank can tell from its own factor whether the product wraps. The same product of floats
    /// shows it, since a wrapped one is off by a multiple of 2⁶⁴.
    fn product_of(self, factor: i64) -> PyResult<i64> {
        let (name, op, root) = self.call;
        let product = self.of(factor)?;
        let second = Self { call: (CallName { step: 1, ..name }, op, root), ..self };
        if (second.of(factor as f64)? - product as f64).abs() > 2f64.powi(63) {
            return Err(PyOverflowError::new_err("the product does not fit in 64 bits"));
        }
        Ok(product)
    }
}
