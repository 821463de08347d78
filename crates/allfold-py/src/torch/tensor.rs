//! One tensor of a call, and where its elements are.

use allfold::bindings::Region;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::environment::Environment;
use crate::arguments::whole_numbers;
use crate::array::{Array, Shape};

pub(super) struct Tensor<'py> {
    pub object: Bound<'py, PyAny>,
    elements: Elements,
    /// Whether the core must get a copy, as for a wrapper, or a conjugate or negative view.
    pub needs_copy: bool,
    pub is_written: bool,
}

enum Elements {
    InMemory(Array),
    /// A subclass that keeps them elsewhere than its storage, or a tensor for another backend.
    Wrapped(Shape),
}

impl<'py> Tensor<'py> {
    /// `is_queued` says that the program goes on while a call has the tensor.
    #[inline(always)]
    pub fn of(
        environment: &Environment,
        object: Bound<'py, PyAny>,
        is_written: bool,
        is_queued: bool,
    ) -> PyResult<Self> {
        if environment.is_plain(&object)
            && let Ok(array) = Array::of(&object, is_queued)
        {
            return Ok(Self::with_memory(object, array, is_written));
        }
        Self::unusual(environment, object, is_written, is_queued)
    }

    #[cold]
    fn unusual(
        environment: &Environment,
        object: Bound<'py, PyAny>,
        is_written: bool,
        is_queued: bool,
    ) -> PyResult<Self> {
        let py = object.py();
        let memory = environment.help(py, "memory_of", (&object,))?;
        if memory.is_none() {
            let shape = whole_numbers(&object.getattr(intern!(py, "shape"))?, "a length")?.into();
            return Ok(Self {
                object,
                elements: Elements::Wrapped(shape),
                needs_copy: true,
                is_written,
            });
        }
        let has_lazy_sign = !memory.is(&object);
        let tensor = Self::with_memory(object, Array::of(&memory, is_queued)?, is_written);
        Ok(Self { needs_copy: tensor.needs_copy || has_lazy_sign, ..tensor })
    }

    /// A tensor for another backend, on any device. Only its shape is read.
    pub fn external(object: Bound<'py, PyAny>, is_written: bool) -> PyResult<Self> {
        let py = object.py();
        for has_lazy_sign in [intern!(py, "is_neg"), intern!(py, "is_conj")] {
            if object.call_method0(has_lazy_sign)?.is_truthy()? {
                return Err(PyValueError::new_err(
                    "the inner backend takes no conjugate or negative view: call resolve_conj() or \
                     resolve_neg()",
                ));
            }
        }
        let shape = object.getattr(intern!(py, "shape"))?;
        let shape = shape.cast::<PyTuple>()?.iter().map(|len| len.extract());
        let elements = Elements::Wrapped(shape.collect::<PyResult<_>>()?);
        Ok(Self { object, elements, needs_copy: false, is_written })
    }

    #[inline]
    fn with_memory(object: Bound<'py, PyAny>, array: Array, is_written: bool) -> Self {
        let needs_copy = array.has_too_many_axes();
        Self { object, elements: Elements::InMemory(array), needs_copy, is_written }
    }

    #[inline]
    pub fn array(&self) -> Option<&Array> {
        if let Elements::InMemory(array) = &self.elements { Some(array) } else { None }
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        let (Elements::InMemory(Array { shape, .. }) | Elements::Wrapped(shape)) = &self.elements;
        shape
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.region().map_or_else(|| self.shape().iter().product(), Region::count)
    }

    /// The memory that it lies in, if that is known.
    #[inline]
    pub fn region(&self) -> Option<&Region> {
        self.array().map(|array| &array.region)
    }

    /// The same, if the core can use that as it is.
    #[inline]
    pub fn direct(&self) -> Option<&Region> {
        self.region().filter(|_| !self.needs_copy)
    }
}
