//! Whether something in torch would see or rewrite a call that went through its dispatcher.
//!
//! Every call asks. Torch's Python getters would take longer than a small all-reduce, and there is
//! none for an observer such as the execution trace. So this looks up three symbols that the
//! loaded libtorch exports.

use std::cell::OnceCell;
use std::ffi::{CStr, CString, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

use pyo3::ffi::PyType_IsSubtype;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PySet, PyTuple, PyType};

/// Torch passes a tensor alone, in a list, or in a list of lists.
const MOST_NESTING: usize = 3;

type Flag = unsafe extern "C" fn() -> bool;

thread_local! {
    /// A look-up of a thread-local gives the address of the calling thread's copy.
    static OWN_KEYS: OnceCell<Option<NonNull<u64>>> = const { OnceCell::new() };
}

struct Symbols {
    has_callbacks: Flag,
    registers_work: Flag,
    local_keys: CString,
}

#[pyclass(frozen, module = "allfold._native")]
pub struct Watchers {
    /// `None` if this build of torch does not export them.
    symbols: Option<Symbols>,
    default_keys: u64,
    reasons: Py<PySet>,
    tensor_type: Py<PyType>,
    parameter_type: Py<PyType>,
    is_grad_enabled: Py<PyAny>,
}

#[pymethods]
impl Watchers {
    /// The `symbols` are described in `_torch_internals.py`. `default_keys` has the bits of the dispatch
    /// keys that a thread starts with. While `reasons` has any item, every call is watched.
    #[new]
    fn new(
        symbols: [String; 3],
        default_keys: u64,
        reasons: Py<PySet>,
        plain_types: (Py<PyType>, Py<PyType>),
        is_grad_enabled: Py<PyAny>,
    ) -> PyResult<Self> {
        let (tensor_type, parameter_type) = plain_types;
        let [has_callbacks, registers_work, local_keys] = symbols.map(CString::new);
        let flag = |name: CString| {
            // SAFETY: a mangled name fixes a function's parameters. In the releases of torch that we
            // ask, both return a bool and throw nothing.
            symbol(&name).map(|it| unsafe { transmute::<NonNull<c_void>, Flag>(it) })
        };
        let (flags, local_keys) = (flag(has_callbacks?).zip(flag(registers_work?)), local_keys?);
        let symbols = flags.map(|(has_callbacks, registers_work)| Symbols {
            has_callbacks,
            registers_work,
            local_keys,
        });
        Ok(Self { symbols, default_keys, reasons, tensor_type, parameter_type, is_grad_enabled })
    }

    /// For a call that this thread makes now, with the tensors among `arguments`.
    #[pyo3(signature = (arguments, /))]
    pub(super) fn would_see(&self, arguments: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(self.would_see_any_call(arguments.py())
            || self.has_special_tensor(arguments, MOST_NESTING)?)
    }
}

impl Watchers {
    /// A dispatch mode, a transform and a trace each turn on a dispatch key.
    #[inline]
    pub(super) fn would_see_any_call(&self, py: Python<'_>) -> bool {
        let (Some(symbols), true) = (&self.symbols, self.reasons.bind(py).is_empty()) else {
            return true;
        };
        let look_up = || symbol(&symbols.local_keys).map(NonNull::cast);
        let Some(keys) = OWN_KEYS.with(|keys| *keys.get_or_init(look_up)) else { return true };
        // SAFETY: libtorch stays loaded, only this thread uses its keys, and the functions only
        // read flags.
        unsafe {
            keys.read() & !self.default_keys != 0
                || (symbols.has_callbacks)()
                || (symbols.registers_work)()
        }
    }

    #[inline]
    pub(super) fn needs_gradient(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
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

/// Whether there are `watchers`, and they would see a call with these arguments.
#[cold]
pub(super) fn is_watched(
    operands: &[Bound<'_, PyAny>],
    watchers: Option<&Watchers>,
) -> PyResult<bool> {
    let Some(watchers) = watchers else { return Ok(false) };
    operands.iter().try_fold(false, |is_seen, operand| Ok(is_seen || watchers.would_see(operand)?))
}

/// A symbol of the libtorch that this process has loaded, or of a library that it depends on.
fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: both names are C strings, and with `RTLD_NOLOAD` no code is loaded or run. The
    // handle is never closed, which keeps the library in place.
    let address = unsafe {
        let library =
            libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    };
    NonNull::new(address)
}
