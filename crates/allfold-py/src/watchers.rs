//! Whether something in torch would see or rewrite a call that went through its dispatcher.
//!
//! Every call asks. Torch's Python getters would take longer than a small all-reduce, and there is
//! none for an observer such as the execution trace. So this looks up three symbols that the
//! loaded libtorch exports.

use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

use pyo3::exceptions::PyLookupError;
use pyo3::ffi::PyType_IsSubtype;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple, PyType};

/// `bool at::hasCallbacks()`: whether a profiler or another observer records operators.
const HAS_CALLBACKS: &CStr = c"_ZN2at12hasCallbacksEv";
/// `bool c10d::allow_inflight_collective_as_graph_input()`.
const REGISTERS_WORK: &CStr = c"_ZN4c10d40allow_inflight_collective_as_graph_inputEv";
/// `c10::impl::raw_local_dispatch_key_set`, a thread-local. Its first word has a bit for each
/// dispatch key that the thread has turned on, or has turned off if it is on by default.
const LOCAL_KEYS: &CStr = c"_ZN3c104impl26raw_local_dispatch_key_setE";

/// Torch passes a tensor alone, in a list, or in a list of lists.
const MOST_NESTING: usize = 3;

type Flag = unsafe extern "C" fn() -> bool;

thread_local! {
    /// A look-up gives the address of the calling thread's copy.
    static OWN_KEYS: Option<NonNull<u64>> = symbol(LOCAL_KEYS).ok().map(NonNull::cast);
}

#[pyclass(frozen, module = "allfold._native")]
pub struct Watchers {
    has_callbacks: Flag,
    registers_work: Flag,
    default_keys: u64,
    tensor_type: Py<PyType>,
    parameter_type: Py<PyType>,
    is_grad_enabled: Py<PyAny>,
}

#[pymethods]
impl Watchers {
    /// `default_keys` has the bits of the dispatch keys that a thread starts with.
    #[new]
    fn new(
        default_keys: u64,
        tensor_type: Py<PyType>,
        parameter_type: Py<PyType>,
        is_grad_enabled: Py<PyAny>,
    ) -> PyResult<Self> {
        // SAFETY: a mangled name fixes a function's parameters. In the releases of torch that we
        // ask, both return a bool and throw nothing.
        let flag = |name| symbol(name).map(|it| unsafe { transmute::<NonNull<c_void>, Flag>(it) });
        Ok(Self {
            has_callbacks: flag(HAS_CALLBACKS)?,
            registers_work: flag(REGISTERS_WORK)?,
            default_keys,
            tensor_type,
            parameter_type,
            is_grad_enabled,
        })
    }

    /// For a call that this thread makes now, with the tensors among `arguments`.
    #[pyo3(signature = (arguments, /))]
    fn would_see(&self, arguments: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(self.would_see_any_call() || self.has_special_tensor(arguments, MOST_NESTING)?)
    }
}

impl Watchers {
    /// A dispatch mode, a transform and a trace each turn on a dispatch key.
    #[inline]
    pub fn would_see_any_call(&self) -> bool {
        let Some(keys) = OWN_KEYS.with(|keys| *keys) else {
            return true;
        };
        // SAFETY: libtorch stays loaded, only this thread uses its keys, and the functions only
        // read flags.
        unsafe {
            keys.read() & !self.default_keys != 0
                || (self.has_callbacks)()
                || (self.registers_work)()
        }
    }

    #[inline]
    pub fn needs_gradient(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let py = tensor.py();
        Ok(tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            && self.is_grad_enabled.bind(py).call0()?.is_truthy()?)
    }

    /// A subclass, a meta tensor, or one that autograd follows.
    fn has_special_tensor(&self, item: &Bound<'_, PyAny>, depth: usize) -> PyResult<bool> {
        let (py, kind) = (item.py(), item.get_type_ptr());
        if [&self.tensor_type, &self.parameter_type].iter().any(|it| it.as_ptr() == kind.cast()) {
            return Ok(
                item.getattr(intern!(py, "is_meta"))?.is_truthy()? || self.needs_gradient(item)?
            );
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

/// A symbol of the libtorch that this process has loaded, or of a library that it depends on.
fn symbol(name: &CStr) -> PyResult<NonNull<c_void>> {
    // SAFETY: both names are C strings, and with `RTLD_NOLOAD` no code is loaded or run. The
    // handle is never closed, which keeps the library in place.
    let address = unsafe {
        let library =
            libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    };
    NonNull::new(address).ok_or_else(|| PyLookupError::new_err(format!("libtorch has no {name:?}")))
}
