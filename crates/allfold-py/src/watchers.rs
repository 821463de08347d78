//! Whether something in torch would see or rewrite a call that went through its dispatcher.
//!
//! Every call asks. Torch's Python getters would take longer than a small all-reduce, and there is
//! none for an observer such as the execution trace. So this looks up three functions that the
//! loaded libtorch exports.

use std::ffi::{CStr, c_void};
use std::mem::transmute;

use pyo3::exceptions::PyLookupError;
use pyo3::ffi::PyType_IsSubtype;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple, PyType};

/// `bool at::hasCallbacks()`: whether a profiler or another observer records operators.
const HAS_CALLBACKS: &CStr = c"_ZN2at12hasCallbacksEv";
/// `bool c10d::allow_inflight_collective_as_graph_input()`.
const REGISTERS_WORK: &CStr = c"_ZN4c10d40allow_inflight_collective_as_graph_inputEv";
/// `bool c10::impl::tls_is_dispatch_key_included(DispatchKey)`.
const INCLUDES_KEY: &CStr = c"_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE";

/// Torch passes a tensor alone, in a list, or in a list of lists.
const MOST_NESTING: usize = 3;

type Flag = unsafe extern "C" fn() -> bool;
type KeyFlag = unsafe extern "C" fn(u16) -> bool;

#[pyclass(frozen, module = "allfold._native")]
pub struct Watchers {
    has_callbacks: Flag,
    registers_work: Flag,
    includes_key: KeyFlag,
    mode_keys: Vec<u16>,
    tensor_type: Py<PyType>,
    parameter_type: Py<PyType>,
    is_grad_enabled: Py<PyAny>,
}

#[pymethods]
impl Watchers {
    /// `mode_keys` are the dispatch keys that a mode or a transform turns on for its thread.
    #[new]
    fn new(
        mode_keys: Vec<u16>,
        tensor_type: Py<PyType>,
        parameter_type: Py<PyType>,
        is_grad_enabled: Py<PyAny>,
    ) -> PyResult<Self> {
        // SAFETY: a mangled name fixes a function's parameters. In the releases of torch that we
        // ask, each returns a bool and throws nothing, and a key has 16 bits.
        let (has_callbacks, registers_work, includes_key) = unsafe {
            (
                transmute::<*mut c_void, Flag>(function(HAS_CALLBACKS)?),
                transmute::<*mut c_void, Flag>(function(REGISTERS_WORK)?),
                transmute::<*mut c_void, KeyFlag>(function(INCLUDES_KEY)?),
            )
        };
        Ok(Self {
            has_callbacks,
            registers_work,
            includes_key,
            mode_keys,
            tensor_type,
            parameter_type,
            is_grad_enabled,
        })
    }

    /// For a call that this thread makes now, with the tensors among `arguments`.
    #[pyo3(signature = (arguments, /))]
    fn would_see(&self, arguments: &Bound<'_, PyAny>) -> PyResult<bool> {
        // SAFETY: they only read flags, and libtorch stays loaded.
        let is_observed = unsafe { (self.has_callbacks)() || (self.registers_work)() };
        Ok(is_observed || self.is_in_mode() || self.has_special_tensor(arguments, MOST_NESTING)?)
    }
}

impl Watchers {
    /// Whether this thread is in a dispatch mode, a transform or a trace.
    fn is_in_mode(&self) -> bool {
        // SAFETY: it only reads a flag, and libtorch stays loaded.
        self.mode_keys.iter().any(|&key| unsafe { (self.includes_key)(key) })
    }

    /// A subclass, a meta tensor, or one that autograd follows.
    fn has_special_tensor(&self, item: &Bound<'_, PyAny>, depth: usize) -> PyResult<bool> {
        let (py, kind) = (item.py(), item.get_type_ptr());
        if [&self.tensor_type, &self.parameter_type].iter().any(|it| it.as_ptr() == kind.cast()) {
            return Ok(item.getattr(intern!(py, "is_meta"))?.is_truthy()?
                || item.getattr(intern!(py, "requires_grad"))?.is_truthy()?
                    && self.is_grad_enabled.bind(py).call0()?.is_truthy()?);
        }
        if let Ok(list) = item.cast::<PyList>() {
            return self.has_special_among(list.iter(), depth);
        }
        if let Ok(tuple) = item.cast::<PyTuple>() {
            return self.has_special_among(tuple.iter(), depth);
        }
        // SAFETY: both types are alive, and we hold the GIL. `isinstance` would ask the metaclass.
        Ok(unsafe { PyType_IsSubtype(kind, self.tensor_type.as_ptr().cast()) } != 0)
    }

    fn has_special_among<'py>(
        &self,
        items: impl Iterator<Item = Bound<'py, PyAny>>,
        depth: usize,
    ) -> PyResult<bool> {
        for item in items {
            if depth > 0 && self.has_special_tensor(&item, depth - 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// A function of the libtorch that this process has loaded, or of a library that it depends on.
fn function(name: &CStr) -> PyResult<*mut c_void> {
    // SAFETY: both names are C strings, and with `RTLD_NOLOAD` no code is loaded or run. The
    // handle is never closed, which keeps the library in place.
    let address = unsafe {
        let library =
            libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    };
    match address.is_null() {
        true => Err(PyLookupError::new_err(format!("libtorch has no {name:?}"))),
        false => Ok(address),
    }
}
